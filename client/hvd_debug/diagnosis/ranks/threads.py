"""Which thread of a rank explains its delay, and what that thread is doing."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Optional
from weakref import WeakKeyDictionary

from hvd_debug_proto.frames import below_own_code, file_and_function, source_line
from hvd_debug_proto.report_pb2 import COLLECTIVE, STARTUP, Frame, Process, RankReport, Thread, Work
from hvd_debug_proto.threads import awaits_a_thread, depends_on, hands_over

from ...verdict import Activity, Location
from ..evidence import Evidence, location_of
from ..thresholds import ELSEWHERE_IF_ASLEEP, ELSEWHERE_IF_BUSY, MANY_STACKS, THREAD_BUSY

# Matched below `-packages/` only, since an environment is often named after its framework.
_FRAMEWORK = re.compile(r"-packages/(tensorflow|keras|tf_keras|jax|torch/autograd)/")
# Where a thread waits for work that it has handed to another process: file:function.
_WAITS_FOR_CHILD = re.compile(
    r"/dataloader\.py:_(try_)?get_data|/multiprocessing/|/subprocess\.py|/concurrent/futures/"
)
_WAITS_FOR_THREAD = re.compile(r"/(threading|queue)\.py:")
_WAITS_FOR_AUTOGRAD = "/torch/autograd/graph.py:_engine_run_backward"
_HOROVOD = re.compile(r"/horovod/\w+/mpi_ops\.py$")
SLEEPS = {"nanosleep", "clock_nanosleep", "select", "pselect", "restart_syscall"}
_ONE_LINE_WHILE = re.compile(r"([ \t]*)while .*\n\1[ \t]+\S.*\n(?!\1[ \t])")
# Each prompt, with a pattern for the `file:function` of a frame that shows it.
_PROMPTS = {
    "a pdb prompt": re.compile(r"/(pdb|debugger)\.py:(interaction|_cmdloop)$", re.M),
    "an IPython prompt": re.compile(r"/IPython/terminal/\w+\.py:(interact|mainloop)$", re.M),
    "a Python prompt": re.compile(r"/code\.py:interact$", re.M),
    "a debugger's breakpoint": re.compile(r"/pydevd\.py:_?do_wait_suspend$", re.M),
    "a password prompt": re.compile(r"/getpass\.py:"),
}
_CALLS_INPUT = re.compile(r"(?<![\w.])input\(")
_PRINTS = re.compile(r"\bprint\(|\bstd(out|err)\b")

_Entry = Optional[tuple[str, str]]  # the file and function in which a thread enters the user's code
_loop_entries: WeakKeyDictionary[Evidence, dict[_Entry, bool]] = WeakKeyDictionary()


@dataclass(frozen=True)
class ThreadView:
    """A thread, in the rank or in one of its children."""

    process: Process
    thread: Thread = field(default_factory=Thread)
    frames: Sequence[Frame] = ()
    is_child: bool = False
    is_main: bool = False  # it runs the training loop, as the main thread nearly always does
    work: Work | None = None  # the rank's data transfer or busy child; see `explaining_thread`
    counter: str = ""  # the last line of a rising counter that the rank prints

    @property
    def location(self) -> Location | None:
        return location_of(self.frames)

    @property
    def calls(self) -> str:
        """A `file:function` line for each library frame below the user's code."""
        return "\n".join(map(file_and_function, below_own_code(self.frames)))

    @property
    def prompt(self) -> str:
        """The prompt at which the thread waits for a person, such as "a pdb prompt", or ""."""
        calls, call = self.calls, self.thread.system_call
        for name, pattern in _PROMPTS.items():
            if pattern.search(calls):
                return name
        line = source_line(self.frames[-1]) if self.frames else ""
        # With readline loaded, input() waits in select() and not in read().
        is_asking = call.on_stdin or (call.name in ("read", *SLEEPS) and _CALLS_INPUT.search(line))
        return "a prompt for input" if is_asking else ""

    @property
    def activity(self) -> Activity | None:
        """None if it was not measured. A rank that works, or sits at a prompt, is moving."""
        return "moving" if self.work or self.counter or self.prompt else self.own_activity

    @property
    def own_activity(self) -> Activity | None:
        """What samples of this thread alone show."""
        if not self.thread.HasField("burst"):
            return None
        burst = self.thread.burst
        samples = sum(burst.own_places)
        elsewhere = samples - max(burst.own_places, default=0)
        if burst.runnable >= THREAD_BUSY:
            moves = elsewhere >= max(2, samples * ELSEWHERE_IF_BUSY) or burst.stacks >= MANY_STACKS
            is_tight = burst.stacks <= 2 and _in_a_one_line_while(self.frames)
            return "moving" if moves and not is_tight else "spinning"
        # A loop that polls and sleeps is now and then caught on its other line.
        if burst.wakeups and elsewhere >= max(2, samples * ELSEWHERE_IF_ASLEEP):
            return "moving"
        # TensorFlow computes on threads of its own, and wakes the caller once for each step.
        steps = burst.wakeups >= 3 and self.thread.system_call.name not in SLEEPS
        return "moving" if steps and "-packages/tensorflow/" in self.calls else "blocked"


