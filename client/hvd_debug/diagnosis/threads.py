"""Which thread of a rank explains its delay, and what that thread is doing."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hvd_debug_proto.frames import below_own_code
from hvd_debug_proto.report_pb2 import Frame, Process, Thread

from ..verdict import Activity, Location
from .evidence import Evidence, location_of, own_code_mentions

# Where a thread waits for work that it has handed to another thread or process: file:function.
# An environment is often named after its framework, so the name alone says nothing.
_FRAMEWORK = re.compile(r"-packages/(tensorflow|keras|tf_keras|jax|torch/autograd)/")
_WAITS_FOR_THREAD = re.compile(_FRAMEWORK.pattern + r"|/threading\.py:join|/concurrent/futures/")
_WAITS_FOR_CHILD = re.compile(
    r"/dataloader\.py:_(try_)?get_data|/multiprocessing/|/subprocess\.py|/concurrent/futures/"
)
_WAITS_FOR_QUEUE = re.compile(r"/queue\.py:get")
SLEEPS = {"nanosleep", "clock_nanosleep", "select", "pselect", "restart_syscall"}
_ONE_LINE_WHILE = re.compile(r"([ \t]*)while .*\n\1[ \t]+\S.*\n(?!\1[ \t])")
_BUSY = 0.5  # of the time runnable
_MANY_STACKS = 5


@dataclass(frozen=True)
class ThreadView:
    """A thread, in the rank or in one of its children."""

    process: Process
    thread: Thread
    frames: Sequence[Frame]
    is_child: bool = False
    is_main: bool = False

    @property
    def location(self) -> Location | None:
        return location_of(self.frames)

    @property
    def calls(self) -> str:
        return "\n".join(f"{frame.file}:{frame.function}" for frame in below_own_code(self.frames))

    @property
    def activity(self) -> Activity | None:
        if not self.thread.HasField("burst"):
            return None
        burst = self.thread.burst
        samples = sum(burst.own_places)
        elsewhere = samples - max(burst.own_places, default=0)
        if burst.runnable >= _BUSY:
            moves = elsewhere >= max(2, samples / 25) or burst.stacks >= _MANY_STACKS
            is_tight = burst.stacks <= 2 and _in_a_one_line_while(self.frames)
            return "moving" if moves and not is_tight else "spinning"
        # A loop that polls and sleeps is now and then caught on its other line.
        if burst.wakeups and elsewhere >= max(2, samples / 8):
            return "moving"
        # TensorFlow computes on threads of its own, and wakes the caller once for each step.
        steps = burst.wakeups >= 3 and self.thread.system_call.name not in SLEEPS
        return "moving" if steps and "-packages/tensorflow/" in self.calls else "blocked"


def main_location(evidence: Evidence, rank: int) -> Location | None:
    return location_of(main_stack(evidence, rank))


def main_stack(evidence: Evidence, rank: int) -> Sequence[Frame]:
    return evidence.main_stack(evidence.reports[rank]) if rank in evidence.reports else ()


def explaining_thread(evidence: Evidence, rank: int) -> ThreadView | None:
    """The main thread, unless it waits for a thread or a child that is in the user's code."""
    workers = list(_workers(evidence, rank))
    if not workers or not workers[0].is_main:
        return None
    main, *others = workers
    if not others:
        return main
    calls = main.calls
    helpers: list[ThreadView] = []
    if _WAITS_FOR_CHILD.search(calls):
        helpers += [w for w in others if w.is_child and (w.location or _is_stuck(w.process))]
    threads = [w for w in others if not w.is_child and w.location]
    if _WAITS_FOR_THREAD.search(calls):
        helpers += [w for w in threads if _may_serve(w, calls)]
    if _WAITS_FOR_QUEUE.search(calls):
        helpers += [w for w in threads if own_code_mentions(w.frames, ".put(")]
    # A thread with no frame is reported only when the rank's step depends on it.
    helpers += [w for w in others if not w.is_child and not w.frames]
    if not helpers or main.activity == "moving":
        return main
    return min(helpers, key=lambda w: (not _is_stuck(w.process), _is_lively(w)))


def _may_serve(thread: ThreadView, calls: str) -> bool:
    """A framework calls back on threads of its own, never on one like the user's heartbeat."""
    return not _FRAMEWORK.search(calls) or (
        not thread.frames[0].file.endswith("/threading.py")
        or any(_FRAMEWORK.search(frame.file) for frame in thread.frames)
    )


def _in_a_one_line_while(frames: Sequence[Frame]) -> bool:
    """A `while` and its one line of body are one place, though samples fall on both."""
    if not frames:
        return False
    lines, at = frames[-1].context, frames[-1].line - frames[-1].context_start
    return any(
        _ONE_LINE_WHILE.match("\n".join([*lines[start : start + 3], ""]))
        for start in (at, at - 1)
        if start >= 0
    )


def _is_stuck(process: Process) -> bool:
    return bool(process.stopped_by) or process.state == "D"


def _is_lively(worker: ThreadView) -> tuple[bool, bool]:
    return worker.activity == "moving", worker.thread.burst.wakeups > 0


def _workers(evidence: Evidence, rank: int) -> Iterator[ThreadView]:
    report = evidence.reports.get(rank)
    if report is None:
        return
    for index, thread in enumerate(report.process.threads):
        yield ThreadView(report.process, thread, evidence.stack(thread.stack), is_main=index == 0)
    for child in report.children:
        for thread in child.threads:
            yield ThreadView(child, thread, evidence.stack(thread.stack), is_child=True)
