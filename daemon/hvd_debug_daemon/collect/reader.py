"""Decides what to read of one process and when, and keeps the latest of each kind of evidence.

The sidecar holds one reader. For a rank that has no sidecar, the controller holds it instead.
"""

from __future__ import annotations

import os
import threading
import time
from contextlib import suppress
from pathlib import Path

from hvd_debug_proto.report_pb2 import Identity, RankReport, StackCall
from hvd_debug_proto.service_pb2 import (
    ACTIVITY,
    BARE_STACKS,
    BRANCHES,
    IDENTITY,
    NATIVE,
    NUMBERS,
    PROFILE,
    STACKS,
    TEXTS,
    Depth,
    Pace,
)

from ..clock import Clock
from ..probes import cpython, native, process, recording, steps
from ..probes.errors import Unreadable
from . import children
from .counters import Counters
from .doings import Doings
from .host_context import HostContext
from .pace import PaceMeter
from .probing import SLOW_S, Probing
from .profile import ProfileHistory
from .progress import ProgressHistory
from .stacks import Stacks
from .suspensions import Suspensions

_TICK_S = 1.0
_WORKING_TICK_S = 2.0
_UNCOUNTED_TICK_S = 5.0  # with no counter to read, most ticks only look for a suspension
_LATE_TICK_S = 1.0  # a tick that is this late means that we were suspended
_IDLE_PERIOD_S = 15.0
_JUST_NOW_S = 1.0