def is_in_horovod(frames: Sequence[Frame]) -> bool:
    """Whether it is in a call of Horovod. `stack_call` omits one if another has just completed."""
    return bool(frames and _HOROVOD.search(frames[-1].file))


def main_location(evidence: Evidence, rank: int) -> Location | None:
    return location_of(main_stack(evidence, rank))


def call_location(evidence: Evidence, rank: int) -> Location | None:
    """The line of the call that the rank's stacks show, whichever thread has made it."""
    report = evidence.reports.get(rank, RankReport())
    frames = evidence.stack(calling_thread(report).stack) if report.stack_call.tid else ()
    return location_of(frames) or main_location(evidence, rank)


def main_stack(evidence: Evidence, rank: int) -> Sequence[Frame]:
    """The stack of the thread that runs the rank's training loop."""
    loop = loop_thread(evidence, rank)
    return loop.frames if loop else ()


def loop_thread(evidence: Evidence, rank: int) -> ThreadView | None:
    """The main thread, unless it idles while another runs the training loop, as in Ray Train."""
    report = evidence.reports.get(rank)
    if report is None or not report.process.threads:
        return None
    loop, *others = report.process.threads
    if others:
        own = [thread for thread in others if _entry(evidence, thread)]
        has_own_code = _entry(evidence, loop) is not None
        if not (has_own_code and (loop.state == "R" or loop.holds_gil)):
            entries, main = _entries_of_loops(evidence), evidence.stack(loop.stack)
            like_peers = [thread for thread in own if _entry(evidence, thread) in entries]
            if len(own) > 1 or not hands_over(main):  # one that only passes messages may listen
                like_peers = [thread for thread in like_peers if entries[_entry(evidence, thread)]]
            loop = (like_peers or ([] if has_own_code else own) or [loop])[0]
    return ThreadView(report.process, loop, evidence.stack(loop.stack), is_main=True)


def calling_thread(report: RankReport) -> Thread:
    """The thread that is in `stack_call`, or else the main one."""
    tid = report.stack_call.tid
    return next((thread for thread in report.process.threads if tid in (0, thread.tid)), Thread())


def threads_of(evidence: Evidence, rank: int) -> Iterator[ThreadView]:
    """Every thread of the rank and of its children, the training loop's first."""
    report, loop = evidence.reports.get(rank), loop_thread(evidence, rank)
    if report is None:
        return
    if loop:
        yield loop
        for thread in report.process.threads:
            if thread != loop.thread:
                yield ThreadView(report.process, thread, evidence.stack(thread.stack))
    for child in report.children:
        for thread in child.threads:
            yield ThreadView(child, thread, evidence.stack(thread.stack), is_child=True)


def explaining_thread(evidence: Evidence, rank: int) -> ThreadView | None:
    """The loop's thread, or else the thread or child in the user's code that it waits for."""
    views = list(threads_of(evidence, rank))
    if not views or not views[0].is_main:
        return None
    report, main = evidence.reports[rank], views[0]
    chosen = _awaited(
        main, [view for view in views[1:] if view.thread != report.process.threads[0]]
    )
    if report.HasField("work") and _is_real_work(report.work, main, chosen):
        return replace(chosen, work=report.work)
    # A thread that the loop does not wait for may print a heartbeat all through a hang.
    hands_over = chosen is not main or main.thread.system_call.name in ("wait4", "waitid")
    tids = None if hands_over or "/subprocess.py" in main.calls else [main.thread.tid]
    counter = printed_counter(evidence, report, tids)
    return replace(chosen, counter=counter) if counter else chosen


def printed_counter(evidence: Evidence, report: RankReport, tids: Collection[int] | None) -> str:
    """The last line of a counter that the rank has raised since its last operation, or "".

    Most launchers do not say who printed a line, and none says which thread did. So one of the
    threads `tids` must have been seen to write; with None, any thread or child will do.
    """
    if not (report.writers if tids is None else set(tids) & set(report.writers)):
        return ""
    for counter in evidence.snapshot.output.counters:
        may_be_own = not counter.HasField("rank") or counter.rank == report.identity.rank
        if may_be_own and counter.age_s <= report.progress.idle_s + report.progress.slack_s:
            return counter.line
    return ""


