"""Decides when to take a snapshot, when a hang is new or over, and when it may be aborted."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass

from hvd_debug_daemon.clock import Clock
from hvd_debug_proto.snapshot_pb2 import Snapshot

from ..api import SNAPSHOT_STALL_AFTER_S
from ..controller.connect import SnapshotSource
from ..controller.observe import Observation, examine
from ..diagnosis.kinds import KINDS, Outlook
from ..diagnosis.outlook import outlook
from ..diagnosis.rules.stuck import still_s
from ..diagnosis.thresholds import PATIENCE
from ..messages import say, say_once
from ..ranks import RankSet

NEVER = math.inf
_SLACK_S = 3.0  # sidecars' notices are a second or two old
_LONGEST_PAUSE_S = 30.0
_QUIET = (
    "the job prints nothing and no rank is seen to move, but none is seen to wait for another. "
    "`hvd-debug snapshot` shows where each is."
)
_log = logging.getLogger(__name__)


@dataclass
class _Hang:
    began: float  # on the clock
    reported: float
    unseen: RankSet  # the ranks that every report so far has called unreachable
    has_worked: bool = False  # a late rank was seen to work at some time during it
    excused_until: float = -math.inf  # the last look that found a debugger, a server or progress
    outlook: Outlook | None = None  # as of the last look
    changed_at: float = -math.inf  # when the outlook last changed
    abort_at: float = NEVER


class Watchdog:
    """Takes a snapshot when a sidecar says that a wait has grown old, or the job falls silent."""

    def __init__(
        self,
        look: SnapshotSource,
        report: Callable[[Observation], None],
        abort: Callable[[], None] | None,
        abort_after_s: float | None,
        clock: Clock,
    ) -> None:
        self._look, self._report, self._abort = look, report, abort
        self._abort_after_s, self._clock = abort_after_s, clock
        self._hang: _Hang | None = None
        self._alarms = self._printed = self._operations = 0
        self._silent_since = self._printed_at = self._still_since = clock.monotonic()
        self._looked_at = self._next_look = 0.0
        self._busy_since = -math.inf  # since a server was last idle; infinite while it is
        self._pause_s = 0.0

    @property
    def is_hung(self) -> bool:
        return self._hang is not None

    def step(
        self,
        stall_after_s: float,
        oldest_wait_s: float,
        alarms: int,
        printed: int,
        operations: int,
    ) -> None:
        """`alarms` counts the stall warnings in the job's output, and `printed` its bytes."""
        now = self._clock.monotonic()
        if operations != self._operations:
            self._operations, self._still_since = operations, now
        may_be_stuck = now - self._still_since >= PATIENCE * stall_after_s
        if printed != self._printed:
            self._printed, self._silent_since = printed, now
            self._printed_at = now
        is_silent = now - self._silent_since >= PATIENCE * stall_after_s
        alarmed = alarms > self._alarms and self._hang is None
        if self._hang is None:
            is_due = oldest_wait_s >= stall_after_s or is_silent or may_be_stuck
            self._pause_s = self._pause_s if is_due else 0.0
        else:
            lasted_s = now - self._hang.began
            may_be_over = oldest_wait_s < max(lasted_s - _SLACK_S, now - self._hang.reported)
            # An abort depends on what the ranks do, and unseen ranks may come into view.
            is_time = now >= min(self._hang.abort_at, self._looked_at + stall_after_s)
            is_followed = self._abort is not None or bool(self._hang.unseen)
            is_due = may_be_over or (is_followed and is_time)
        self._alarms = alarms
        if not (alarmed or (is_due and now >= self._next_look)):
            return
        # The stall inspector has its own check time, which may be shorter than ours.
        early = alarmed or self._hang is not None
        threshold_s = min(stall_after_s, SNAPSHOT_STALL_AFTER_S) if early else stall_after_s
        if alarmed and oldest_wait_s:
            threshold_s = min(threshold_s, max(oldest_wait_s - 1, 1.0))
        seen = examine(self._look, threshold_s, silent_s=now - self._printed_at, clock=self._clock)
        _log.info("after a wait of %.1f s, the job is %s", oldest_wait_s, seen.verdict.status)
        self._looked_at = self._silent_since = self._clock.monotonic()
        rested_s = still_s(seen.analysis)
        is_too_soon = rested_s < PATIENCE * stall_after_s
        # Look again when the ranks would be stuck. If that time has passed, start afresh.
        self._still_since = self._looked_at - (rested_s if is_too_soon else 0.0)
        has_just_begun = is_too_soon and rested_s >= stall_after_s
        if is_silent and not has_just_begun and _is_motionless(seen, PATIENCE * stall_after_s / 2):
            say_once("quiet", _QUIET)
        # An early look has a shorter threshold, and one look may catch a poll between its sleeps.
        is_stuck = any(KINDS[finding.kind].is_standstill for finding in seen.verdict.findings)
        if is_too_soon != is_stuck:
            self._act(seen, stall_after_s)
        self._pause_s = min(max(2 * self._pause_s, 0.5), stall_after_s / 2, _LONGEST_PAUSE_S)
        self._next_look = self._clock.monotonic() + self._pause_s

    def recover(self) -> None:
        if self._hang:
            lasted_s = self._clock.monotonic() - self._hang.began
            say(f"the job has recovered, after a stall of about {lasted_s:.0f} s")
        self._hang = None

    def _act(self, seen: Observation, stall_after_s: float) -> None:
        now, snapshot, verdict = self._clock.monotonic(), seen.snapshot, seen.verdict
        is_idle = verdict.status != "hung" and bool(seen.analysis.idle_servers)
        self._busy_since = math.inf if is_idle else min(self._busy_since, now)
        if verdict.status == "progressing" or is_idle:
            self.recover()
        # A server's peers have waited ever since its last request. That time is no part of a hang.
        if verdict.status != "hung" or now - self._busy_since < stall_after_s:
            return
        began = max(now - (verdict.hung_seconds or snapshot.stall_after_s), self._busy_since)
        has_begun_since = self._hang and verdict.hung_seconds and began > self._hang.reported
        if self._hang and has_begun_since and _has_worked(snapshot, now - self._hang.reported):
            self.recover()  # this hang is another one
            if now - began < stall_after_s:
                return
        unseen = RankSet(r for f in verdict.findings if f.kind == "unreachable" for r in f.ranks)
        in_view = seen.analysis.evidence.reported - unseen
        is_new = self._hang is None or bool(self._hang.unseen & in_view)
        self._hang = self._hang or _Hang(began, now, unseen)
        # Before the report, which redacts the snapshot in place.
        found = outlook(seen.analysis, verdict) if self._abort else None
        if is_new:
            self._hang.unseen -= in_view
            self._report(seen)
        if verdict.hung_seconds:  # it leaves out the time in which the job was suspended
            self._hang.began = max(self._hang.began, began)
        if self._abort and found:
            self._plan_abort(self._hang, found, stall_after_s)
            if now >= self._hang.abort_at and not is_new:  # a second look must confirm the first
                self._abort()

    def _plan_abort(self, hang: _Hang, found: Outlook, stall_after_s: float) -> None:
        if found is Outlook.ADVANCING and self._abort_after_s is not None:
            found = Outlook.WORKING  # the user's limit holds, however long the rank advances
        if found in (Outlook.IN_DEBUGGER, Outlook.SERVING, Outlook.ADVANCING):
            hang.excused_until = self._clock.monotonic()
        # Work has pauses, such as the fsync at the end of a checkpoint.
        hang.has_worked |= found in (Outlook.WORKING, Outlook.ADVANCING)
        if hang.has_worked and found is Outlook.MAY_END:
            found = Outlook.WORKING
        limit_s = abort_limit_s(found, stall_after_s, self._abort_after_s)
        # A look at a job that is just getting under way again, or ending, can show a false death
        # or cycle. So a new outlook must last for a threshold, however old the hang is.
        if hang.outlook not in (None, found):
            hang.changed_at = self._clock.monotonic()
        hang.outlook = found
        due_at = max(hang.began, hang.excused_until) + limit_s
        hang.abort_at = max(due_at, hang.changed_at + stall_after_s)
        _log.info("%s, so the hang may last for %.0f s", found.value, limit_s)
        if limit_s == NEVER:
            say_once(found.name, f"the job is not ended as long as {found.value}")
        elif due_at > self._clock.monotonic() + _SLACK_S:
            say_once(found.name, f"{found.value}; the job is ended if it lasts {limit_s:.0f} s")


