"""Takes snapshots of a job until the verdict is known."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from hvd_debug_daemon.clock import Clock
from hvd_debug_daemon.probes.native_protocol import NEEDS_A_PAUSE
from hvd_debug_proto.report_pb2 import STARTUP
from hvd_debug_proto.service_pb2 import COUNTERS, NATIVE, STACKS
from hvd_debug_proto.snapshot_pb2 import Snapshot

from ..diagnosis.analysis import Analysis
from ..diagnosis.live import conclude
from ..diagnosis.rules.stuck import left_to_watch_s
from ..diagnosis.suspects import ranks_to_sample, ranks_to_unwind
from ..verdict import Verdict
from .connect import SnapshotSource

_log = logging.getLogger(__name__)

_SHORTEST_PAUSE_S = 0.2
_LONGEST_PAUSE_S = 2.0
_START_UP_CHECKS = 3
_START_UP_PAUSE_S = 1.0


@dataclass(frozen=True)
class Observation:
    snapshot: Snapshot
    analysis: Analysis
    verdict: Verdict

    @classmethod
    def of(cls, snapshot: Snapshot, stall_after_s: float) -> Observation:
        snapshot.stall_after_s = stall_after_s
        analysis = Analysis(snapshot)
        verdict = conclude(analysis)
        _log.debug("%d reports: %s", len(snapshot.reports), verdict.status)
        return cls(snapshot, analysis, verdict)


def examine(
    source: SnapshotSource,
    stall_after_s: float,
    *,
    may_pause: bool = True,
    silent_s: float = math.inf,
    clock: Clock = time,
) -> Observation:
    """Takes a snapshot and, if it shows a hang, a second one to confirm it.

    The second measures what the suspects are doing. It also catches a job that has only just
    been resumed, whose operations all look old. Last come the native stacks of the ranks
    that may be working or waiting, in a hang or in a job that has been quiet for as long.

    Only a request at depth NATIVE lets a rank be paused, where it cannot be read otherwise. It is
    sent if a wait has stalled, or the job has printed nothing for the threshold. `silent_s` says
    for how long, and is infinite if the user has asked for this look.
    """

    def may_ask_for_native_stacks() -> bool:
        return may_pause and (silent_s >= stall_after_s or bool(seen.analysis.stalled))

    seen = Observation.of(source(STACKS), stall_after_s)
    idle_s = 0.0 if silent_s == math.inf else stall_after_s
    if may_ask_for_native_stacks() and (unread := _ranks_that_need_a_pause(seen, idle_s)):
        _log.info("letting ranks %s be paused", unread)
        seen = Observation.of(source(NATIVE, unread), stall_after_s)
    for _ in range(_START_UP_CHECKS if may_pause else 0):
        if not _may_be_starting(seen):
            break
        clock.sleep(_START_UP_PAUSE_S)
        seen = Observation.of(source(STACKS), stall_after_s)
    if seen.verdict.status == "hung":
        suspects = ranks_to_sample(seen.verdict)
        if not suspects:
            clock.sleep(_SHORTEST_PAUSE_S)
        seen = Observation.of(source(COUNTERS, suspects), stall_after_s)
    if may_ask_for_native_stacks() and (in_doubt := ranks_to_unwind(seen.analysis, seen.verdict)):
        _log.info("taking native stacks of ranks %s", in_doubt)
        was_hung = seen.verdict.status == "hung"
        seen = Observation.of(source(NATIVE, in_doubt), stall_after_s)
        if not was_hung and (suspects := ranks_to_sample(seen.verdict)):
            seen = Observation.of(source(COUNTERS, suspects), stall_after_s)
    return seen


def _ranks_that_need_a_pause(seen: Observation, idle_s: float) -> list[int]:
    """Ranks that could not be read without one, and have completed nothing for `idle_s`."""
    if seen.analysis.evidence.progressing and not seen.analysis.stalled:
        return []
    return [
        report.identity.rank
        for report in seen.snapshot.reports
        if report.progress.idle_s >= idle_s and any(gap.why == NEEDS_A_PAUSE for gap in report.gaps)
    ]


def _may_be_starting(seen: Observation) -> bool:
    """Whether a hang in start-up may be a moment of a slow start, and no rank is seen asleep.

    Lightning's first rank waits while the others import their libraries. One snapshot can catch
    them between two imports, or just as the last one arrives.
    """
    if seen.verdict.status != "hung" or all(w.entry.kind != STARTUP for w in seen.analysis.stalled):
        return False
    late = {rank for finding in seen.verdict.findings for rank in finding.ranks}
    states = [r.process.state for r in seen.snapshot.reports if r.identity.rank in late]
    return not states or any(state in ("R", "D") for state in states)


def observe(
    source: SnapshotSource,
    stall_after_s: float,
    on_waiting: Callable[[float], None] = lambda _: None,
    clock: Clock = time,
) -> Observation:
    """Returns when a wait has lasted for the threshold, or when every wait has seen progress.

    `on_waiting` is told how many more seconds that may take.
    """
    seen = examine(source, stall_after_s, clock=clock)
    start = clock.monotonic()
    while seen.verdict.status != "hung" and seen.analysis.can_learn_more:
        watched_s = clock.monotonic() - start
        polling_s = left_to_watch_s(seen.analysis, watched_s)
        left_s = seen.analysis.undecided_s(watched_s) if polling_s is None else polling_s
        if left_s is None and watched_s >= _SHORTEST_PAUSE_S:
            if seen.verdict.status != "unknown" or watched_s >= stall_after_s:
                break
            left_s = stall_after_s - watched_s
        if watched_s >= 2 * stall_after_s + _LONGEST_PAUSE_S and polling_s is None:
            break
        if watched_s >= 1 and left_s:
            on_waiting(left_s)
        clock.sleep(max(min(watched_s / 2, left_s or 0, _LONGEST_PAUSE_S), _SHORTEST_PAUSE_S))
        seen = examine(source, stall_after_s, clock=clock)
    return seen
