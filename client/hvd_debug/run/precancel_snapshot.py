"""Takes a snapshot early in a stall, and keeps it in case the job is cancelled.

Ctrl-C and schedulers signal the ranks directly, before we can take another. A rank that unwinds
on that signal shuts Horovod down, which empties every queue.
"""

from __future__ import annotations

import math
from concurrent.futures import Future

from hvd_debug_daemon.background import in_background
from hvd_debug_daemon.clock import Clock
from hvd_debug_proto.service_pb2 import STACKS
from hvd_debug_proto.snapshot_pb2 import Snapshot

from ..controller.connect import SnapshotSource
from ..controller.observe import Observation
from ..verdict import Verdict

_PERIOD_S = 60.0
_JUST_NOW_S = 3.0


class PrecancelSnapshot:
    def __init__(self, look: SnapshotSource, clock: Clock) -> None:
        self._look, self._clock = look, clock
        self._kept: Future[Snapshot] | None = None
        self._taken_at = self._stalled_at = -math.inf

    def note(self, is_stalled: bool) -> None:
        now = self._clock.monotonic()
        if not is_stalled:
            return
        if now - self._stalled_at > _JUST_NOW_S:  # another stall
            self._kept = None
        self._stalled_at = now
        if now - self._taken_at >= _PERIOD_S:
            self._kept, self._taken_at = in_background(lambda: self._look(STACKS)), now

    def better_of(self, fresh: Observation) -> Snapshot:
        """The kept snapshot, if it shows a hang that lasted until the ranks began to end."""
        is_ending = any(report.HasField("ending") for report in fresh.snapshot.reports)
        cancelled_at = self._clock.monotonic() - fresh.snapshot.job.cancelled_ago_s
        kept = self._kept if cancelled_at - self._stalled_at <= _JUST_NOW_S else None
        if _still_shows_the_hang(fresh.verdict) or not is_ending or not (kept and kept.done()):
            return fresh.snapshot
        earlier = Observation.of(kept.result(), fresh.snapshot.stall_after_s)
        if earlier.verdict.status != "hung":
            return fresh.snapshot
        earlier.snapshot.job.CopyFrom(fresh.snapshot.job)
        return earlier.snapshot


def _still_shows_the_hang(verdict: Verdict) -> bool:
    """A late rank that unwinds on the signal has left its line, and seems to be moving."""
    late = [finding for finding in verdict.findings if finding.kind == "lagging"]
    return verdict.status == "hung" and all(f.location and f.activity != "moving" for f in late)
