"""Each rank's state, operation, age and line, with alike ranks folded into one row."""

from __future__ import annotations

from dataclasses import dataclass

from ..diagnosis.analysis import Analysis
from ..diagnosis.threads import main_location
from ..diagnosis.wording import operations_of
from ..ranks import RankSet
from ..verdict import Location, Verdict


@dataclass(frozen=True)
class Row:
    ranks: RankSet
    # A finding's kind, or "waiting", "working", "ended" or "unseen".
    state: str
    operations: list[str]
    age_s: float | None  # of the oldest wait
    location: Location | None


def rank_rows(verdict: Verdict, analysis: Analysis) -> list[Row]:
    """The ranks that a finding names come first."""
    evidence, graph = analysis.evidence, analysis.graph
    kinds = {rank: f.kind for f in reversed(verdict.findings) for rank in f.ranks}
    alike: dict[tuple[object, ...], tuple[str, Location | None, list[int]]] = {}
    for rank in evidence.world:
        state = kinds.get(rank) or _state(analysis, rank)
        location = main_location(evidence, rank)
        key = (state, location, *graph.of(rank))
        alike.setdefault(key, (state, location, []))[2].append(rank)
    rows = [
        Row(
            RankSet(ranks),
            state,
            operations_of(graph.of(ranks[0])),
            max((wait.age_s for wait in graph.of(ranks[0])), default=None),
            location,
        )
        for state, location, ranks in alike.values()
    ]
    return sorted(rows, key=lambda row: row.ranks.first not in kinds)


def _state(analysis: Analysis, rank: int) -> str:
    report = analysis.evidence.reports.get(rank)
    if analysis.graph.of(rank):
        return "waiting"
    if report is None:
        return "unseen"
    if report.ending.gone:
        return "ended"
    return "stopped" if report.process.stopped_by else "working"