def runs_a_backward_hook(stacks: list[Sequence[Frame]]) -> bool:
    """On a GPU, a thread of autograd runs the backward pass while the main thread sleeps."""
    stacks = list(filter(None, stacks))
    waits = any(file_and_function(stack[-1]).endswith(_WAITS_FOR_AUTOGRAD) for stack in stacks)
    # Autograd starts its threads in C++, so their stacks do not begin in threading.py.
    return waits and any(not stack[0].file.endswith("/threading.py") for stack in stacks[1:])


def _is_real_work(work: Work, main: ThreadView, chosen: ThreadView) -> bool:
    if chosen.process.stopped_by:
        return False
    if work.writing and not work.target and (place := chosen.location):
        # Buffered output to a pipe leaves in large pieces, though it is only a log.
        return not (_PRINTS.search(place.source) or "/logging/" in chosen.calls)
    # A DataLoader worker runs the user's own Dataset, so its samples tell more than its CPU time.
    is_sampled_worker = chosen.is_child and chosen.own_activity and "/dataloader.py:" in main.calls
    return bool(work.bytes_per_s) or not is_sampled_worker


def _entry(evidence: Evidence, thread: Thread) -> _Entry:
    return next(((f.file, f.function) for f in evidence.stack(thread.stack) if f.own), None)


def _entries_of_loops(evidence: Evidence) -> dict[_Entry, bool]:
    """The entries of the second threads that are in calls, with whether one is in a collective.

    These may run the training loop. If any main thread is in a call, they are only heartbeats.
    """
    if evidence not in _loop_entries:
        entries: dict[_Entry, bool] = {}
        for report in evidence.reports.values():
            call, caller = report.stack_call, calling_thread(report)
            others = report.process.threads[1:]
            if call.library and caller not in others:
                entries.clear()
                break
            if call.library and call.kind in (COLLECTIVE, STARTUP):
                entries[_entry(evidence, caller)] = True
            elif call.library and not call.background:
                entries.setdefault(_entry(evidence, caller), False)
            # Beside a heartbeat that completes, `stack_call` may omit the loop's call of Horovod.
            elif not evidence.has_moved(report) and hands_over(evidence.main_stack(report)):
                callers = (t for t in others if is_in_horovod(evidence.stack(t.stack)))
                entries.update((_entry(evidence, thread), True) for thread in callers)
        _loop_entries[evidence] = entries
    return _loop_entries[evidence]


def _awaited(main: ThreadView, others: list[ThreadView]) -> ThreadView:
    """The least lively of the threads and children that `main` waits for, or else `main`."""
    if not others:
        return main
    calls = main.calls
    helpers: list[ThreadView] = []
    if _WAITS_FOR_CHILD.search(calls):
        helpers += [v for v in others if v.is_child and (v.location or _is_stuck(v.process))]
    helpers += [v for v in others if not v.is_child and v.location and _may_serve(main, v)]
    if awaits_a_thread(main.frames):
        helpers += [v for v in others if not v.is_child and v.thread.state == "R"]
        helpers = [v for v in helpers if not awaits_a_thread(v.frames)]
    # A thread with no frame is reported only when the rank's step depends on it.
    helpers += [v for v in others if not v.is_child and not v.frames]
    if not helpers or main.activity == "moving":
        return main
    return min(helpers, key=lambda v: (not _is_stuck(v.process), _liveliness(v)))


def _may_serve(main: ThreadView, thread: ThreadView) -> bool:
    """Whether `main` can be waiting for this thread. A framework waits only for its own ones."""
    if not _FRAMEWORK.search(main.calls):
        return depends_on(main.frames, thread.frames)
    is_users = thread.frames[0].file.endswith("/threading.py")
    return not is_users or any(_FRAMEWORK.search(frame.file) for frame in thread.frames)


def _in_a_one_line_while(frames: Sequence[Frame]) -> bool:
    """True in a `while` with a body of one line, which is one place though samples fall on two."""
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


def _liveliness(view: ThreadView) -> tuple[bool, bool, bool]:
    """Of two threads that are blocked, one that waits for another thread explains less."""
    is_held_up = bool(_WAITS_FOR_THREAD.search(view.calls))
    return view.activity == "moving", view.thread.burst.wakeups > 0, is_held_up
