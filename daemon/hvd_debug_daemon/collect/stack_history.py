"""Finds the communication call in successive stacks of a rank, and how long it has lasted.

This is the only clock for a job with neither a readable queue nor a recorder.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from types import ModuleType

from hvd_debug_proto.mpi_pools import pool_role
from hvd_debug_proto.report_pb2 import COLLECTIVE, STARTUP, RankReport, StackCall
from hvd_debug_proto.threads import depends_on, hands_over

from .. import frameworks
from ..frameworks import horovod, mpi
from ..probes import process, steps, syscalls
from ..probes.threads import Sample
from .polling_loop import PollingLoop

Place = tuple[tuple[str, int], ...]  # the file and line of each frame in the user's code

_NOT_A_STEP = (StackCall.NO_STEP, StackCall.DEVICE_SYNC)
_MAX_TIMEOUTS_PER_S = 2
_NAPS = {*syscalls.SLEEPS, "select", "pselect"}  # the last two are time.sleep before Python 3.11
# MPI waits by spinning, or with naps of a millisecond at most. A rate between these is not its own.
_MIN_NAPS_PER_S, _MAX_NAPS_PER_S = 1, 20


class StackHistory:
    def __init__(self, pid: int) -> None:
        self._pid, self._polling = pid, PollingLoop(pid)
        # The thread with no Python frame that keeps the rank's step from finishing.
        self.step_thread: Sample | None = None
        self.read_at: float | None = None
        self.place: Place = ()
        self.has_run = False  # between the last two reads, and not only within one call
        self._main: Sample | None = None
        self._moved_at: float | None = None
        self._call: StackCall | None = None
        self._caller: Sample | None = None
        self._has_other_work = False  # more than one thread is in the user's code
        self._call_since = self._frozen_since = 0.0
        self._digest: int | None = None

    def update(
        self,
        threads: list[Sample],
        loaded: list[ModuleType],
        files: Collection[str],
        digest: int | None,
        now: float,
    ) -> bool:
        """Takes new stacks. Returns True if the call in the previous ones has completed."""
        was_polling = self._polling.is_found
        self._polling.follow(threads, now)
        ran = digest is not None and self._digest is not None and digest != self._digest
        if digest is None or digest != self._digest:
            self._frozen_since = now
        caller, call = self._find_call(threads, frameworks.in_use(self._pid, loaded), files)
        returned = self._has_returned(caller, call, ran, alone=len(threads) == 1)
        # A heartbeat's calls return during a hang too, as do the syncs of a rank that works alone.
        is_no_progress = self._call is not None and (
            self._call.background or self._call.step == StackCall.DEVICE_SYNC
        )
        main = threads[0]
        place = sum(map(_place, threads), ()) if hands_over(main.frames) else _place(main)
        # A loop that naps is recognised only at a later look, though the thread was in it before.
        is_elsewhere = place != self.place and (was_polling or not self._polling.is_found)
        has_moved = is_elsewhere or (returned and is_no_progress)
        if self.read_at is not None and (has_moved or (ran and self._was_released(main, now))):
            self._moved_at = now
        has_woken = self._main is not None and main.asleep_since == now
        self.has_run = returned or (call is None and has_woken)
        if returned or self._call is None:
            self._call_since = now
        elif call and caller:
            # Another thread, such as a progress bar's, may run now and then.
            still_s = now - min(self._frozen_since, caller.asleep_since)
            call.frozen = still_s >= (now - self._call_since) / 2
        self._call, self._caller, self._digest = call, caller, digest
        self._has_other_work = sum(bool(_place(thread)) for thread in threads) > 1
        self._main, self.place, self.read_at = main, place, now
        return returned and not is_no_progress

    def may_be_in_compiled_mpi(
        self, main: Sample, loaded: list[ModuleType], files: Collection[str], now: float
    ) -> bool:
        """Whether to read a native stack: the main thread stays busy on one unrecognised line.

        Horovod calls MPI on a thread of its own, and its queue says more.
        """
        if mpi not in loaded or horovod in loaded or main.asleep_since <= (self.read_at or 0.0):
            return False
        if self._main is None or _place(self._main) != _place(main):
            return False
        takes_long_naps = (
            main.call_name in _NAPS and self._wakeups_per_s(main, now) < _MAX_NAPS_PER_S
        )
        if takes_long_naps and not self.is_in_compiled_call:
            return False
        return not frameworks.recognise(main, loaded, steps.uses_a_gpu(files))

    def has_worked(self, threads: list[Sample], digest: int | None, now: float) -> bool:
        """Whether the main thread has done, since the last read, what no wait in MPI does."""
        main, *others = threads
        if any(frame.polls for frame in main.frames):
            return False
        is_alone = all(other.asleep_since <= (self.read_at or 0.0) for other in others)
        has_run_python = is_alone and None not in (digest, self._digest) and digest != self._digest
        return has_run_python or _MIN_NAPS_PER_S <= self._wakeups_per_s(main, now) < _MAX_NAPS_PER_S

    def has_slept_through(self) -> bool:
        """Whether the caller has not woken since, so that what has completed is another's."""
        caller = self._caller
        if not (self._has_other_work and caller and caller.usage and caller.usage.state == "S"):
            return False
        return process.thread_usage(self._pid, caller.tid) == caller.usage

    def forget_call(self) -> None:
        """Drops the call that was seen, because an operation has completed since."""
        self._call = self._caller = None

    def waiting_s(self, now: float) -> float:
        return now - self._call_since if self.is_waiting else 0.0

    @property
    def is_waiting(self) -> bool:
        working = (StackCall.COMPUTING, StackCall.LOADING)
        return self._call is not None and self._call.step not in working

    @property
    def is_in_compiled_call(self) -> bool:
        """Whether the call was found in a native stack."""
        return self._caller is not None and self._caller.callers is not None

    def message(self) -> StackCall | None:
        if self._call is not None and self.read_at is not None:
            self._call.age_s = round(self.read_at - self._call_since, 2)
        return self._call

    def add_to(self, report: RankReport, now: float) -> None:
        if (call := self.message()) is not None:
            report.stack_call.CopyFrom(call)
        if self._moved_at is not None:
            report.progress.moved_s = round(now - self._moved_at, 2)
        if self._digest is not None and self.read_at is not None:
            report.progress.frozen_s = round(self.read_at - self._frozen_since, 2)
        if self._main is not None and self.read_at is not None:
            report.progress.asleep_s = round(max(self.read_at - self._main.asleep_since, 0), 2)

    def _find_call(
        self, threads: list[Sample], loaded: list[ModuleType], files: Collection[str]
    ) -> tuple[Sample | None, StackCall | None]:
        self.step_thread = None
        main, on_gpu = threads[0], steps.uses_a_gpu(files)
        found = ((thread, frameworks.recognise(thread, loaded, on_gpu)) for thread in threads)
        calls = [(thread, call) for thread, call in found if call]
        # The main thread's call comes first, and a listener's receive last.
        calls.sort(key=lambda one: (one[0] is not main, one[1].kind not in (COLLECTIVE, STARTUP)))
        busy = [t for t in threads[1:] if _place(t) and all(t is not c for c, _ in calls)]
        for thread, call in calls:
            call.tid = thread.tid
            if call.step in _NOT_A_STEP and _holds_up_the_rank(call, thread, main, bool(busy)):
                return thread, call
        # Other threads use the framework for such things as preparing input.
        in_steps = [one for one in calls if one[1].step not in _NOT_A_STEP]
        if not in_steps or not (in_steps[0][0] is main or hands_over(main.frames)):
            return None, None
        thread, call = in_steps[0]
        packages = [module.PACKAGE for module in filter(frameworks.numbers_itself, loaded)]
        call.step, self.step_thread = steps.examine(self._pid, thread, threads, packages, files)
        return thread, call

    def _has_returned(
        self, caller: Sample | None, call: StackCall | None, ran: bool, *, alone: bool
    ) -> bool:
        if self._call is None or self._caller is None:
            return False
        if call is None or caller is None or call.name != self._call.name:
            return True
        if call.step != self._call.step or _place(caller) != _place(self._caller):
            return True
        if call.kind == STARTUP or pool_role(caller.frames) == "idle":  # these poll in Python
            return False
        if caller.callers != self._caller.callers:
            return True
        if caller.callers is not None and caller.pthread and any(f.polls for f in caller.frames):
            return False  # the Python code that ran is the loop's own
        # Python code ran. It was this thread's if there is no other, or if this one woke up.
        woke = caller.call_name == "futex" and caller.asleep_since > self._caller.asleep_since
        return ran and (alone or woke)

    def _wakeups_per_s(self, main: Sample, now: float) -> float:
        """Since the last read. Infinite if that is not known."""
        before = self._main and self._main.usage
        if not (before and main.usage) or self.read_at is None or now <= self.read_at:
            return math.inf
        return (main.usage.wakeups - before.wakeups) / (now - self.read_at)

    def _was_released(self, main: Sample, now: float) -> bool:
        """True if the main thread got what it waits for on a lock or queue, and is back for more.

        A wait with a time-out also wakes during a hang, but seldom.
        """
        before = self._main and self._main.usage
        if not (before and main.usage and main.call_name == "futex") or self.read_at is None:
            return False
        wakeups = main.usage.wakeups - before.wakeups
        wakes_often = wakeups > 1 + _MAX_TIMEOUTS_PER_S * (now - self.read_at)
        is_untimed = syscalls.futex_has_timeout(self._pid, main.tid) is False
        return wakes_often or (wakeups > 0 and is_untimed)


def _holds_up_the_rank(call: StackCall, thread: Sample, main: Sample, has_workers: bool) -> bool:
    """Whether the rank may be waiting in this call. Sets `background` if that is in doubt.

    A listener's receive, or a heartbeat, says nothing of a main thread that does other work.
    """
    is_message = call.kind not in (COLLECTIVE, STARTUP)
    if thread is main:
        return True
    if hands_over(main.frames):
        call.background = is_message and has_workers
        return True
    call.background = True
    if is_message:
        return depends_on(main.frames, thread.frames)
    return main.usage is None or main.usage.state != "R"


def _place(thread: Sample) -> Place:
    """All the lines of a loop that only polls are one place."""
    place = []
    for frame in (frame for frame in thread.frames if frame.own):
        place.append((frame.file, 0 if frame.polls else frame.line))
        if frame.polls:
            break
    return tuple(place)
