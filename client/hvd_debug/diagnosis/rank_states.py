"""Each rank's state, operation and line, with alike ranks folded together."""

from __future__ import annotations

from collections.abc import Sequence

from ..verdict import Finding, Location, RankState
from .analysis import Analysis
from .evidence import location_of
from .threads import main_location
from .waits.graph import Wait
from .wording import operations_of


def rank_states(analysis: Analysis, findings: Sequence[Finding]) -> list[RankState]:
    """Cover every rank of the job. Those that a finding names come first."""
    kinds = {rank: finding.kind for finding in reversed(findings) for rank in finding.ranks}
    alike: dict[tuple[str, Location | None, tuple[Wait, ...]], list[int]] = {}
    for rank in analysis.evidence.world:
        state = kinds.get(rank) or _state(analysis, rank)
        key = (state, _location(analysis, rank), tuple(analysis.graph.of(rank)))
        alike.setdefault(key, []).append(rank)
    states = [
        RankState(
            ranks,
            state,
            operations_of(waits),
            max((round(wait.age_s, 1) for wait in waits), default=None),
            location,
        )
        for (state, location, waits), ranks in alike.items()
    ]
    return sorted(states, key=lambda each: each.ranks[0] not in kinds)


def _state(analysis: Analysis, rank: int) -> str:
    report = analysis.evidence.reports.get(rank)
    if analysis.graph.of(rank):
        return "waiting"
    if report is None:
        return "unseen"
    if report.ending.gone:
        return "ended"
    return "stopped" if report.process.stopped_by else analysis.state_of(rank).value


def _location(analysis: Analysis, rank: int) -> Location | None:
    """The line that raised or exited, if the rank has; otherwise the line that it is on."""
    report = analysis.evidence.reports.get(rank)
    if report is None:
        return None
    return location_of(report.ending.frames) or main_location(analysis.evidence, rank)
