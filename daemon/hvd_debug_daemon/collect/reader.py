"""Reads one process again and again, and keeps the latest of each kind of evidence.

The sidecar holds one reader. For a rank that has no sidecar, the controller holds it instead.
"""

from __future__ import annotations

import logging
import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import ModuleType

from hvd_debug_proto.report_pb2 import (
    Gap,
    Identity,
    Process,
    RankReport,
    StackCall,
    ThreadValues,
    Work,
)
from hvd_debug_proto.service_pb2 import (
    ACTIVITY,
    BARE_STACKS,
    IDENTITY,
    NATIVE,
    PROFILE,
    STACKS,
    Depth,
    Pace,
)

from ..background import in_background
from ..clock import Clock
from ..frameworks import mpi
from ..probes import (
    activity,
    compiled,
    cpython,
    interpreter,
    listeners,
    native,
    process,
    recording,
    steps,
    threads,
)
from ..probes.deadline import Prober
from ..probes.death import is_alive
from ..probes.errors import Unreadable
from ..probes.native_protocol import NEEDS_A_PAUSE
from . import chains, children, stacks, values
from .counters import Counters
from .host_context import HostContext
from .pace import PaceMeter
from .profile import ProfileHistory
from .progress import ProgressHistory
from .stack_history import StackHistory
from .stillness import Stillness
from .suspensions import Suspensions
from .work import WorkMeter

_log = logging.getLogger(__name__)

_READ_S = 3.0
_SLOW_S = 10.0
_TICK_S = 1.0
_WORKING_TICK_S = 2.0
_LATE_TICK_S = 1.0  # a tick that is this late means that we were suspended
_IDLE_PERIOD_S = 15.0
_JUST_NOW_S = 1.0


