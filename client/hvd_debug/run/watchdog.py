"""Decides when to take a snapshot, when a hang is new or over, and when it may be aborted."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass

from hvd_debug_daemon.clock import Clock
from hvd_debug_proto.snapshot_pb2 import Snapshot

from ..api import SNAPSHOT_STALL_AFTER_S
from ..controller.connect import SnapshotSource
from ..controller.observe import Observation, examine
from ..messages import say_once
from ..verdict import Finding, Verdict

PATIENCE = 10  # times the threshold, before a rank that may only be slow is aborted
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
    was_slow: bool = False  # the culprit has at some time looked as if it might only be slow
    still_since: float | None = None  # since when every snapshot has shown it standing still


@dataclass(frozen=True)
class Actions:
    report: Callable[[Snapshot], None]
    recovered: Callable[[float], None]  # with the length of the hang
    abort: Callable[[], None] | None


class Watchdog:
    """Takes a snapshot when a sidecar says that a wait has grown old, or the job falls silent."""

    def __init__(
        self, look: SnapshotSource, actions: Actions, abort_after_s: float, clock: Clock
    ) -> None:
        self._look, self._actions = look, actions
        self._abort_after_s, self._clock = abort_after_s, clock
        self._hang: _Hang | None = None
        self._alarms = self._printed = 0
        self._silent_since = clock.monotonic()
        self._next_look = 0.0
        self._pause_s = 0.0

    @property
    def is_hung(self) -> bool:
        return self._hang is not None

    def step(self, stall_after_s: float, oldest_wait_s: float, alarms: int, printed: int) -> None:
        """`alarms` counts the stall warnings in the job's output, and `printed` its bytes."""
        now = self._clock.monotonic()
        if printed != self._printed:
            self._printed, self._silent_since = printed, now
        is_silent = now - self._silent_since >= PATIENCE * stall_after_s
        alarmed = alarms > self._alarms and self._hang is None
        if self._hang is None:
            is_due = oldest_wait_s >= stall_after_s or is_silent
            self._pause_s = self._pause_s if is_due else 0.0
        else:
            lasted_s = now - self._hang.began
            may_be_over = oldest_wait_s < max(lasted_s - _SLACK_S, now - self._hang.reported)
            # Before an abort, the culprit is watched for one threshold to see whether it moves.
            is_abort_near = lasted_s >= max(stall_after_s, self._abort_after_s - stall_after_s)
            is_due = may_be_over or (self._actions.abort is not None and is_abort_near)
        self._alarms = alarms
        if not (alarmed or (is_due and now >= self._next_look)):
            return
        # The stall inspector has its own check time, which may be shorter than ours.
        early = alarmed or self._hang is not None
        threshold_s = min(stall_after_s, SNAPSHOT_STALL_AFTER_S) if early else stall_after_s
        if alarmed and oldest_wait_s:
            threshold_s = min(threshold_s, max(oldest_wait_s - 1, 1.0))
        seen = examine(self._look, threshold_s, clock=self._clock)
        _log.info("after a wait of %.1f s, the job is %s", oldest_wait_s, seen.verdict.status)
        self._silent_since = self._clock.monotonic()
        if is_silent and _is_motionless(seen, PATIENCE * stall_after_s / 2):
            say_once("quiet", _QUIET)
        self._act(seen.snapshot, seen.verdict, stall_after_s)
        self._pause_s = min(max(2 * self._pause_s, 0.5), stall_after_s / 2, _LONGEST_PAUSE_S)
        self._next_look = self._clock.monotonic() + self._pause_s

    def job_succeeded(self) -> None:
        self._recover()

    def _act(self, snapshot: Snapshot, verdict: Verdict, stall_after_s: float) -> None:
        now = self._clock.monotonic()
        if verdict.status == "progressing":
            self._recover()
        if verdict.status != "hung":
            return
        began = now - (verdict.hung_seconds or snapshot.stall_after_s)
        has_begun_since = self._hang and verdict.hung_seconds and began > self._hang.reported
        if self._hang and has_begun_since and _has_worked(snapshot, now - self._hang.reported):
            self._recover()  # this hang is another one
            if now - began < stall_after_s:
                return
        if self._hang is None:
            self._hang = _Hang(began, now)
            self._actions.report(snapshot)
        if verdict.hung_seconds:  # it leaves out the time in which the job was suspended
            self._hang.began = max(self._hang.began, began)
        is_time = self._is_time_to_abort(self._hang, snapshot, verdict, stall_after_s)
        if not (is_time and self._actions.abort):
            return
        if all(f.kind == "lagging" and f.confidence == "possible" for f in verdict.findings):
            say_once("abort", "the job is not ended as long as no rank is known to be at fault")
        else:
            self._actions.abort()

    def _is_time_to_abort(
        self, hang: _Hang, snapshot: Snapshot, verdict: Verdict, stall_after_s: float
    ) -> bool:
        now, still_since = self._clock.monotonic(), hang.still_since
        if all(_may_only_be_slow(finding, snapshot) for finding in verdict.findings):
            hang.was_slow, hang.still_since, still_since = True, None, None
        elif still_since is None:
            hang.still_since = now
        # One snapshot can catch a slow rank in a long call, so it takes two. If the rank has been
        # seen to work, they must lie a threshold apart.
        is_still = still_since is not None and now - still_since >= stall_after_s * hang.was_slow
        limit_s = max(stall_after_s * (1 if is_still else PATIENCE), self._abort_after_s)
        return now - hang.began >= limit_s

    def _recover(self) -> None:
        if self._hang:
            self._actions.recovered(self._clock.monotonic() - self._hang.began)
        self._hang = None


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


def _may_only_be_slow(finding: Finding, snapshot: Snapshot) -> bool:
    """True unless we have seen the culprit stand still."""
    if finding.activity == "moving" or finding.confidence == "possible":
        return True
    late = set(finding.ranks) if finding.kind in ("lagging", "never_joined") else None
    return late is not None and not any(
        thread.HasField("burst")
        for report in snapshot.reports
        if report.identity.rank in late
        for thread in report.process.threads
    )
