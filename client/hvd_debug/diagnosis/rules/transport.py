"""The `transport` finding: every rank has submitted the operation, and it does not finish."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from hvd_debug_proto.report_pb2 import STARTUP

from ...ranks import RankSet, named, verb
from ...verdict import Finding
from ...wording import some
from .. import advice
from ..analysis import Analysis
from ..states import GPU
from ..threads import main_location
from ..waits.graph import Wait
from ..wording import describe_waits, hosts_of, operations_of, strongest, weakest, who


def transport(analysis: Analysis) -> Iterator[Finding]:
    evidence, graph = analysis.evidence, analysis.graph
    waits = [w for w in graph.waits if w in analysis.stalled and not w.awaited]
    stuck = RankSet.union(wait.ranks for wait in waits) | analysis.stuck_on_gpu
    if not (waits or stuck):
        return
    waiting = stuck | graph.held_up_by(stuck)
    # A wait for the GPU, or in an operation under way, has no name, but a wait for that rank may.
    in_calls = [wait for wait in waits if wait.library != GPU]
    operations = operations_of(in_calls) or operations_of(
        wait for wait in graph.on(stuck) if wait.library != GPU
    )
    what = f"{verb(waiting, 'is', 'are')} in {some(operations) or 'an operation'}"
    if not in_calls:
        what = f"{verb(waiting, 'waits', 'wait')} for work on the GPU"
    hosts = sorted({evidence.host(rank) for rank in waiting} - {""})
    has_groups = any(
        wait.group or wait.kind == STARTUP or not wait.operations for wait in waits
    ) or bool(waiting & evidence.where(lambda r: r.recording.groups or r.HasField("horovod")))
    finding = Finding(
        kind="transport",
        ranks=[],
        waiting_ranks=list(waiting),
        operations=operations,
        confidence=weakest("likely" if has_groups else "possible", strongest(waits)),
        summary=f"no rank is late: {named(waiting)} {what}, and it does not finish",
        evidence=[
            *describe_waits(waits or graph.on(stuck)),
            *([] if in_calls else _last_enqueued(analysis, stuck.first)),
            *([f"the ranks run on {some(hosts, most=8)}"] if hosts else []),
        ],
        advice=advice.for_transport(
            several_hosts=len(hosts) > 1, has_groups=has_groups, evidence=evidence
        ),
    )
    if ranks := _with_a_stuck_gpu(analysis, waits, waiting):
        finding = replace(
            finding,
            ranks=list(ranks),
            waiting_ranks=list(waiting - ranks),
            confidence="possible",  # the fault may lie in a link, or at its other end
            summary=f"the GPU of {who(evidence, ranks)} does not finish its work"
            + (f", holding up {named(waiting - ranks)}" if waiting - ranks else ""),
            location=main_location(evidence, ranks.first),
            advice=advice.advise(evidence, "gpu_fault", hosts=hosts_of(evidence, ranks))
            + finding.advice,
        )
    yield finding


def _last_enqueued(analysis: Analysis, rank: int) -> Iterator[str]:
    for call in analysis.evidence.reports[rank].recording.recent[-1:]:
        place = f" at {call.site.file}:{call.site.line}" if call.site.file else ""
        yield f"the last operation that rank {rank} enqueued is {call.name}{place}"


def _with_a_stuck_gpu(analysis: Analysis, waits: list[Wait], waiting: RankSet) -> RankSet:
    """Return the few ranks whose GPUs are behind all others', or alone report errors."""
    behind = RankSet.union(wait.ranks for wait in waits if len(wait.further) >= len(wait.ranks))
    faulty = waiting & analysis.evidence.where(
        lambda report: any(gpu.errors for gpu in report.surroundings.gpus)
    )
    return analysis.stuck_on_gpu | behind or (faulty if faulty != waiting else RankSet())
