"""Each rank's state, operation and line, with alike ranks folded together."""

from __future__ import annotations

from collections.abc import Sequence

from ..verdict import Finding, Location, RankState
from .analysis import Analysis
from .evidence import location_of
from .graph import Wait
from .ranks.threads import main_location
from .wording import operations_of


def rank_states(analysis: Analysis, findings: Sequence[Finding]) -> list[RankState]:
    """Cover every rank of the job. Those that a finding names come first."""
    evidence, graph = analysis.evidence, analysis.graph
    kinds = {rank: finding.kind for finding in reversed(findings) for rank in finding.ranks}
    lines: dict[int, Location | None] = {}
    for ranks in evidence.alike.values():
        lines.update(dict.fromkeys(ranks, main_location(evidence, ranks[0])))
    for rank in evidence.having("ending"):  # the line that raised or exited
        lines[rank] = location_of(evidence.reports[rank].ending.frames) or lines[rank]
    alike: dict[tuple[str, Location | None, tuple[Wait, ...]], list[int]] = {}
    for rank in evidence.world:
        waits = graph.of(rank)
        state = kinds.get(rank) or ("waiting" if waits else _state(analysis, rank))
        alike.setdefault((state, lines.get(rank), waits), []).append(rank)
    states = []
    for (state, location, waits), ranks in alike.items():
        age_s = max((round(wait.age_s, 1) for wait in waits), default=None)
        states.append(RankState(ranks, state, operations_of(waits), age_s, location))
    return sorted(states, key=lambda each: each.ranks[0] not in kinds)


def _state(analysis: Analysis, rank: int) -> str:
    report = analysis.evidence.reports.get(rank)
    if report is None:
        return "unseen"
    if report.ending.gone:
        return "ended"
    if report.process.stopped_by:
        return "stopped"
    # A rank that makes progress is working, even if this snapshot caught it in a call.
    if rank in analysis.evidence.progressing or analysis.evidence.has_moved(report):
        return "working"
    return analysis.threads.of(rank).state.value