class RankReader:
    def __init__(
        self, pid: int, started: int, identity: Identity, folder: Path | None, clock: Clock = time
    ) -> None:
        self.pid, self.identity, self._folder, self._clock = pid, identity, folder, clock
        self._lock = threading.Lock()
        self._suspensions = Suspensions(clock)
        self._probe = probe = Probing(pid, started, while_waiting=self._suspensions.observe)
        self._progress = ProgressHistory(clock, self._suspensions)
        self._counters = Counters(pid, identity, self._count_progress)
        self._stacks = Stacks(probe, self._counters, self._progress, clock)
        self._history = self._stacks.history
        self._doings = Doings(probe, identity, self._stacks, clock)
        self._host_context = HostContext(probe)
        self._pace = PaceMeter(pid, folder, self._counters, clock)
        self._profile = ProfileHistory(pid, clock)
        self._read_at = self._counters_read_at = clock.monotonic()
        self._has_details = False  # that belong to the last stacks

    @property
    def alive(self) -> bool:
        return self._probe.alive

    @property
    def is_working(self) -> bool:
        """It has just been seen to complete an operation, and waits on none."""
        is_recent = self._clock.monotonic() - self._progress.completed_at < _JUST_NOW_S
        return is_recent and self._waiting_s() < _JUST_NOW_S

    def pace(self) -> Pace:
        return self._pace.pace(self._progress.completed_at)

    def tick_period_s(self, stall_after_s: float) -> float:
        """When to tick next. A wait is noticed within two ticks, and most carry their own start."""
        period_s = _WORKING_TICK_S if self.is_working else _TICK_S
        if not (self._folder or self._progress.has_counted or self._waiting_s()):
            period_s = _UNCOUNTED_TICK_S
        return min(period_s, stall_after_s / 8)

    def tick(self, stall_after_s: float) -> float:
        """Takes a cheap look at the rank, and returns the age of its oldest wait."""
        with self._lock:
            self._probe.together(lambda: self._tick(stall_after_s))
            self._suspensions.observe()
            self._suspensions.longest_gap_s = self.tick_period_s(stall_after_s) + _LATE_TICK_S
            is_unread = self._probe.needs_a_pause
            if is_unread and (idle_s := self._progress.message().idle_s) >= stall_after_s:
                return idle_s  # it may have waited for that long, so the controller must look
            waiting_s = self._waiting_s()
            return waiting_s - self._suspensions.within(waiting_s)

    def report(self, depth: Depth.ValueType) -> RankReport:
        """Reads the rank to this depth. Once it has ended, returns the last evidence read."""
        if depth == IDENTITY:
            return RankReport(identity=self.identity)
        with self._lock:
            if depth in (BRANCHES, NUMBERS, TEXTS):
                return self._values(depth)
            if depth in (STACKS, BARE_STACKS):
                self._doings.may_read_paths, depth = depth == STACKS, STACKS
            self._probe.together(lambda: self._read(depth))
            return self._message()

    def _tick(self, stall_after_s: float) -> None:
        """While no counter shows progress this takes stacks too, now and then, to date a wait."""
        self._look_for_suspension()
        period_s = min(stall_after_s / 4, _IDLE_PERIOD_S)
        if not self._is_flowing(period_s):
            self._read_counters(requests=False)
            self._host_context.listen_for_gpu_errors(self._counters.files)
        now, counted_at = self._clock.monotonic(), self._progress.counted_at
        is_idle = now - counted_at >= min(4.0, stall_after_s / 3)
        if is_idle and (self._read_at <= counted_at or now - self._read_at >= period_s):
            self._read_stacks(is_asked=False)
        if self._pace.is_due:
            completed_at = self._progress.completed_at
            self._probe.without_gap("history", lambda: self._pace.measure(completed_at))

    def _read(self, depth: Depth.ValueType) -> None:
        self._look_for_suspension()
        if depth in (STACKS, ACTIVITY, PROFILE):
            self._read_counters(requests=False)
        if depth == STACKS and self._is_in_the_same_wait():
            self._doings.read_process()
        elif depth in (STACKS, ACTIVITY):
            self._read_stacks()
        elif self._history.read_at is not None and not self._has_details:
            self._read_details()
        if self._progress.needs_longest_sleep:
            self._probe("sleep", self._read_longest_sleep)
        if depth == ACTIVITY:
            self._doings.measure(self._counters)
            self._read_at = self._clock.monotonic()  # or a tick would replace these samples at once
        elif depth == PROFILE:
            self._probe("profile", self._read_profile, SLOW_S)
        elif depth == NATIVE:
            native.allow_pauses(self.pid)
            if self._probe.needs_a_pause:
                self._read_stacks()
            else:
                self._stacks.read_native()
        self._read_counters(requests=True)
        self._probe.without_gap("history", self._pace.catch_up)
        may_be_cut_off = self._waiting_s() > 0.5 and not self._counters.queues.awaits_a_peer()
        self._host_context.read_devices(self._counters.files, connections=may_be_cut_off)
        self._look_for_suspension()

    def _values(self, depth: Depth.ValueType) -> RankReport:
        """These are not kept, since a later request may allow fewer of them."""
        from . import values  # slow to load, and only a hang needs it

        threads, workers = self._stacks.threads, self._doings.children
        found = self._probe.without_gap(
            "values", lambda: values.read(self.pid, threads, workers, depth)
        )
        return RankReport(identity=self.identity, values=found)

    def _waiting_s(self) -> float:
        if self._probe.needs_a_pause:
            return self._counters.waiting_s()
        return max(self._counters.waiting_s(), self._history.waiting_s(self._clock.monotonic()))

    def _look_for_suspension(self) -> None:
        with suppress(OSError):  # it has ended
            self._suspensions.observe(bool(process.stopped_by(self.pid)))

    def _is_in_the_same_wait(self) -> bool:
        """True if the counters show that a recent read still holds."""
        call, age_s = self._history.message(), self._clock.monotonic() - self._read_at
        if not (call and self._history.is_waiting and self._has_details):
            return False
        # A CUDA graph's entry may stay open in a healthy job, so only a new stack shows whether a
        # wait for the GPU keeps returning.
        is_sure = call.frozen or call.step != StackCall.DEVICE_SYNC
        return is_sure and age_s < min(self._counters.waiting_s(), _IDLE_PERIOD_S + 2)

    def _is_flowing(self, period_s: float) -> bool:
        """True if a glance shows Horovod completing operations.

        Once in a period this says False, so that a full read finds any that is left behind.
        """
        before = self._progress.counted_at
        is_due = self._clock.monotonic() - self._counters_read_at >= period_s
        is_readable = self._counters.queues.state and "queue" not in self._probe.gaps
        if is_readable and not is_due and self._waiting_s() < _JUST_NOW_S:
            self._probe("queue", self._counters.glance)
        return self._progress.counted_at > before

    def _read_counters(self, *, requests: bool) -> None:
        self._counters_read_at, counters = self._clock.monotonic(), self._counters
        self._probe("queue", lambda: counters.read_queues(requests=requests))
        self._probe("flight recorder", lambda: counters.flight.read(counters.files, calls=requests))
        if folder := self._folder:
            self._probe("recording", lambda: counters.read_pulse(folder))

    def _read_stacks(self, *, is_asked: bool = True) -> None:
        """Unasked, details are read as the evidence that is left if the job is killed.

        A rank without a recorder always looks idle, so there they wait until it stands still.
        """
        began, self._has_details = self._clock.monotonic(), False
        self._stacks.read(is_asked=is_asked)
        self._doings.follow()
        if is_asked or self._folder or not self._history.has_run:
            self._read_details()
        self._read_at = began

    def _read_details(self) -> None:
        self._doings.read()
        self._probe("system calls", lambda: process.check_system_calls(self.pid))
        self._probe("MPI calls", lambda: recording.check_mpi(self._folder, self.pid), SLOW_S)
        frames = (frame for thread in self._stacks.threads for frame in thread.frames)
        self._host_context.read(self._counters.files, {f.file for f in frames if f.own})
        self._has_details = True

    def _count_progress(self, moment: float, slack_s: float) -> None:
        self._progress.count(moment, slack_s)
        if moment >= (self._history.read_at or 0.0):
            if not self._history.has_slept_through():
                self._history.forget_call()
            self._doings.work_meter.forget()
            native.forbid_pauses(self.pid)

    def _read_profile(self) -> None:
        files = self._counters.files
        if self._stacks.is_compiled or not cpython.interpreter_files(files):
            raise Unreadable("only Python ranks are sampled", "Use an MPI profiler.")
        workers = children.find(self.pid, self.identity.rank)
        self._profile.sample(self._counters.frameworks, workers, on_gpu=steps.uses_a_gpu(files))

    def _read_longest_sleep(self) -> None:
        self._progress.note_longest_sleep(process.longest_sleep_s(self.pid))
        if self._history.message() is None:
            self._doings.stillness.look_back(self._stacks.threads, self._clock.monotonic())

    def _message(self) -> RankReport:
        report = RankReport(identity=self.identity, progress=self._progress.message())
        queues = "queue" not in self._probe.gaps and self._counters.queues.message(report.parts)
        if queues:
            report.horovod.CopyFrom(queues)
        for part in (self._doings, self._stacks, self._host_context, self._counters.flight):
            part.add_to(report)
        self._add_recording(report)
        self._pace.add_to(report)
        self._profile.add_to(report, list(self._pace.waiting.calls))
        self._suspensions.deduct_from(report, stacks_read_at=self._history.read_at)
        self._stacks.explain_loss(report)
        report.gaps.extend(self._probe.gaps.values())
        if not self.alive:
            report.ending.gone = True
            report.sampled_ago_s = self._clock.monotonic() - self._read_at
            if self._read_at < self._progress.counted_at:  # it went on working after those stacks
                report.process.ClearField("threads")
        return report

    def _add_recording(self, report: RankReport) -> None:
        """Adds the recorder's ring, which outlives the process."""
        try:
            recorded = self._folder and recording.read(self._folder, self.pid, report.parts)
        except (OSError, ValueError) as error:
            report.gaps.add(what="recording", why=str(error), remedy="The verdict rests on stacks.")
            return
        if recorded:
            recording.add_source(recorded, self.pid if self.alive else os.getpid())
            report.recording.CopyFrom(recorded.recording)
            report.gaps.extend(recorded.gaps)
            if recorded.ending is not None:
                report.ending.CopyFrom(recorded.ending)