def abort_limit_s(outlook: Outlook, stall_after_s: float, abort_after_s: float | None) -> float:
    """The table in docs/aborts.md. `abort_after_s` is None unless the user gave --abort-after."""
    patient_s = PATIENCE * stall_after_s
    if outlook is Outlook.CANNOT_END:
        return max(stall_after_s, abort_after_s or 0.0)
    if outlook is Outlook.MAY_END:
        return max(stall_after_s, abort_after_s or patient_s)
    if outlook is Outlook.WORKING:
        return max(patient_s, abort_after_s or 0.0)
    if outlook is Outlook.STUCK and abort_after_s is not None:
        return max(patient_s, abort_after_s)
    return NEVER


def _is_motionless(seen: Observation, seconds: float) -> bool:
    """Whether no rank has completed an operation or changed its stack for that long."""
    progress = [report.progress for report in seen.snapshot.reports]
    has_moved = any(one.HasField("moved_s") and one.moved_s < seconds for one in progress)
    is_idle = bool(progress) and all(one.idle_s >= seconds for one in progress)
    is_unexplained = not (seen.verdict.waits or seen.analysis.evidence.stopped)
    return seen.verdict.status == "unknown" and is_idle and is_unexplained and not has_moved


def _has_worked(snapshot: Snapshot, within_s: float) -> bool:
    """Whether every rank has completed an operation in that time."""
    return all(r.progress.seen and r.progress.idle_s < within_s for r in snapshot.reports)
