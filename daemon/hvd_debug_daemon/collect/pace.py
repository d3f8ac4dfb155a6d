"""Measures, interval by interval, how fast a rank works and how much it waits."""

from __future__ import annotations

import math
from contextlib import suppress
from pathlib import Path

from hvd_debug_proto.history import Interval
from hvd_debug_proto.report_pb2 import RankReport
from hvd_debug_proto.service_pb2 import Pace

from ..clock import Clock
from ..inrank.procfs import read_proc
from ..probes import cgroups, process, shared
from ..probes.memory import Invalid
from ..probes.queue_sampler import QueueSampler
from ..probes.scheduling import CoreWaits
from .counters import Counters
from .history import IntervalHistory
from .waiting import WaitingMeter

_INTERVAL_S = 1.9  # just under the 2 s between two reads of a working rank
_PACE_S = 10.0
_WORKING_S = 20.0


class PaceMeter:
    def __init__(self, pid: int, folder: Path | None, counters: Counters, clock: Clock) -> None:
        self._pid, self._counters, self._clock = pid, counters, clock
        self.waiting = WaitingMeter(pid, folder)
        self._cores = CoreWaits(pid)
        self._history = IntervalHistory()
        self._sampler = QueueSampler(pid)
        self._measured_at = clock.monotonic()
        self._cpu_s: float | None = None
        self._counted: int | None = None  # operations, by Horovod's and Flight Recorder's counts
        self._is_counted = False  # that count has been seen to grow
        self._operations = 0.0
        self._memory_left: int | None = None

    @property
    def is_due(self) -> bool:
        return self._clock.monotonic() - self._measured_at >= _INTERVAL_S

    def measure(self, completed_at: float) -> None:
        """Closes an interval. `completed_at` is when the rank last completed an operation."""
        since, now = self._measured_at, self._clock.monotonic()
        self._measured_at, seconds = now, now - since
        cpu_s, resident_bytes = process.cpu_seconds(self._pid), process.resident_bytes(self._pid)
        cpu = math.nan if self._cpu_s is None else 100 * (cpu_s - self._cpu_s) / seconds
        self._cpu_s = cpu_s

        queued = self._sampler.take(self._counters.queues.state)
        self._read_waits(since, now)
        calls = self.waiting.take(seconds)
        shares = [share for share in (queued, calls.share) if share is not None and share >= 0]
        # Until its first operation the rank is starting up, and its waits say nothing of its pace.
        waiting = min(sum(shares), 1.0) if shares and completed_at else math.nan
        before, self._counted = (
            self._counted,
            self._counters.flight.completed + self._sampler.handles,
        )
        new = 0 if before is None else max(self._counted - before, 0)
        self._is_counted = self._is_counted or new > 0
        rate = new / seconds if self._is_counted else calls.calls_per_s
        self._operations += 0.0 if math.isnan(rate) else rate * seconds

        trainer = (self.waiting.calls[-1].thread if self.waiting.calls else 0) or self._pid
        working_s = seconds if math.isnan(waiting) else seconds * (1 - waiting)
        starved = self._cores.take(trainer, working_s) / seconds
        memory_gib = resident_bytes / (1 << 30)
        interval = Interval(seconds, rate, waiting, cpu, memory_gib, starved, calls.in_flight)
        self._history.add(interval, has_worked=completed_at > since)

    def catch_up(self) -> None:
        """Reads the latest waits, so that every rank's report has the same collectives."""
        if self._cpu_s is not None:
            self._read_waits(self._measured_at, self._clock.monotonic())
            self._memory_left = _memory_left(self._pid)

    def pace(self, completed_at: float) -> Pace:
        waiting = self._history.recent_waiting(_PACE_S)
        return Pace(
            waiting=None if math.isnan(waiting) else round(waiting, 2),
            operations=round(self._operations),
            is_working=bool(completed_at) and self._clock.monotonic() - completed_at < _WORKING_S,
        )

    def add_to(self, report: RankReport) -> None:
        if message := self._history.message(self._clock.monotonic() - self._measured_at):
            report.history.CopyFrom(message)
            report.group_waits.extend(self.waiting.group_waits(self._clock.monotonic()))
            if self._memory_left is not None:
                report.history.memory_left_gib = round(self._memory_left / (1 << 30), 2)

    def _read_waits(self, since: float, now: float) -> None:
        with suppress(Invalid):  # Flight Recorder was changing, and is read the next time
            self.waiting.read(since, now, self._counters.flight.recorders)


def _memory_left(pid: int) -> int:
    """The bytes that its cgroup or its host, whichever has less, can still give."""
    with open("/proc/meminfo") as file:
        rows = dict(line.split()[:2] for line in file)
    left = int(rows.get("MemAvailable:") or rows["MemFree:"]) << 10
    cgroup = shared.once(read_proc(pid, "cgroup"), lambda: cgroups.memory(pid))
    return min(left, max(cgroup.limit_bytes - cgroup.used_bytes, 0)) if cgroup else left
