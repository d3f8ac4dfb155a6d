"""Findings about ranks that others wait for, and that are not seen to wait for anyone."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from hvd_debug_proto.report_pb2 import STARTUP
from hvd_debug_proto.snapshot_pb2 import Absence

from ...ranks import RankSet, grouped, named, verb
from ...verdict import Activity, Confidence, Finding, Kind, Location
from ...wording import some
from .. import confidence
from ..advice import advise
from ..analysis import Analysis
from ..chains import Chain
from ..evidence import location_of
from ..graph import ranks_of
from ..kinds import KINDS
from ..ranks.doing import advice_on, doing
from ..ranks.states import State
from ..ranks.threads import ThreadView, main_location, main_stack
from ..wording import goal_of, hosts_of, who


class _Alike(NamedTuple):
    """What the late ranks of one finding have in common."""

    kind: Kind
    activity: Activity | None
    location: Location | None
    confidence: Confidence
    doubt: str  # why they may be waiting too; empty if they are seen to work


def stopped(analysis: Analysis) -> Iterator[Finding]:
    """A signal, a debugger or the cgroup freezer holds a rank. The kernel says so."""
    evidence, reports = analysis.evidence, analysis.evidence.reports
    by_cause = grouped(evidence.stopped & analysis.late, lambda r: reports[r].process.stopped_by)
    for cause, ranks in by_cause.items():
        view = ThreadView(reports[ranks.first].process)
        yield replace(
            _holding_up(analysis, "stopped", ranks, "certain"),
            doing=f"stopped by {cause}",
            advice=advice_on(evidence, view, None, evidence.host(ranks.first)),
        )


def lagging(analysis: Analysis) -> Iterator[Finding]:
    """Yield a finding for each set of alike late ranks. In start-up it is `never_joined`."""
    evidence, graph = analysis.evidence, analysis.graph
    # A rank that gave no report is `unreachable`, unless the job's own output says that it is late.
    told = RankSet.union(wait.awaited for wait in graph.waits if wait.ledger.stall)
    late = (analysis.late & (evidence.reported | told)) - analysis.halted - analysis.stuck_on_gpu
    # A rank that is itself in a blocking call is named only if no other rank is late.
    late = (late - analysis.threads.among(late, State.WAITING)) or late
    starting = _before_start(analysis, late)
    chains = {rank: Chain(evidence, rank) for rank in late}
    threads = {rank: chain.thread for rank, chain in chains.items()}
    # Activity is measured on a few ranks only; those on the same line are taken to be alike.
    measured = {t.location: t.activity for t in reversed(threads.values()) if t and t.activity}
    activities = {r: t.activity or measured.get(t.location) for r, t in threads.items() if t}
    doubts = {r: _doubt(analysis, r) for r in late - (told - evidence.with_stacks)}
    slow_to_start = starting & RankSet(r for r, one in activities.items() if one == "moving")
    excused = RankSet(rank for rank, doubt in doubts.items() if doubt) | slow_to_start
    levels = confidence.of_late_ranks(evidence, graph.waits, late, excused)

    def traits(rank: int) -> _Alike:
        thread, activity = threads[rank], activities.get(rank)
        line = thread.location if thread and activity != "moving" else None
        kind: Kind = "never_joined" if rank in starting else "lagging"
        return _Alike(kind, activity, line, levels[rank], doubts.get(rank, ""))

    for alike, ranks in grouped(late, traits).items():
        yield chains[ranks.first].added_to(_finding(analysis, alike, ranks, threads[ranks.first]))


def _before_start(analysis: Analysis, late: RankSet) -> RankSet:
    """With NCCL, init_process_group may return at once, so the others wait in a later call."""
    in_start_up = RankSet.union(w.awaited for w in analysis.stalled if w.entry.kind == STARTUP)
    recorded = RankSet.union(
        wait.awaited
        for wait in analysis.stalled
        if (wait.ledger.source, wait.ledger.library) == ("recorder", "torch.distributed")
    )
    return in_start_up | analysis.evidence.where(
        lambda r: not (r.HasField("recording") or r.flight_recorder.groups or r.gaps),
        late & recorded,
    )


def _doubt(analysis: Analysis, rank: int) -> str:
    if server := analysis.servers.get(rank):
        return f"it may be a server that waits for requests on {server.address}"
    reading = analysis.threads.of(rank)
    return f"it is in {reading.call.name}" if reading.call else reading.doubt


def _finding(
    analysis: Analysis, alike: _Alike, ranks: RankSet, thread: ThreadView | None
) -> Finding:
    evidence, report = analysis.evidence, analysis.evidence.reports.get(ranks.first)
    finding = _holding_up(analysis, alike.kind, ranks, alike.confidence)
    doubts = [f"{named(ranks)} may be waiting too: {alike.doubt}"] if alike.doubt else []
    if report is None or (evidence.is_from_files and thread is None):
        return _unseen(analysis, replace(finding, evidence=doubts))
    main, hosts = finding.location, hosts_of(evidence, ranks)
    state = doing(thread, alike.activity) if thread else ""
    notes = [f"{named(ranks)} {verb(ranks, 'is', 'are')} {state}"] if state else []
    if thread and main and thread.frames != main_stack(evidence, ranks.first):
        notes.append(f"its main thread waits for that at {main.file}:{main.line}")
    summary, subject, waiting = finding.summary, who(evidence, ranks), named(finding.waiting_ranks)
    advice = advice_on(evidence, thread, alike.activity, hosts) if thread else []
    if alike.doubt:
        summary = f"{subject} may be holding up {waiting}, or may be waiting too"
        topic = "unfinished_work" if report.native_threads else "native_stack"
        topic = "server" if ranks.first in analysis.servers else topic
        advice = advise(evidence, topic, pid=report.process.pid, hosts=hosts)
    if alike.kind == "never_joined":
        goal = some(finding.operations[:1])
        summary = f"{subject} {verb(ranks, 'has', 'have')} not reached {goal}, holding up {waiting}"
        advice += [] if alike.doubt else advise(evidence, "start_first", operation=goal)
    return replace(
        finding,
        summary=summary,
        activity=alike.activity if alike.kind == "lagging" else None,
        # The signal that cancelled the job may have left a traceback.
        location=(thread and thread.location) or main or location_of(report.ending.frames),
        doing=state,
        evidence=[*finding.evidence, *notes, *doubts],
        advice=advice,
    )


def _unseen(analysis: Analysis, finding: Finding) -> Finding:
    """Finish a finding about ranks of which a file shows only that they have not come."""
    ranks, topics = RankSet(finding.ranks), KINDS[finding.kind].topics
    if finding.kind == "lagging" and finding.ranks == [0]:
        topics = ("last_output", "rank_0_works")
    goal = goal_of(finding.operations) or "an operation"
    libraries = {wait.ledger.library for wait in analysis.graph.on(ranks)}
    done = "submitted" if "horovod" in libraries else "reached"
    if ".noname." in goal and len(finding.operations) > 1:
        topics = ("unnamed_tensors", *topics)
    summary = f"{named(ranks)} {verb(ranks, 'has', 'have')} not {done} {goal}"
    advice = advise(analysis.evidence, *topics, ranks=named(ranks))
    return replace(finding, summary=summary, advice=advice)


def _holding_up(analysis: Analysis, kind: Kind, ranks: RankSet, level: Confidence) -> Finding:
    finding = analysis.finding(kind, ranks, analysis.graph.on(ranks), level)
    subject = f"{who(analysis.evidence, ranks)} {verb(ranks, 'is', 'are')}"
    summary = f"{subject} holding up {named(finding.waiting_ranks)}"
    return replace(finding, summary=summary, location=main_location(analysis.evidence, ranks.first))


def unreachable(analysis: Analysis, is_explained: bool) -> Iterator[Finding]:
    """Name the awaited ranks that gave no report. They may be victims, so are never `lagging`."""
    evidence, graph = analysis.evidence, analysis.graph
    stalled = [wait for wait in graph.waits if wait in analysis.stalled and not wait.ledger.stall]
    unseen = RankSet.union(wait.awaited - evidence.reported for wait in stalled) & graph.sinks
    if not is_explained:
        unseen |= RankSet.union(wait.unsure for wait in stalled) - evidence.with_any_stack
    unseen -= analysis.halted
    if not unseen:
        return
    waits = [wait for wait in stalled if (wait.awaited | wait.unsure) & unseen]
    waiting = ranks_of(waits) | graph.held_up_by(ranks_of(waits))
    silent = evidence.absent(Absence.SILENT) & unseen
    ranks = silent or unseen
    gaps = [evidence.absences[r].gap for r in ranks if r in evidence.absences]
    gaps += [gap for r in ranks & evidence.reported for gap in evidence.reports[r].gaps]
    state = verb(ranks, "does", "do") + " not answer" if silent else "could not be looked at"
    yield replace(
        analysis.finding("unreachable", ranks, waits, confidence.of_unseen_ranks(evidence, silent)),
        waiting_ranks=list(waiting - ranks),
        summary=f"{who(evidence, ranks)} {state}, and no other rank explains why "
        f"{named(waiting)} {verb(waiting, 'waits', 'wait')}",
        advice=list(dict.fromkeys(gap.remedy for gap in gaps if gap.remedy))[:2],
    )
