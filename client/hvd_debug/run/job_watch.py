"""Looks for hangs and stragglers in one job, for `run` and for `monitor`."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future

from hvd_debug_daemon.background import in_background
from hvd_debug_daemon.clock import Clock
from hvd_debug_proto.snapshot_pb2 import Snapshot

from ..api import SNAPSHOT_STALL_AFTER_S
from ..controller.connect import SnapshotSource
from ..controller.nccl_ras import NcclRas
from ..controller.observe import Observation
from ..controller.values import add_values
from ..diagnosis.kinds import KINDS
from ..verdict import Verdict
from .settings import Settings
from .straggler_watch import StragglerWatch
from .watchdog import Watchdog
from .watched_job import WatchedJob

_RAS_AFTER_S = 20.0  # the shortest default of --stall-after


class JobWatch:
    def __init__(
        self,
        job: WatchedJob,
        settings: Settings,
        report: Callable[[Snapshot], None],
        abort: Callable[[], None],
        clock: Clock,
    ) -> None:
        self.job, self.stragglers = job, StragglerWatch(job.look, clock)
        self._straggler_look: Future[None] | None = None
        self._may_be_healthy = True  # by the last report

        def on_hang(seen: Observation) -> None:
            self._may_be_healthy = True  # or a probe might end the job before its bundle is saved
            add_values(seen.snapshot, seen.verdict, job.look, settings.values)
            report(seen.snapshot)
            self._may_be_healthy = _may_be_healthy(seen.verdict)

        look: SnapshotSource = job.look
        if settings.nccl_ras:
            look = NcclRas(clock).around(look, 0.9 * (settings.stall_after_s or _RAS_AFTER_S))
        on_overdue = abort if settings.abort else None
        self.watchdog = Watchdog(look, on_hang, on_overdue, settings.abort_after_s, clock)

    @property
    def short_threshold_s(self) -> float:
        """The threshold for a job that is ending, and cannot be watched for any longer."""
        return min(SNAPSHOT_STALL_AFTER_S, self.job.threshold_s)

    @property
    def is_stalled(self) -> bool:
        """A wait has grown old, and has not been reported."""
        return self.job.status.waiting_s >= self.short_threshold_s and not self.watchdog.is_hung

    def is_unhealthy(self) -> bool:
        """For /healthz, on which a job may be killed."""
        return self.watchdog.is_hung and not self._may_be_healthy

    def step(self) -> None:
        """Call this every second at least, after the job's `refresh`, unless we follow."""
        job, status = self.job, self.job.status
        counts = job.output.alarms, job.output.size, status.operations
        self.watchdog.step(job.threshold_s, status.waiting_s, *counts)
        is_free = self._straggler_look is None or self._straggler_look.done()
        is_flowing = not (self.watchdog.is_hung or self.is_stalled)
        least, most = status.least_waiting, status.most_waiting
        if is_free and is_flowing and self.stragglers.is_due(most - least, least):
            # On another thread, since sampling takes seconds in which a hang may begin.
            self._straggler_look = in_background(lambda: self.stragglers.look(job.threshold_s))


def _may_be_healthy(verdict: Verdict) -> bool:
    """A guess is no reason to kill a job, nor is a rank that works or serves."""
    is_a_guess = all(f.confidence == "possible" and KINDS[f.kind].is_late for f in verdict.findings)
    return is_a_guess or bool(verdict.action and verdict.action.kind == "wait")
