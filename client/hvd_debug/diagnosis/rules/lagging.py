"""Findings about ranks that others wait for and that wait for no one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from hvd_debug_proto.report_pb2 import STARTUP

from ...ranks import RankSet, named, verb
from ...verdict import Activity, Confidence, Finding, Kind, Location
from .. import advice
from ..analysis import Analysis
from ..evidence import location_of
from ..threads import ThreadView, explaining_thread, main_location
from ..waits.horovod import JOIN
from ..wording import describe_waits, hosts_of, operations_of, strongest, weakest, who


def crashed(analysis: Analysis) -> Iterator[Finding]:
    # At the end of a healthy job, too, a rank may leave while the last operation is finishing.
    in_error = analysis.evidence.where(lambda report: report.ending.exception)
    missed = RankSet.union(
        w.awaited for w in analysis.graph.waits if w in analysis.stalled or w.ranks & in_error
    )
    for failure in analysis.failures:
        ranks = failure.ranks if failure.is_error else failure.ranks & missed
        if not ranks:
            continue
        finding = holding_up(analysis, "crashed", ranks)
        summary = f"{who(analysis.evidence, ranks)} {failure.what}"
        if finding.waiting_ranks:
            summary += f", which left {named(finding.waiting_ranks)} waiting"
        yield replace(
            finding,
            summary=summary,
            location=failure.location,
            confidence=failure.confidence,
            advice=[failure.advice],
        )


def stopped(analysis: Analysis) -> Iterator[Finding]:
    evidence = analysis.evidence
    alike: dict[str, list[int]] = {}
    for rank in evidence.stopped & _stalling(analysis):
        alike.setdefault(evidence.reports[rank].process.stopped_by, []).append(rank)
    for cause, members in alike.items():
        ranks = RankSet(members)
        pid = evidence.reports[ranks.first].process.pid
        yield replace(
            holding_up(analysis, "stopped", ranks),
            confidence="certain",
            doing=f"stopped by {cause}",
            location=main_location(evidence, ranks.first),
            advice=[advice.for_stopped(cause, pid, evidence.host(ranks.first))],
        )


def lagging(analysis: Analysis) -> Iterator[Finding]:
    """Also `never_joined`, which is to lag while the others wait in start-up."""
    evidence = analysis.evidence
    late = (_stalling(analysis) - analysis.halted) & evidence.reported
    before_start = RankSet.union(w.awaited for w in analysis.stalled if w.kind == STARTUP)
    workers = {rank: explaining_thread(evidence, rank) for rank in late}
    # Activity is measured on a few ranks only; those on the same line are taken to be alike.
    measured = {w.location: w.activity for w in reversed(workers.values()) if w and w.activity}
    alike: dict[tuple[Kind, Activity | None, Location | None], list[int]] = {}
    for rank, worker in workers.items():
        place = worker.location if worker else None
        activity = (worker.activity or measured.get(place)) if worker else None
        kind: Kind = "never_joined" if rank in before_start else "lagging"
        key = (kind, activity, None if activity == "moving" else place)
        alike.setdefault(key, []).append(rank)
    for (kind, activity, _), members in alike.items():
        yield _late(analysis, kind, RankSet(members), workers[members[0]], activity)


def _late(
    analysis: Analysis,
    kind: Kind,
    ranks: RankSet,
    worker: ThreadView | None,
    activity: Activity | None,
) -> Finding:
    evidence = analysis.evidence
    finding = holding_up(analysis, kind, ranks)
    confidence: Confidence = "certain" if ranks <= evidence.with_stacks else "likely"
    if kind == "never_joined" and activity == "moving":
        confidence = "possible"  # it may only be slow to start
    location = worker.location if worker else None
    if worker and not worker.is_main and not location:
        location = main_location(evidence, ranks.first)
    if not location:  # the signal that cancelled the job may have left a traceback
        location = location_of(evidence.reports[ranks.first].ending.frames)
    doing = _doing(worker, activity) if worker else ""
    notes = [f"{named(ranks)} {verb(ranks, 'is', 'are')} {doing}"] if doing else []
    if worker and not worker.is_main and (main := main_location(evidence, ranks.first)):
        notes.append(f"its main thread waits for that at {main.file}:{main.line}")
    if kind == "never_joined":
        finding = replace(
            finding,
            summary=f"{who(evidence, ranks)} {verb(ranks, 'has', 'have')} not reached "
            f"{finding.operations[0]}, holding up {named(finding.waiting_ranks)}",
        )
    return replace(
        finding,
        activity=activity if kind == "lagging" else None,
        location=location,
        doing=doing,
        confidence=weakest(confidence, finding.confidence),
        evidence=finding.evidence + notes,
        advice=advice.for_late(
            kind, worker, activity, hosts_of(evidence, ranks), finding.operations
        ),
    )


def _stalling(analysis: Analysis) -> RankSet:
    return analysis.graph.sinks & RankSet.union(wait.awaited for wait in analysis.stalled)


def holding_up(analysis: Analysis, kind: Kind, ranks: RankSet) -> Finding:
    waits = analysis.graph.on(ranks)
    waiting = analysis.graph.held_up_by(ranks)
    operations = operations_of(waits)
    return Finding(
        kind=kind,
        ranks=list(ranks),
        waiting_ranks=list(waiting),
        operations=[name for name in operations if name != JOIN] or operations,
        confidence=strongest(waits),
        summary=f"{who(analysis.evidence, ranks)} {verb(ranks, 'is', 'are')} holding up "
        + named(waiting),
        evidence=describe_waits(waits),
    )


def _doing(worker: ThreadView, activity: Activity | None) -> str:
    call, burst = worker.thread.system_call, worker.thread.burst
    inside = f'{call.name}("{call.target}")' if call.target else call.name
    if worker.process.stopped_by:
        text = f"stopped by {worker.process.stopped_by}"
    elif activity == "moving":
        text = "still moving through its code"
    elif activity == "spinning":
        text = "spinning in one place" + (" with the GIL held" if worker.thread.holds_gil else "")
    elif worker.thread.state == "R":
        text = "running"
    else:
        text = "blocked" if activity else "asleep"
        text += " uninterruptibly" if worker.thread.state == "D" else ""
        text += f" in {inside}" if inside else ""
        if burst.wakeups > 1:
            text += f", waking {burst.wakeups / (burst.seconds or 1):.0f} times a second"
    if worker.thread.HasField("burst"):
        text += f", {burst.cpu_percent:.0f}% CPU"
    if worker.is_child:
        return f"waiting for its child {worker.process.pid}, which is {text}"
    if not worker.is_main:
        return f"waiting for its thread {worker.thread.name or worker.thread.tid}, which is {text}"
    return text
