"""Findings about stalled waits that no visible rank explains: `unreachable` and `transport`."""

from __future__ import annotations

from collections.abc import Iterator

from hvd_debug_proto.report_pb2 import STARTUP
from hvd_debug_proto.snapshot_pb2 import Absence

from ...ranks import RankSet, named, verb
from ...verdict import Finding
from ...wording import some
from .. import advice
from ..analysis import Analysis
from ..wording import describe_waits, operations_of, strongest, weakest, who


def unreported(analysis: Analysis, is_explained: bool) -> Iterator[Finding]:
    """Ranks that gave no usable report. They may be victims, so none is called lagging."""
    evidence = analysis.evidence
    stalled = [
        wait for wait in analysis.graph.waits if wait in analysis.stalled and wait.stall is None
    ]
    unseen = RankSet.union(w.awaited - evidence.reported for w in stalled) & analysis.graph.sinks
    if not is_explained:
        unseen |= RankSet.union(wait.unsure for wait in stalled)
    unseen -= analysis.halted
    if not unseen:
        return
    waits = [wait for wait in stalled if (wait.awaited | wait.unsure) & unseen]
    directly = RankSet.union(wait.ranks for wait in waits)
    waiting = directly | analysis.graph.held_up_by(directly)
    silent = RankSet(r for r, a in evidence.absences.items() if a.cause == Absence.SILENT) & unseen
    ranks = silent or unseen
    gaps = [evidence.absences[r].gap for r in ranks if r in evidence.absences]
    gaps += [gap for r in ranks & evidence.reported for gap in evidence.reports[r].gaps]
    state = verb(ranks, "does", "do") + " not answer" if silent else "could not be looked at"
    yield Finding(
        kind="unreachable",
        ranks=list(ranks),
        waiting_ranks=list(waiting - ranks),
        operations=operations_of(waits),
        confidence="likely" if silent else "possible",
        summary=f"{who(evidence, ranks)} {state}, and no other rank explains why "
        f"{named(waiting)} {verb(waiting, 'waits', 'wait')}",
        evidence=describe_waits(waits),
        advice=list(dict.fromkeys(gap.remedy for gap in gaps if gap.remedy))[:2],
    )


def transport(analysis: Analysis) -> Iterator[Finding]:
    """Every rank has submitted the operation, and it does not finish."""
    evidence = analysis.evidence
    waits = [w for w in analysis.graph.waits if w in analysis.stalled and not w.awaited]
    if not waits:
        return
    stuck = RankSet.union(wait.ranks for wait in waits)
    waiting = stuck | analysis.graph.held_up_by(stuck)
    operations = operations_of(waits) or operations_of(analysis.graph.on(stuck))
    what = some(operations) or "an operation"
    hosts = sorted({evidence.host(rank) for rank in waiting} - {""})
    has_groups = any(wait.group or wait.kind == STARTUP or not wait.operations for wait in waits)
    yield Finding(
        kind="transport",
        ranks=[],
        waiting_ranks=list(waiting),
        operations=operations,
        confidence=weakest("likely" if has_groups else "possible", strongest(waits)),
        summary=f"no rank is late: {named(waiting)} {verb(waiting, 'is', 'are')} in {what}, "
        "and it does not finish",
        evidence=[
            *describe_waits(waits),
            *([f"the ranks run on {some(hosts, most=8)}"] if hosts else []),
        ],
        advice=advice.for_transport(several_hosts=len(hosts) > 1, has_groups=has_groups),
    )
