"""Says what a late rank is doing, to complete "Rank 2 is ...", and what to do about it."""

from __future__ import annotations

from hvd_debug_proto.report_pb2 import Work

from ...verdict import Activity
from ..advice import advise
from ..evidence import Evidence
from .threads import SLEEPS, ThreadView

_NETWORK_CALLS = {"connect", "accept", "accept4", "recvfrom", "recvmsg", "sendto", "sendmsg"}


def doing(view: ThreadView, activity: Activity | None) -> str:
    """Describe the thread. `activity` may be that of another rank, measured on the same line."""
    work = None if view.prompt else view.work
    if work and (work.bytes_per_s or work.call_bytes or view.own_activity != "moving"):
        return _working(work)
    if view.counter and not (view.prompt or view.process.stopped_by):
        return f'printing a number that rises: "{view.counter}"'
    text = _thread_doing(view, activity)
    if view.is_child:
        return f"waiting for its child {view.process.pid}, which is {text}"
    if not view.is_main:
        return f"waiting for its thread {view.thread.name or view.thread.tid}, which is {text}"
    return text


def _working(work: Work) -> str:
    transfer = f"{'writing' if work.writing else 'reading'} {work.target or 'data'}"
    if work.bytes_per_s:
        text = f"{transfer} at {_size(work.bytes_per_s)}/s"
    elif work.call_bytes:
        text = f"{transfer}, in one call of {_size(work.call_bytes)} that advances"
    else:
        text = f"busy, {work.children_cpu_percent:.0f}% CPU"
    child = " ".join(
        filter(None, [str(work.child_pid), work.child_program and f"({work.child_program})"])
    )
    return f"working through its child {child}, which is {text}" if work.child_pid else text


def _size(count: float) -> str:
    unit, size = ("MB", 1e6) if count >= 1e6 else ("kB", 1e3)
    return f"{count / size:,.1f} {unit}"


def _thread_doing(view: ThreadView, activity: Activity | None) -> str:
    thread = view.thread
    if view.process.stopped_by:
        text = f"stopped by {view.process.stopped_by}"
    elif view.prompt:
        return f"at {view.prompt}"
    elif thread.system_call.HasField("listener"):
        listener = thread.system_call.listener
        text = f"listening on {listener.address}"
        text += ", with a request unanswered" if listener.has_open_request else ""
    elif activity == "moving":
        text = "still moving through its code"
    elif activity == "spinning":
        text = "spinning in one place" + (" with the GIL held" if thread.holds_gil else "")
    elif thread.state == "R":
        text = "running"
    else:
        call, burst = thread.system_call, thread.burst
        text = "blocked" if activity else "asleep"
        text += " uninterruptibly" if thread.state == "D" else ""
        if call.name:
            text += f' in {call.name}("{call.target}")' if call.target else f" in {call.name}"
        if burst.wakeups > 1:
            text += f", waking {burst.wakeups / (burst.seconds or 1):.0f} times a second"
    return text + (f", {thread.burst.cpu_percent:.0f}% CPU" if thread.HasField("burst") else "")


def advice_on(
    evidence: Evidence, view: ThreadView, activity: Activity | None, hosts: str
) -> list[str]:
    call, process = view.thread.system_call, view.process
    forked = ["forked_worker"] if view.is_child and call.name == "futex" else []
    values = {"target": call.target or "the peer", "cause": process.stopped_by, "pid": process.pid}
    return advise(evidence, _topic_of(view, activity), *forked, hosts=hosts, **values)


def _topic_of(view: ThreadView, activity: Activity | None) -> str:
    call = view.thread.system_call
    if view.process.stopped_by:
        return {"t": "debugger", "T": "stopped"}.get(view.process.state, "frozen")
    if view.prompt:
        return "prompt"
    if view.work:
        return "moving_data" if view.work.bytes_per_s or view.work.call_bytes else "busy_child"
    if view.counter:
        return "counter"
    if activity in ("moving", "spinning"):
        return "slow" if activity == "moving" else "endless_loop"
    if call.target.startswith("/"):
        if call.name in ("flock", "fcntl"):
            return "file_lock"
        return "file_write" if "write" in call.name or "sync" in call.name else "file_read"
    if view.thread.state == "D":
        return "kernel"
    if call.target.startswith(("pipe:", "socket:")):  # the kernel's names, which name no peer
        return "pipe"
    if call.name in _NETWORK_CALLS or call.target:
        return "peer"
    if call.name in SLEEPS:
        return "sleep"
    return {"futex": "lock", "wait4": "child", "waitid": "child"}.get(call.name, "late")