class RankReader:
    def __init__(
        self, pid: int, started: int, identity: Identity, folder: Path | None, clock: Clock = time
    ) -> None:
        self.pid, self.started, self.identity = pid, started, identity
        self._folder, self._clock = folder, clock
        self._lock = threading.Lock()
        self._gaps: dict[str, Gap] = {}
        self._suspensions = Suspensions(clock)
        self._progress = ProgressHistory(clock, self._suspensions)
        self._prober = Prober(while_waiting=self._suspensions.observe)
        self._read_at = self._counters_read_at = clock.monotonic()

        self._counters = Counters(pid, identity, self._count_progress)
        self._stacks = StackHistory(pid)
        self._process = Process(pid=pid)
        self._cpu: tuple[float, float] | None = None
        self._threads: list[threads.Sample] = []
        self._is_compiled = self._lacks_threads = self._were_still = False
        self._stacks_lost_at = -math.inf
        self._children: list[children.Child] = []
        self._stillness = Stillness(pid)
        self._chains: list[chains.Followed] = []
        self._may_read_paths = False
        self._work_meter = WorkMeter(pid, identity, clock)
        self._work: Work | None = None
        self._host_context = HostContext(pid, self._probe)
        self._native: list[native.Sample] = []
        self._native_instead: list[native.Sample] = []  # of Python's stacks, at the last read
        self._native_at = 0.0
        self._pace = PaceMeter(pid, folder, self._counters, clock)
        self._profile = ProfileHistory(pid, clock)

    @property
    def alive(self) -> bool:
        return is_alive(self.pid, self.started) and process.has_memory(self.pid)

    @property
    def is_working(self) -> bool:
        """It has just been seen to complete an operation, and waits on none."""
        is_recent = self._clock.monotonic() - self._progress.completed_at < _JUST_NOW_S
        return is_recent and self._waiting_s() < _JUST_NOW_S

    def pace(self) -> Pace:
        return self._pace.pace(self._progress.completed_at)

    def tick_period_s(self, stall_after_s: float) -> float:
        """When to tick next. A wait is noticed within two ticks, and most carry their own start."""
        return min(_WORKING_TICK_S if self.is_working else _TICK_S, stall_after_s / 8)

    def tick(self, stall_after_s: float) -> float:
        """Takes a cheap look at the rank, and returns the age of its oldest wait.

        Once the rank is idle this takes stacks too, now and then. They date the waits that no
        counter shows, and they are the evidence that is left if the job is killed.
        """
        with self._lock:
            self._look_for_suspension()
            period_s = min(stall_after_s / 4, _IDLE_PERIOD_S)
            if not self._is_flowing(period_s):
                self._read_counters(requests=False)
                self._host_context.listen_for_gpu_errors(list(self._counters.files))
            now, counted_at = self._clock.monotonic(), self._progress.counted_at
            is_idle = now - counted_at >= min(4.0, stall_after_s / 3)
            if is_idle and (self._read_at <= counted_at or now - self._read_at >= period_s):
                self._read_details()
            if self._pace.is_due:
                self._probe("history", lambda: self._pace.measure(self._progress.completed_at))
                self._gaps.pop("history", None)  # the other probes say why a rank is unreadable
            self._suspensions.observe()
            self._suspensions.longest_gap_s = self.tick_period_s(stall_after_s) + _LATE_TICK_S
            waiting_s = self._waiting_s()
            if self._needs_a_pause and (idle_s := self._progress.message().idle_s) >= stall_after_s:
                return idle_s  # it may have waited for that long, so the controller must look
            return waiting_s - self._suspensions.within(waiting_s)

    def report(self, depth: Depth.ValueType) -> RankReport:
        """Reads the rank to this depth. Once it has ended, returns the last evidence read."""
        if depth == IDENTITY:
            return RankReport(identity=self.identity)
        with self._lock:
            if depth in values.DEPTHS:
                return RankReport(identity=self.identity, values=self._read_values(depth))
            if depth in (STACKS, BARE_STACKS):
                self._may_read_paths, depth = depth == STACKS, STACKS
            self._look_for_suspension()
            if depth in (STACKS, ACTIVITY):
                self._read_counters(requests=False)
                if depth == STACKS and self._has_the_same_stacks():
                    if self._stacks.message() is None:  # no thread has run, so they hold as of now
                        self._stacks.read_at = self._clock.monotonic()
                        self._stillness.update(self._threads, self._stacks.read_at, may_poll=False)
                    self._probe("process", self._read_process)
                else:
                    self._read_details()
            if depth == ACTIVITY and self._stacks.read_at is not None and not self._needs_a_pause:
                self._probe("activity", self._read_activity, _SLOW_S)
            if depth == ACTIVITY:
                self._probe("waits", lambda: self._read_chains(to_the_end=True), _SLOW_S)
            if depth == PROFILE:
                self._read_counters(requests=False)
                self._probe("profile", self._read_profile, _SLOW_S)
            if self._progress.needs_longest_sleep:
                self._probe("sleep", self._read_longest_sleep)
            if depth == NATIVE:
                native.allow_pauses(self.pid)
                if self._needs_a_pause:
                    self._read_details()
                elif self._native_at <= self._progress.completed_at:
                    self._probe("native stacks", self._read_native, _SLOW_S)
            self._read_counters(requests=True)
            self._probe("history", self._pace.catch_up)
            self._gaps.pop("history", None)
            may_be_cut_off = self._waiting_s() > 0.5 and not self._counters.queues.awaits_a_peer()
            self._host_context.read_devices(list(self._counters.files), connections=may_be_cut_off)
            self._look_for_suspension()
            return self._message()

    def _read_values(self, depth: Depth.ValueType) -> list[ThreadValues]:
        """These are not kept, since a later request may allow fewer of them."""
        found: list[ThreadValues] = []
        read = partial(values.read, self.pid, self._threads, self._children, depth)
        self._probe("values", lambda: found.extend(read()))
        self._gaps.pop("values", None)  # the other probes say why a rank is unreadable
        return found

    @property
    def _needs_a_pause(self) -> bool:
        """Whether the last read missed the rank's call, because it was not allowed to pause it.

        The call that was seen before is then not reported, but is kept to compare with the next.
        """
        return any(gap.why == NEEDS_A_PAUSE for gap in list(self._gaps.values()))

    def _waiting_s(self) -> float:
        if self._needs_a_pause:
            return self._counters.waiting_s()
        return max(self._counters.waiting_s(), self._stacks.waiting_s(self._clock.monotonic()))

    def _look_for_suspension(self) -> None:
        with suppress(OSError):  # it has ended
            self._suspensions.observe(bool(process.stopped_by(self.pid)))

    def _has_the_same_stacks(self) -> bool:
        """True if a recent read still holds: the rank is in the same wait, or has not run since."""
        age_s = self._clock.monotonic() - self._read_at
        if age_s >= _IDLE_PERIOD_S + 2:
            return False
        if (call := self._stacks.message()) is not None:
            # A CUDA graph's entry may stay open in a healthy job, so only a new stack shows
            # whether a wait for the GPU keeps returning.
            is_sure = call.frozen or call.step != StackCall.DEVICE_SYNC
            return is_sure and self._stacks.is_waiting and age_s < self._counters.waiting_s()
        is_all_known = self._were_still and not self._children and not self._gaps
        return is_all_known and threads.have_slept(self.pid, self._threads)

    def _probe(self, what: str, probe: Callable[[], None], seconds: float = _READ_S) -> None:
        """Runs one read under a deadline, and keeps its failure as a gap named `what`."""
        if not self.alive:
            return
        try:
            self._prober.run(what, self.pid, probe, seconds)
        except Unreadable as error:
            if what not in self._gaps:
                _log.info("cannot read the %s of pid %d: %s", what, self.pid, error.why)
            if self.alive or self._stacks.read_at is None:
                self._gaps[what] = error.gap(what)
        else:
            self._gaps.pop(what, None)

    def _is_flowing(self, period_s: float) -> bool:
        """True if a glance shows Horovod completing operations.

        Once in a period this says False, so that a full read finds any that is left behind.
        """
        state, before = self._counters.queues.state, self._progress.counted_at
        is_due = self._clock.monotonic() - self._counters_read_at >= period_s
        if state and not is_due and self._waiting_s() < _JUST_NOW_S and "queue" not in self._gaps:
            self._probe("queue", self._counters.glance)
        return self._progress.counted_at > before

    def _read_counters(self, *, requests: bool) -> None:
        self._counters_read_at = self._clock.monotonic()
        self._probe("queue", lambda: self._counters.read_queues(requests=requests))
        flight, files = self._counters.flight, self._counters.files
        self._probe("flight recorder", lambda: flight.read(files, calls=requests))
        if folder := self._folder:
            self._probe("recording", lambda: self._counters.read_pulse(folder))

    def _read_details(self) -> None:
        self._read_at, self._work = self._clock.monotonic(), None
        self._probe("process", self._read_process)
        self._probe("system calls", lambda: process.check_system_calls(self.pid))
        had_stacks = self._stacks.read_at is not None and "stacks" not in self._gaps
        self._native_instead = []
        for what in ("MPI call", "threads"):  # these two are read only now and then
            self._gaps.pop(what, None)
        self._probe("stacks", self._read_stacks, _SLOW_S)
        if "stacks" in self._gaps and had_stacks:
            self._stacks_lost_at = self._clock.monotonic()
        if "stacks" in self._gaps and self.alive:
            self._probe("threads", self._read_without_python, _SLOW_S)
        self._probe("MPI calls", lambda: recording.check_mpi(self._folder, self.pid), _SLOW_S)
        self._probe("children", self._read_children, _SLOW_S)
        self._probe("waits", self._read_waits)
        own_files = {frame.file for thread in self._threads for frame in thread.frames if frame.own}
        self._host_context.read(list(self._counters.files), own_files)

    def _count_progress(self, moment: float, slack_s: float) -> None:
        self._progress.count(moment, slack_s)
        if moment >= (self._stacks.read_at or 0.0):
            self._stacks.forget_call()
            self._work_meter.forget()
            native.forbid_pauses(self.pid)

    def _read_process(self) -> None:
        described = process.describe(self.pid)
        described.listening.extend(listeners.addresses(self.pid))
        now, used = self._clock.monotonic(), process.cpu_seconds(self.pid)
        if self._cpu and now > self._cpu[0]:
            described.cpu_percent = round(100 * (used - self._cpu[1]) / (now - self._cpu[0]))
        if described.state != "Z" and any(described.command):
            self._process, self._cpu = described, (now, used)

    def _read_stacks(self) -> None:
        before = {one.tid: process.thread_usage(self.pid, one.tid) for one in self._threads}
        loaded, files = self._counters.frameworks, self._counters.files
        samples = stacks.read(self.pid, files)
        self._is_compiled = not samples[0].pthread
        self._lacks_threads = not all(sample.frames for sample in samples)
        samples = [samples[0], *(sample for sample in samples[1:] if sample.frames)]
        # One that ran during the read may have fallen asleep elsewhere than its stack shows.
        self._were_still = all(before.get(one.tid) == one.usage for one in samples)
        self._probe("source", lambda: threads.add_lines(self.pid, samples))
        now = self._clock.monotonic()
        threads.date_sleep(self._threads, samples, now)
        self._threads = samples
        if self._is_compiled:
            loaded = [mpi]  # even if it is linked statically, and so is not seen to be loaded
        elif self._stacks.may_be_in_compiled_mpi(samples[0], loaded, files):
            self._probe("MPI call", lambda: compiled.add_mpi_call(self.pid, samples[0]), _SLOW_S)
            if "MPI call" in self._gaps and self._stacks.is_in_compiled_call:
                return  # a failed read does not show that the call has returned
        self._note_stacks(samples, loaded, now)

    def _note_stacks(
        self, samples: list[threads.Sample], loaded: list[ModuleType], now: float
    ) -> None:
        files = self._counters.files
        digest = (compiled.digest if self._is_compiled else interpreter.digest)(self.pid, files)
        completed = self._stacks.update(samples, loaded, files, digest, now)
        self._threads = [*samples, *filter(None, [self._stacks.step_thread])]
        # A readable queue is the better evidence: Horovod's calls also return when they fail.
        if completed and self._counters.queues.waiting_s() <= 1:
            self._progress.completed_at = now
            native.forbid_pauses(self.pid)

    def _read_without_python(self) -> None:
        """Reads native stacks instead, as in an exit handler that runs after Python has ended."""
        main = threads.from_kernel(self.pid, self.pid)
        self._threads = [main]
        if self._needs_a_pause:
            return
        try:
            self._native_instead = native.read(self.pid)
            compiled.add_mpi_call(self.pid, main)
        except Unreadable as error:
            if error.why == NEEDS_A_PAUSE:  # any other failure adds nothing to the gap in stacks
                raise
        # A rank in MPI_Finalize is reported as having ended, and not as waiting for its peers.
        if main.frames and not main.frames[-1].function.endswith("MPI_Finalize"):
            self._note_stacks([main], [mpi], self._clock.monotonic())
        else:
            self._stacks.forget_call()

    def _read_children(self) -> None:
        # The workers of a rank that waits for its peers explain nothing, and are many.
        call = self._stacks.message()
        with_stacks = call is None or call.background
        pids, now = children.find(self.pid, self.identity.rank), self._clock.monotonic()
        self._children = children.read(pids, self._children, now, stacks=with_stacks)
        if with_stacks:
            self._work_meter.note(self._stacks.place, pids)

    def _read_waits(self) -> None:
        call, self._chains = self._stacks.message(), []
        is_outside = call is None or call.background
        self._stillness.update(self._threads, self._clock.monotonic(), may_poll=is_outside)
        if is_outside:
            self._read_chains(to_the_end=False)

    def _read_chains(self, *, to_the_end: bool) -> None:
        rank = children.Child(self._process, self._threads)
        self._chains = chains.follow(
            rank, self._children, to_the_end=to_the_end, with_paths=self._may_read_paths
        )

    def _read_activity(self) -> None:
        main, *others = self._threads
        wanted = [main, *(one for one in others if any(frame.own for frame in one.frames))]
        now = self._clock.monotonic()
        is_asleep = activity.all_asleep(wanted, now)
        work = in_background(lambda: self._work_meter.measure(is_asleep=is_asleep))
        try:
            children.measure_activity(self.pid, wanted, self._children, now)
        finally:
            self._work = work.result()
        self._read_at = self._clock.monotonic()  # or a tick would replace these samples at once

    def _read_profile(self) -> None:
        if self._is_compiled or not cpython.interpreter_files(self._counters.files):
            raise Unreadable("only Python ranks are sampled", "Use an MPI profiler.")
        workers = children.find(self.pid, self.identity.rank)
        on_gpu = steps.uses_a_gpu(self._counters.files)
        self._profile.sample(self._counters.frameworks, workers, on_gpu=on_gpu)

    def _read_longest_sleep(self) -> None:
        self._progress.note_longest_sleep(process.longest_sleep_s(self.pid))
        if self._stacks.message() is None:
            self._stillness.look_back(self._threads, self._clock.monotonic())

    def _read_native(self) -> None:
        # Noted first, so that a read that fails is not repeated.
        self._native, self._native_at = [], self._clock.monotonic()
        self._native = native.read(self.pid)

    def _message(self) -> RankReport:
        report = RankReport(identity=self.identity, process=self._process, work=self._work)
        report.writers.extend(self._work_meter.writers())
        parts = report.parts
        report.process.threads.extend(thread.message(parts) for thread in self._threads)
        report.children.extend(child.message(parts) for child in self._children)
        report.chains.extend(chain.message(parts) for chain in self._chains)
        queues = None if "queue" in self._gaps else self._counters.queues.message(parts)
        if queues is not None:
            report.horovod.CopyFrom(queues)
        report.progress.CopyFrom(self._progress.message())
        self._stacks.add_to(report, self._clock.monotonic())
        if self._needs_a_pause:
            report.ClearField("stack_call")
        self._add_native_stacks(report)
        self._host_context.add_to(report)
        self._add_recording(report)
        self._counters.flight.add_to(report)
        self._pace.add_to(report)
        self._profile.add_to(report, list(self._pace.waiting.calls))
        self._suspensions.deduct_from(report, stacks_read_at=self._stacks.read_at)
        is_unexplained = "stacks" in self._gaps and not report.HasField("ending")
        if is_unexplained and interpreter.is_finalizing(self.pid, self._counters.files):
            # If its stacks were readable before, it did not end when it became idle, but later.
            age_s = self._clock.monotonic() - self._stacks_lost_at
            report.ending.orderly, report.ending.age_s = True, min(report.progress.idle_s, age_s)
        if report.HasField("ending") and "stacks" in self._gaps:  # as in a hang in MPI_Finalize
            self._gaps["stacks"] = Gap(what="stacks", why="its interpreter has shut down")
        report.gaps.extend(self._gaps.values())
        if not self.alive:
            report.ending.gone = True
            report.sampled_ago_s = self._clock.monotonic() - self._read_at
            if self._read_at < self._progress.counted_at:  # it went on working after those stacks
                report.process.ClearField("threads")
        return report

    def _add_native_stacks(self, report: RankReport) -> None:
        samples = self._native
        if self._native_at <= self._progress.completed_at:
            samples = self._native_instead
            self._gaps.pop("native stacks", None)
        report.native_threads.extend(one.message(report.parts) for one in samples if one.frames)
        if self._lacks_threads or not all(one.frames for one in samples):
            report.gaps.append(native.unread_thread().gap("some threads' stacks"))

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
