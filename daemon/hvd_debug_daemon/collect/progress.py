"""When a rank last completed an operation, and so how long it has been idle."""

from __future__ import annotations

from hvd_debug_proto.report_pb2 import Progress

from ..clock import Clock
from .suspensions import Suspensions


class ProgressHistory:
    def __init__(self, clock: Clock, suspensions: Suspensions) -> None:
        self._clock, self._suspensions = clock, suspensions
        self._watched_since = clock.monotonic()
        self._slack_s = 0.0
        self._unsuspended_since: float | None = None
        self.completed_at = 0.0  # by a counter or by the stacks; 0 if neither has shown it
        self.counted_at = self._watched_since  # by a counter

    def count(self, moment: float, slack_s: float) -> None:
        """A counter shows an operation completed at `moment`, or up to `slack_s` earlier."""
        if moment >= self.counted_at:
            self.counted_at, self._slack_s = moment, slack_s
        self.completed_at = max(moment, self.completed_at)

    @property
    def has_counted(self) -> bool:
        return self.counted_at > self._watched_since

    @property
    def needs_longest_sleep(self) -> bool:
        """True if the rank was idle before we watched, so a suspension may have gone unseen."""
        return self.completed_at < self._watched_since and self._unsuspended_since is None

    def note_longest_sleep(self, seconds: float) -> None:
        self._unsuspended_since = min(self._clock.monotonic() - seconds, self._watched_since)

    def message(self) -> Progress:
        now = self._clock.monotonic()
        idle_s = now - (self.completed_at or self._watched_since)
        # A rank that is still stopped is idle for that very reason.
        suspended_s = 0.0 if self._suspensions.is_stopped else self._suspensions.within(idle_s)
        progress = Progress(
            idle_s=round(idle_s - suspended_s, 2),
            seen=bool(self.completed_at),
            slack_s=round(self._slack_s, 2),
        )
        if self.completed_at < self._watched_since:
            known_s = now - (self._unsuspended_since or self._watched_since)
            progress.unsuspended_s = round(known_s - suspended_s, 2)
        elif suspended_s:
            progress.unsuspended_s = progress.idle_s
        return progress
