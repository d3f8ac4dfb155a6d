"""The `transport` finding: every rank has submitted the operation, and it does not finish."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from hvd_debug_proto.flight import LIBRARY as TORCH
from hvd_debug_proto.report_pb2 import COLLECTIVE, STARTUP

from ...ranks import RankSet, named, verb
from ...verdict import Finding
from ...wording import some
from .. import confidence
from ..advice import advise, to_see_groups
from ..analysis import Analysis
from ..graph import Wait, ranks_of
from ..kinds import KINDS
from ..ledger import Stage
from ..ranks.states import GPU
from ..ranks.threads import main_location
from ..sources.flight import sent_and_expected
from ..wording import describe_waits, hosts_of, operations_of, who

_BEYOND = "not all of the group's members are known, and it may reach beyond this job"
_NO_ROOT = "the root is not recorded, so a wrong one cannot be told from a failed link"
_ROOTED = ("broadcast", "reduce", "gather", "scatter")


def transport(analysis: Analysis) -> Iterator[Finding]:
    evidence, graph = analysis.evidence, analysis.graph
    waits = [w for w in graph.waits if w in analysis.stalled and not w.awaited]
    stuck = ranks_of(waits) | analysis.stuck_on_gpu
    if not (waits or stuck):
        return
    waiting = stuck | graph.held_up_by(stuck)
    # A wait for the GPU, or in an operation under way, has no name, but a wait for that rank may.
    in_calls = [wait for wait in waits if wait.ledger.library != GPU]
    for_stuck = [wait for wait in graph.on(stuck) if wait.ledger.library != GPU]
    operations = operations_of(in_calls) or operations_of(for_stuck)
    what = f"{verb(waiting, 'is', 'are')} in {some(operations) or 'an operation'}"
    if not in_calls:
        what = f"{verb(waiting, 'waits', 'wait')} for work on the GPU"
    hosts = evidence.hosts_of(waiting)
    counted = evidence.where(lambda r: r.recording.groups or r.HasField("horovod"), waiting)
    has_groups = bool(counted) or any(wait.is_grouped for wait in waits)
    libraries = {wait.ledger.library for wait in waits}
    # On one host these pass through shared memory or loopback, so no link can have failed.
    has_no_link = len(hosts) == 1 and libraries and libraries <= {"mpi", "mpi4py", TORCH}
    suspects = _with_a_stuck_gpu(analysis, waits, waiting)
    topics = [] if has_groups else [to_see_groups(waits)]
    if any((wait.ledger.library, wait.entry.kind) == (TORCH, STARTUP) for wait in waits):
        topics = ["rendezvous"]
    topics += ["interface"] if len(hosts) > 1 else []
    finding = Finding(
        kind="transport",
        ranks=[],
        waiting_ranks=list(waiting),
        operations=operations,
        confidence=confidence.of_transport(waits, has_groups, suspects),
        summary=f"no rank is late: {named(waiting)} {what}, and it does not finish",
        evidence=[
            *describe_waits(waits or graph.on(stuck)),
            *(_BEYOND for wait in waits[:1] if wait.is_grouped and not wait.ledger.is_whole),
            *([] if in_calls else _last_enqueued(analysis, stuck.first)),
            *([f"the ranks run on {some(hosts, most=8)}"] if hosts else []),
        ],
        advice=advise(evidence, *topics, *KINDS["transport"].topics),
    )
    if not has_groups and evidence.is_from_files:  # the stacks may be of only some of the ranks
        summary = f"{named(waiting)} {verb(waiting, 'waits', 'wait')} in {some(operations)}"
        summary += ", and no stack shows why"
        finding = replace(finding, summary=summary, advice=advise(evidence, "all_stacks"))
    elif has_no_link and not (has_groups or suspects or "rendezvous" in topics):
        summary = f"{named(waiting)} {what}, perhaps on different groups or with other arguments"
        finding = replace(finding, kind="mismatch", summary=summary)
    elif other := _wrong_splits(analysis, finding, waits) or _wrong_order(analysis, finding, waits):
        finding = other
    elif ranks := suspects:
        finding = replace(
            finding,
            ranks=list(ranks),
            waiting_ranks=list(waiting - ranks),
            confidence="likely" if ranks <= _unstarted(analysis, waits) else finding.confidence,
            summary=f"the GPU of {who(evidence, ranks)} does not finish its work"
            + (f", holding up {named(waiting - ranks)}" if waiting - ranks else ""),
            location=main_location(evidence, ranks.first),
            advice=advise(evidence, "gpu_fault", hosts=hosts_of(evidence, ranks)) + finding.advice,
        )
    elif any(map(_root_is_unknown, waits)):
        finding = replace(
            finding,
            kind="mismatch",
            confidence=confidence.OF_UNRECORDED_ARGUMENTS,
            summary=f"{named(stuck)} cannot finish {some(operations)}: the roots may not agree",
            evidence=[*finding.evidence, _NO_ROOT],
            advice=advise(evidence, "same_arguments") + finding.advice,
        )
    yield finding


def _wrong_splits(analysis: Analysis, finding: Finding, waits: list[Wait]) -> Finding | None:
    """No source records the splits of an all_to_all, so none shows which rank has them wrong.

    Their totals may differ. Otherwise the only sign is that just some of the ranks are left in it.
    """
    for wait in (wait for wait in waits if "all_to_all" in wait.entry.name):
        totals = sent_and_expected(analysis.evidence, wait.ledger, wait.entry.number)
        summary = f"{named(wait.ranks)} cannot finish {wait.entry.name}: the splits "
        if totals and totals[0] != totals[1]:
            summary += "do not agree. In all, {} elements are sent and {} expected".format(*totals)
            finding = replace(finding, confidence=confidence.weakest("likely", wait.ledger.limit))
        elif wait.further:
            summary += "may not agree"
        else:
            continue
        steps = advise(analysis.evidence, "same_splits")
        site = wait.entry.site
        return replace(finding, kind="mismatch", summary=summary, location=site, advice=steps)
    return None


def _wrong_order(analysis: Analysis, finding: Finding, waits: list[Wait]) -> Finding | None:
    """A message that seems under way may be queued behind an earlier one that has no match.

    From PyTorch 2.15 the record does not show where a batch ends, so this cannot be proved.
    """
    for first in (wait for wait in analysis.graph.waits if wait.awaited and wait.ledger.on_gpu):
        later = (w for w in waits if w.ranks == first.ranks and w.age_s <= first.age_s)
        if any((w.ledger, w.entry.site) == (first.ledger, first.entry.site) for w in later):
            ranks = first.ranks | first.awaited
            return replace(
                finding,
                kind="deadlock",
                ranks=list(ranks),
                waiting_ranks=list(RankSet(finding.waiting_ranks) - ranks),
                confidence=confidence.OF_UNRECORDED_ARGUMENTS,
                summary=f"{named(ranks)} may be in a deadlock: the {first.entry.name} of "
                f"{named(first.ranks)} has no match, and may hold up its later messages",
                location=first.entry.site,
                advice=advise(analysis.evidence, *KINDS["deadlock"].topics),
            )
    return None


def _root_is_unknown(wait: Wait) -> bool:
    are_all_in = wait.is_grouped and wait.ledger.is_whole and not wait.unsure
    return are_all_in and wait.entry.name in _ROOTED and "root" not in wait.entry.arguments


def _last_enqueued(analysis: Analysis, rank: int) -> Iterator[str]:
    for call in analysis.evidence.reports[rank].recording.recent[-1:]:
        place = f" at {call.site.file}:{call.site.line}" if call.site.file else ""
        yield f"the last operation that rank {rank} enqueued is {call.name}{place}"


def _unstarted(analysis: Analysis, waits: list[Wait]) -> RankSet:
    """Ranks whose GPUs have surely not started the collective in which most of the others wait.

    PyTorch's watchdog notes a start. It may be blocked while its rank is in another call of the
    driver, such as cudaMalloc, and it takes a message's number for a collective's.
    """
    graph, reports = analysis.graph, analysis.evidence.reports

    def is_noted(rank: int, group: str) -> bool:
        recording = reports[rank].flight_recorder
        calls = (*recording.open, *recording.recent)
        return all(call.kind == COLLECTIVE for call in calls if call.group == group)

    return RankSet(
        rank
        for wait in waits
        if len(wait.further) > len(wait.ranks) and not wait.unsure
        if all(o.entry.stage is Stage.STARTED for o in graph.on(wait.ranks))
        and wait.further <= ranks_of(graph.on(wait.ranks))
        and all(is_noted(other, wait.ledger.group) for other in wait.further)
        for rank in wait.ranks
        if (call := analysis.threads.of(rank).call) and call.name.endswith("Synchronize")
    )


def _with_a_stuck_gpu(analysis: Analysis, waits: list[Wait], waiting: RankSet) -> RankSet:
    """Return the few ranks whose GPUs are behind all others', or alone report errors."""
    behind = ranks_of(wait for wait in waits if len(wait.further) >= len(wait.ranks))
    faulty = analysis.evidence.with_gpu_errors(waiting)
    return analysis.stuck_on_gpu | behind or (faulty if faulty != waiting else RankSet())
