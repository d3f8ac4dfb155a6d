"""What to try next, chosen by the evidence."""

from __future__ import annotations

from ..verdict import Activity, Kind, Side
from .threads import SLEEPS, ThreadView

_NETWORK_CALLS = {"connect", "accept", "accept4", "recvfrom", "recvmsg", "sendto", "sendmsg"}


def for_stopped(cause: str, pid: int, host: str) -> str:
    if "debugger" in cause:
        return f"Continue or detach {cause} on {host}."
    if "freezer" in cause:
        return f"Thaw the cgroup of pid {pid} on {host}, or unpause its container."
    return f"Resume it with `kill -CONT {pid}` on {host}, then find out what stopped it."


def for_late(
    kind: Kind,
    worker: ThreadView | None,
    activity: Activity | None,
    hosts: str,
    operations: list[str],
) -> list[str]:
    advice = [_for_worker(worker, activity, hosts)] if worker else []
    if kind == "never_joined":
        advice.append(f"Call {operations[0]} on every rank before anything that can block.")
    if worker and worker.is_child and worker.thread.system_call.name == "futex":
        advice.append(
            "A forked worker can inherit a held lock: give the DataLoader "
            'multiprocessing_context="spawn", or try num_workers=0.'
        )
    return advice


def _for_worker(worker: ThreadView, activity: Activity | None, hosts: str) -> str:
    call = worker.thread.system_call
    if worker.process.stopped_by:
        return for_stopped(worker.process.stopped_by, worker.process.pid, hosts)
    if activity == "moving":
        return (
            "It is slow, not stuck. Share this work among all ranks, or raise --stall-after "
            "and HOROVOD_STALL_CHECK_TIME_SECONDS."
        )
    if activity == "spinning":
        return "Look for an endless loop on this line, or for input that makes it very slow."
    if call.target.startswith("/"):
        if call.name in ("flock", "fcntl"):
            return f"Find who holds the lock on {call.target}: run `lslocks` on {hosts}."
        access = "written" if "write" in call.name or "sync" in call.name else "read"
        return f"Check that {call.target} can be {access} on {hosts}."
    if worker.thread.state == "D":
        return f"Look for a hung file system or driver in `dmesg` on {hosts}."
    if call.target.startswith("pipe:"):
        return "Check the process at the other end of that pipe."
    if call.name in _NETWORK_CALLS or call.target:
        return f"Check {call.target or 'the peer'} from {hosts}, and give the call a time-out."
    if call.name in SLEEPS:
        return "It sleeps on this line. Check what it waits for, and why only this rank does."
    if call.name == "futex":
        return "It waits for a lock, queue or event. Check the thread that should release it."
    if call.name in ("wait4", "waitid"):
        return "It waits for a child process. Check why that child does not end."
    return "Check why this rank is on this line while the others have gone on."


def for_cycle(kind: Kind, sides: list[Side]) -> list[str]:
    names = [name for side in sides for name in side.operations]
    if kind == "deadlock":
        if any(word in name.lower() for name in names for word in ("send", "recv", "probe")):
            return [
                "Let one side send first, or use Sendrecv or non-blocking calls. "
                "Check that peers and tags agree."
            ]
        return ["Call the operations of overlapping groups in the same order on every rank."]
    if kind == "mismatch":
        if len(set(names)) == 1:
            return ["Give the operation the same shape, type, device and root on every rank."]
        if any(".noname." in name for name in names):
            return [
                "Unnamed tensors are matched by a counter, and one rank has made more calls "
                "than the rest. Pass an explicit name=, and look for a call that only it makes."
            ]
        return ["Pass a name= that is the same on every rank, and keep collectives out of tf.cond."]
    return [
        "Every rank must make the same collective calls in the same order. Look for one under a "
        "condition such as `if rank == 0`, or for a step that some ranks skip.",
        "If the ranks have unequal numbers of steps, even out the shards or use hvd.join().",
    ]


def for_transport(*, several_hosts: bool, has_groups: bool) -> list[str]:
    advice = []
    if not has_groups:
        advice.append(
            "Stacks do not show groups or arguments, so the calls may differ in those. "
            "Start the job with `hvd-debug run` to see them."
        )
    if several_hosts:
        advice.append(
            "Check the network between the hosts, and name the interface: --network-interface, "
            "btl_tcp_if_include, GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME."
        )
    return [*advice, "On GPUs, run with NCCL_DEBUG=INFO, and try NCCL_P2P_DISABLE=1."]
