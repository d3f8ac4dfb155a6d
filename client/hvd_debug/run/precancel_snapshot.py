"""A look at a stall, kept in case a scheduler signals the ranks before we can take another.

A rank that is killed leaves its sidecar's last sample. One that unwinds, as on SIGINT, shuts
Horovod down and empties every queue first.
"""

from __future__ import annotations

import math
import time
from concurrent.futures import Future

from hvd_debug_daemon.background import in_background
from hvd_debug_proto.service_pb2 import STACKS
from hvd_debug_proto.snapshot_pb2 import Snapshot

from ..controller.connect import SnapshotSource
from ..controller.observe import Observation

_PERIOD_S = 60.0
_JUST_NOW_S = 3.0


class PrecancelSnapshot:
    def __init__(self, look: SnapshotSource) -> None:
        self._look = look
        self._kept: Future[Snapshot] | None = None
        self._taken_at = self._stalled_at = -math.inf

    def note(self, is_stalled: bool) -> None:
        now = time.monotonic()
        if not is_stalled:
            return
        if now - self._stalled_at > _JUST_NOW_S:  # another stall
            self._kept = None
        self._stalled_at = now
        if now - self._taken_at >= _PERIOD_S:
            self._kept, self._taken_at = in_background(lambda: self._look(STACKS)), now

    def better_of(self, fresh: Observation) -> Snapshot:
        """The kept look, if it shows a hang that lasted until the ranks began to end."""
        is_ending = any(report.HasField("ending") for report in fresh.snapshot.reports)
        cancelled_at = time.monotonic() - fresh.snapshot.job.cancelled_ago_s
        kept = self._kept if cancelled_at - self._stalled_at <= _JUST_NOW_S else None
        if fresh.verdict.status == "hung" or not is_ending or not (kept and kept.done()):
            return fresh.snapshot
        earlier = Observation.of(kept.result(), fresh.snapshot.stall_after_s)
        if earlier.verdict.status != "hung":
            return fresh.snapshot
        earlier.snapshot.job.CopyFrom(fresh.snapshot.job)
        return earlier.snapshot
