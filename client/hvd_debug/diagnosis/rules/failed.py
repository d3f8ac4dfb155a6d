"""Findings about the failures that began a job's end."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from hvd_debug_proto.report_pb2 import COLLECTIVE, Group

from ...ranks import RankSet, named, verb
from ...verdict import Finding, Location, Side
from ...wording import some
from .. import confidence
from ..advice import advise
from ..analysis import Analysis
from ..evidence import Evidence, location_of
from ..graph import Wait, ranks_of
from ..kinds import KINDS
from ..wording import describe_waits, hosts_of, who
from .sides import describe_sides, side_of

_PROGRAM_END = "the end of the program"


def failed(analysis: Analysis) -> Iterator[Finding]:
    evidence, graph = analysis.evidence, analysis.graph
    if not analysis.failures:
        return
    # At the end of a healthy job, too, a rank may leave while the last operation is finishing.
    in_error = evidence.where(lambda report: report.ending.exception)
    missed = RankSet.union(
        wait.awaited for wait in graph.waits if wait in analysis.stalled or wait.ranks & in_error
    )
    left = graph.on(missed & evidence.finished)
    left = [wait for wait in left if wait.entry.kind == COLLECTIVE and not wait.disagrees]
    if extra := [wait for wait in left if _is_extra(evidence, wait)]:
        missed -= RankSet.union(wait.members for wait in extra) & evidence.finished
        yield _a_step_too_many(analysis, extra)
    elif skipped := [wait for wait in left if _was_skipped(evidence, wait)]:
        missed -= skipped[0].awaited
        yield _a_call_too_few(analysis, skipped[0])
    for failure in analysis.failures:
        ranks = failure.ranks if failure.is_error else failure.ranks & missed
        if not ranks and not failure.is_error:
            continue
        waits = graph.on(ranks) if ranks else graph.waits
        finding = analysis.finding(failure.kind, ranks, waits, failure.confidence)
        waiting = RankSet(finding.waiting_ranks)
        summary = failure.summary(who(evidence, ranks) if ranks else "")
        whom, hosts = named(ranks) if ranks else "each rank", hosts_of(evidence, ranks)
        yield replace(
            finding,
            waiting_ranks=list(waiting | failure.victims),
            operations=list(dict.fromkeys([*failure.operations, *finding.operations])),
            summary=summary + (f", which left {named(waiting)} waiting" if waiting else ""),
            location=failure.location,
            traceback=list(failure.traceback),
            evidence=[*failure.notes, *describe_waits([w for w in waits if not w.ledger.stall])],
            advice=advise(evidence, *failure.topics, ranks=whom, hosts=hosts),
        )


def _is_extra(evidence: Evidence, wait: Wait) -> bool:
    """Whether most members have run to the end without this collective, and so are not early."""
    finished = wait.awaited & evidence.finished
    return len(finished) > len(wait.members - finished)


def _was_skipped(evidence: Evidence, wait: Wait) -> bool:
    """Whether the awaited ranks went past this collective, and did not leave before it.

    Either they ended just where a rank did that made it, or a waiting rank has yet to receive a
    message of theirs, which its program then takes only after the collective.
    """

    def ends(ranks: RankSet) -> set[Location | None]:
        return {location_of(evidence.reports[rank].ending.frames) for rank in ranks}

    def counts(rank: int) -> Group:
        groups = evidence.reports[rank].recording.groups
        return next((group for group in groups if group.id == wait.ledger.group), Group())

    def has_sent_ahead(rank: int) -> bool:
        sent = (pair for pair in counts(rank).sent.items() if pair[0] in wait.ranks)
        return any(count > counts(peer).received.get(rank, 0) for peer, count in sent)

    if wait.ledger.source != "recorder" or not wait.awaited <= evidence.finished:
        return False
    made_it = (wait.members & evidence.finished) - wait.awaited
    # Only MPI lets a message leave before its receiver has asked for it.
    buffers = wait.ledger.library in ("mpi", "mpi4py")
    return ends(wait.awaited) <= ends(made_it) or (
        buffers and all(map(has_sent_ahead, wait.awaited))
    )


def _a_step_too_many(analysis: Analysis, waits: list[Wait]) -> Finding:
    ranks, finished = ranks_of(waits), RankSet.union(wait.awaited for wait in waits)
    finished &= analysis.evidence.finished
    summary = f"{who(analysis.evidence, ranks)} {verb(ranks, 'waits', 'wait')} in "
    summary += f"{some(waits[0].operations)}, but {named(finished)} have reached {_PROGRAM_END}"
    return _diverged(analysis, ranks, waits, finished, summary)


def _a_call_too_few(analysis: Analysis, wait: Wait) -> Finding:
    ranks = wait.awaited
    summary = f"{who(analysis.evidence, ranks)} reached {_PROGRAM_END} without the "
    summary += f"{some(wait.operations)} of {named(wait.ranks)}"
    return _diverged(analysis, ranks, [wait], ranks, summary)


def _diverged(
    analysis: Analysis, ranks: RankSet, waits: list[Wait], finished: RankSet, summary: str
) -> Finding:
    """Its line is that of the call which the `finished` ranks have not made."""
    side = side_of(analysis, ranks_of(waits), tuple(waits[:1]))
    return replace(
        analysis.finding("diverged", ranks, waits, confidence.of_unequal_calls(waits), summary),
        location=side.location,
        advice=advise(analysis.evidence, *KINDS["diverged"].topics),
        sides=[*describe_sides(analysis, [side]), Side(list(finished), [_PROGRAM_END])],
    )
