"""Reads one process again and again, and keeps the last of each kind of evidence.

The sidecar holds one reader. For a rank that has no sidecar, the controller holds it instead.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

from hvd_debug_proto.report_pb2 import Gap, Identity, Process, Progress, RankReport
from hvd_debug_proto.service_pb2 import ACTIVITY, NATIVE, STACKS, Depth

from ..probes import interpreter, native, process, recording, threads
from ..probes.deadline import Prober
from ..probes.death import is_alive
from ..probes.errors import Unreadable
from . import children
from .counters import Counters
from .host_context import HostContext
from .stack_history import StackHistory

_READ_S = 3.0
_PY_SPY_S = 10.0
_IDLE_PERIOD_S = 15.0
_JUST_NOW_S = 1.0


class RankReader:
    def __init__(self, pid: int, started: int, identity: Identity, folder: Path | None) -> None:
        self.pid, self.started, self.identity = pid, started, identity
        self._folder = folder
        self._lock = threading.Lock()
        self._prober = Prober()
        self._gaps: dict[str, Gap] = {}
        self._watched_since = self._read_at = self._counters_read_at = time.monotonic()
        self._progress_at: float | None = None
        self._slack_s = 0.0
        self._counted_at = self._watched_since  # the last progress that a counter showed

        self._counters = Counters(pid, identity, self._count_progress)
        self._stacks = StackHistory(pid)
        self._process = Process(pid=pid)
        self._cpu: tuple[float, float] | None = None
        self._threads: list[threads.Sample] = []
        self._were_still = False
        self._children: list[children.Child] = []
        self._host_context = HostContext(pid, self._probe)
        self._native: list[native.Sample] = []
        self._native_at = 0.0

    @property
    def alive(self) -> bool:
        return is_alive(self.pid, self.started) and process.has_memory(self.pid)

    @property
    def is_working(self) -> bool:
        """It has just been seen to complete an operation, and waits on none."""
        is_recent = time.monotonic() - (self._progress_at or 0.0) < _JUST_NOW_S
        return is_recent and self._waiting_s() < _JUST_NOW_S

    def tick(self, stall_after_s: float) -> float:
        """A cheap look, for a healthy rank. Returns the age of the rank's oldest wait.

        Once the rank is idle this takes stacks too, now and then. They date the waits that no
        counter shows, and they are the evidence that is left if the job is killed.
        """
        with self._lock:
            period_s = min(stall_after_s / 4, _IDLE_PERIOD_S)
            if not self._is_flowing(period_s):
                self._read_counters(requests=False)
            now, last = time.monotonic(), self._read_at
            is_idle = now - self._counted_at >= min(4.0, stall_after_s / 3)
            if is_idle and (last <= self._counted_at or now - last >= period_s):
                self._read_details()
            return self._waiting_s()

    def report(self, depth: Depth.ValueType) -> RankReport:
        """Once the process has ended, this is the last evidence that was read."""
        with self._lock:
            if depth in (STACKS, ACTIVITY):
                self._read_counters(requests=False)
                if depth == STACKS and self._has_the_same_stacks():
                    self._probe("process", self._read_process)
                else:
                    self._read_details()
            if depth == ACTIVITY and self._stacks.read_at is not None:
                self._probe("activity", self._read_activity, _PY_SPY_S)
            if depth == NATIVE and self._native_at <= (self._progress_at or 0.0):
                self._probe("native stacks", self._read_native, _PY_SPY_S)
            self._read_counters(requests=True)
            may_be_cut_off = self._waiting_s() > 0.5 and not self._counters.queues.awaits_a_peer()
            self._host_context.read_devices(list(self._counters.files), connections=may_be_cut_off)
            return self._message()

    def _waiting_s(self) -> float:
        return max(self._counters.waiting_s(), self._stacks.waiting_s(time.monotonic()))

    def _has_the_same_stacks(self) -> bool:
        """As at a recent read: it is in a wait that still lasts, or has not run since."""
        age_s = time.monotonic() - self._read_at
        if age_s >= _IDLE_PERIOD_S + 2:
            return False
        if self._stacks.message() is not None:
            return self._stacks.is_waiting and age_s < self._counters.waiting_s()
        is_all_known = self._were_still and not self._children and not self._gaps
        return is_all_known and threads.have_slept(self.pid, self._threads)

    def _probe(self, what: str, probe: Callable[[], None], seconds: float = _READ_S) -> None:
        if not self.alive:
            return
        try:
            self._prober.run(what, self.pid, probe, seconds)
        except Unreadable as error:
            if self.alive or self._stacks.read_at is None:
                self._gaps[what] = error.gap(what)
        else:
            self._gaps.pop(what, None)

    def _is_flowing(self, period_s: float) -> bool:
        """Horovod completes operations. Once in a period all is read, as one may be left behind."""
        state, before = self._counters.queues.state, self._counted_at
        is_due = time.monotonic() - self._counters_read_at >= period_s
        if state and not is_due and self._waiting_s() < _JUST_NOW_S and "queue" not in self._gaps:
            self._probe("queue", self._counters.glance)
        return self._counted_at > before

    def _read_counters(self, *, requests: bool) -> None:
        self._counters_read_at = time.monotonic()
        self._probe("queue", lambda: self._counters.read_queues(requests=requests))
        if folder := self._folder:
            self._probe("recording", lambda: self._counters.read_pulse(folder))

    def _read_details(self) -> None:
        self._read_at = time.monotonic()
        self._probe("process", self._read_process)
        self._probe("stacks", self._read_stacks, _PY_SPY_S)
        if "stacks" in self._gaps and self.alive:
            self._stacks.forget_call()
            self._probe("threads", self._read_bare_thread)
        self._probe("children", self._read_children, _PY_SPY_S)
        own_files = {frame.file for thread in self._threads for frame in thread.frames if frame.own}
        self._host_context.read(list(self._counters.files), own_files)

    def _count_progress(self, moment: float, slack_s: float) -> None:
        if moment >= self._counted_at:
            self._slack_s = slack_s
        self._counted_at = max(moment, self._counted_at)
        self._progress_at = max(moment, self._progress_at or 0.0)
        if moment >= (self._stacks.read_at or 0.0):
            self._stacks.forget_call()

    def _read_process(self) -> None:
        described = children.describe(self.pid)
        now, used = time.monotonic(), process.cpu_seconds(self.pid)
        if self._cpu:
            described.cpu_percent = round(100 * (used - self._cpu[1]) / (now - self._cpu[0]))
        if described.state != "Z" and any(described.command):
            self._process, self._cpu = described, (now, used)

    def _read_stacks(self) -> None:
        before = {one.tid: process.thread_usage(self.pid, one.tid) for one in self._threads}
        samples = threads.from_python(self.pid)
        # One that ran during the read may have fallen asleep elsewhere than its stack shows.
        self._were_still = all(before.get(one.tid) == one.usage for one in samples)
        if not samples:
            raise Unreadable("its interpreter runs no Python code", "It is starting or exiting.")
        frames = [frame for sample in samples for frame in sample.frames]
        self._probe("source", lambda: threads.add_source(self.pid, frames))
        threads.carry_sleep(self._threads, samples)
        self._threads = samples
        loaded, files = self._counters.frameworks, self._counters.files
        digest = interpreter.digest(self.pid, files)
        returned = self._stacks.update(samples, loaded, files, digest, time.monotonic())
        self._threads = [*samples, *filter(None, [self._stacks.step_thread])]
        # A readable queue is the better witness: Horovod's calls also return when they fail.
        if returned and not (self._counters.queues.state and self._counters.queues.waiting_s() > 1):
            self._progress_at = time.monotonic()

    def _read_bare_thread(self) -> None:
        self._threads = [threads.from_kernel(self.pid, self.pid)]

    def _read_children(self) -> None:
        # The workers of a rank that waits for its peers explain nothing, and are many.
        is_waiting = self._stacks.message() is not None
        self._children = children.read(self.pid, self._children, stacks=not is_waiting)

    def _read_activity(self) -> None:
        children.measure_activity(self.pid, self._threads, self._children)

    def _read_native(self) -> None:
        self._native, self._native_at = [], time.monotonic()  # a read that fails has paused it too
        self._native = native.read(self.pid)

    def _message(self) -> RankReport:
        now = time.monotonic()
        report = RankReport(identity=self.identity, process=self._process)
        parts = report.parts
        report.process.threads.extend(thread.message(parts) for thread in self._threads)
        report.children.extend(child.message(parts) for child in self._children)
        queues = None if "queue" in self._gaps else self._counters.queues.message(parts)
        if queues is not None:
            report.horovod.CopyFrom(queues)
        if (call := self._stacks.message()) is not None:
            report.stack_call.CopyFrom(call)
        report.progress.CopyFrom(self._progress(now))
        if self._native_at > (self._progress_at or 0.0):
            report.native_threads.extend(thread.message(parts) for thread in self._native)
        else:
            self._gaps.pop("native stacks", None)
        self._host_context.add_to(report)
        self._add_recording(report)
        if report.HasField("ending") and "stacks" in self._gaps:  # as in a hang in MPI_Finalize
            self._gaps["stacks"] = Gap(what="stacks", why="its interpreter has shut down")
        report.gaps.extend(self._gaps.values())
        if not self.alive:
            report.ending.gone = True
            report.sampled_ago_s = now - self._read_at
            if self._read_at < self._counted_at:  # it went on working after those stacks
                report.process.ClearField("threads")
        return report

    def _progress(self, now: float) -> Progress:
        progress = Progress(
            idle_s=round(now - (self._progress_at or self._watched_since), 2),
            seen=self._progress_at is not None,
            slack_s=round(self._slack_s, 2),
        )
        if self._stacks.moved_at is not None:
            progress.moved_s = round(now - self._stacks.moved_at, 2)
        return progress

    def _add_recording(self, report: RankReport) -> None:
        """The ring outlives the process, so it is read whether that is alive or not."""
        try:
            recorded = self._folder and recording.read(self._folder, self.pid, report.parts)
        except (OSError, ValueError) as error:
            report.gaps.add(what="recording", why=str(error), remedy="The verdict rests on stacks.")
            return
        if recorded:
            recording.add_source(recorded, self.pid if self.alive else os.getpid())
            report.recording.CopyFrom(recorded.recording)
            if recorded.ending is not None:
                report.ending.CopyFrom(recorded.ending)
