"""Takes snapshots of a job until the verdict is known."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from hvd_debug_daemon.clock import Clock
from hvd_debug_proto.service_pb2 import COUNTERS, NATIVE, STACKS
from hvd_debug_proto.snapshot_pb2 import Snapshot

from ..diagnosis.analysis import Analysis
from ..diagnosis.live import conclude
from ..verdict import Verdict
from . import elastic
from .connect import SnapshotSource

_log = logging.getLogger(__name__)

_SHORTEST_PAUSE_S = 0.2
_LONGEST_PAUSE_S = 2.0
_SUSPECTS_PER_FINDING = 8
_MAX_SUSPECTS = 64
_NATIVE_PER_HOST = 2


@dataclass(frozen=True)
class Observation:
    snapshot: Snapshot
    analysis: Analysis
    verdict: Verdict

    @classmethod
    def of(cls, snapshot: Snapshot, stall_after_s: float) -> Observation:
        snapshot.stall_after_s = stall_after_s
        elastic.settle(snapshot)
        analysis = Analysis(snapshot)
        verdict = conclude(analysis)
        _log.debug("%d reports: %s", len(snapshot.reports), verdict.status)
        return cls(snapshot, analysis, verdict)


def examine(
    source: SnapshotSource, stall_after_s: float, *, may_pause: bool = True, clock: Clock = time
) -> Observation:
    """Takes a snapshot and, if it shows a hang, a second one to confirm it.

    The second measures what the suspects are doing. It also catches a job that has only just
    been resumed, whose operations all look old. Only then may a third take native stacks.
    """
    first = Observation.of(source(STACKS), stall_after_s)
    if first.verdict.status != "hung":
        return first
    late = [f for f in first.verdict.findings if f.kind in ("lagging", "never_joined")]
    suspects = [rank for finding in late for rank in finding.ranks[:_SUSPECTS_PER_FINDING]]
    if not suspects:
        clock.sleep(_SHORTEST_PAUSE_S)
    seen = Observation.of(source(COUNTERS, suspects[:_MAX_SUSPECTS]), stall_after_s)
    if may_pause and (unexplained := _unexplained(seen)):
        _log.info("taking native stacks of ranks %s", unexplained)
        return Observation.of(source(NATIVE, unexplained), stall_after_s)
    return seen


def _unexplained(seen: Observation) -> list[int]:
    """A few ranks of an established hang that Python stacks do not explain, across hosts."""
    evidence = seen.analysis.evidence
    ranks: dict[str, list[int]] = {}
    for finding in seen.verdict.findings if seen.verdict.status == "hung" else ():
        if finding.kind == "transport" or (finding.kind == "lagging" and not finding.location):
            for rank in finding.ranks or finding.waiting_ranks:
                ranks.setdefault(evidence.host(rank), []).append(rank)
    return [rank for here in ranks.values() for rank in here[:_NATIVE_PER_HOST]][:_MAX_SUSPECTS]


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
        left_s = seen.analysis.undecided_s(watched_s)
        if left_s is None and watched_s >= _SHORTEST_PAUSE_S:
            if seen.verdict.status != "unknown" or watched_s >= stall_after_s:
                break
            left_s = stall_after_s - watched_s
        if watched_s >= 2 * stall_after_s + _LONGEST_PAUSE_S:
            break
        if watched_s >= 1 and left_s:
            on_waiting(left_s)
        clock.sleep(max(min(watched_s / 2, left_s or 0, _LONGEST_PAUSE_S), _SHORTEST_PAUSE_S))
        seen = examine(source, stall_after_s, clock=clock)
    return seen
