"""Tells a server that waits for requests from a late rank that merely has a port open.

docs/activity.md has the rules as a table.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from hvd_debug_proto.report_pb2 import RECEIVE, STARTUP, Thread

from .evidence import Evidence
from .graph import Wait, ranks_of
from .ranks.threads import SLEEPS, ThreadView, threads_of

# What the peers wait in tells what they expect: the next piece of work, or a step's end.
_HANDS_OUT = re.compile(r"bcast|broadcast|scatter", re.I)
_COMBINES = re.compile(r"reduce|backward", re.I)
# The user's own call, with no library in between as there is in a DataLoader.
_TAKES_FROM_THREAD = re.compile(r"\S*/(queue\.py:get|threading\.py:(join|_shutdown))$", re.M)
_POLLS = ("poll", "ppoll", "epoll")


class Server(NamedTuple):
    address: str
    is_idle: bool  # False if it may just as well be stuck


def server_of(evidence: Evidence, rank: int, waits: Sequence[Wait]) -> Server | None:
    """The rank as a server, if it may be one. `waits` are those of other ranks for this one."""
    report = evidence.reports[rank]
    listeners = [t.system_call.listener for t in report.process.threads if _listens(t)]
    # Elastic Horovod has a thread in every worker listen to its launcher.
    if len(listeners) == 1 and evidence.variables(report.environment).get("HOROVOD_ELASTIC") == "1":
        listeners = []
    if not (report.process.threads and (listeners or report.process.listening)):
        return None
    main, *others = threads_of(evidence, rank)
    listening = [view for view in others if _listens(view.thread) and not view.is_child]
    call = main.thread.system_call.name
    is_mid_step = any(w.entry.kind == STARTUP or _is_named(w, _COMBINES) for w in waits)
    peers_await_work = not is_mid_step and all(
        wait.entry.kind == RECEIVE or _is_named(wait, _HANDS_OUT) for wait in waits
    )
    has_other_work = any(view.location and view not in listening for view in others)
    owes_nothing = not any(listener.has_open_request for listener in listeners)

    if listeners and _listens(main.thread):
        # An event loop may hold a stuck task, and a connection may lead to another rank.
        is_ambiguous = call.startswith(("epoll", "read", "recv"))
        only_listens = not (has_other_work or is_mid_step or is_ambiguous)
        address = main.thread.system_call.listener.address
        return Server(address, owes_nothing and (peers_await_work or only_listens))
    # The listener is not the main thread. A metrics port looks the same, so the bar is higher.
    if is_mid_step or not call.startswith(("futex", "pause", *_POLLS, *SLEEPS)):
        return None
    is_idle = peers_await_work and owes_nothing and not has_other_work
    if listeners and call in ("futex", *SLEEPS):
        is_awaited = _waits_for(main, listening) or bool(_TAKES_FROM_THREAD.match(main.calls))
        if is_awaited or peers_await_work:
            return Server(listeners[0].address, is_idle and is_awaited)
    # Compiled code may listen for it. So do MPI, NCCL, Gloo and TensorFlow, on numbers of sockets
    # that differ from rank to rank. So it takes a thread that serves, and more than its peers have.
    serving = [view for view in (main, *others) if _may_serve(view)]
    own = _compiled_listeners(evidence, rank) if serving else []
    peers = ranks_of(waits) & evidence.reported
    if not own or any(len(_compiled_listeners(evidence, peer)) >= len(own) for peer in peers):
        return None
    return Server(" or ".join(own), is_idle and (main in serving or _waits_for(main, serving)))


def _is_named(wait: Wait, pattern: re.Pattern[str]) -> bool:
    return any(map(pattern.search, wait.operations))


def _listens(thread: Thread) -> bool:
    return thread.system_call.HasField("listener")


def _package_module(view: ThreadView) -> str:
    """The file of the thread's innermost frame, if that is in an installed package."""
    return view.frames[-1].file if view.frames and "-packages/" in view.frames[-1].file else ""


def _waits_for(main: ThreadView, servers: list[ThreadView]) -> bool:
    """Whether the main thread is in a server's own module, as in `wait_for_termination()`."""
    return any(frame.file == _package_module(one) for one in servers for frame in main.frames)


def _may_serve(view: ThreadView) -> bool:
    """Whether compiled code polls for the thread, as ZeroMQ does, or has it wait, as gRPC does.

    A main thread that only waits in a package is no sign: so does one in a TensorFlow step.
    """
    if view.is_child or not view.frames:
        return False
    if view.thread.system_call.name.startswith(_POLLS):
        return bool(_package_module(view)) or view.frames[-1].own
    return bool(_package_module(view)) and not view.is_main


def _compiled_listeners(evidence: Evidence, rank: int) -> list[str]:
    """The rank's addresses, less those on which a thread waits through Python's own modules."""
    views = (v for v in threads_of(evidence, rank) if v.frames and not _package_module(v))
    plain = {view.thread.system_call.listener.address for view in views if not view.is_child}
    return [one for one in evidence.reports[rank].process.listening if one not in plain]
