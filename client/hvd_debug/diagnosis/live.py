"""The verdict on a snapshot."""

from __future__ import annotations

from hvd_debug_proto.report_pb2 import RankReport
from hvd_debug_proto.snapshot_pb2 import Snapshot

from ..ranks import named, verb
from ..verdict import Finding, Status, Unseen, Verdict, Waiting
from .action import with_action
from .analysis import Analysis
from .confidence import LEVELS
from .evidence import Evidence
from .explain.clues import explained
from .explain.quotes import outcome, output_gaps, quoted, stalls_of
from .kinds import KINDS
from .rank_states import rank_states
from .ranks.heartbeats import may_be_heartbeats
from .ranks.threads import runs_a_backward_hook
from .rules.cycles import cycles
from .rules.failed import failed
from .rules.late import lagging, stopped, unreachable
from .rules.stuck import still_s, stuck
from .rules.transport import transport
from .rules.unnamed import unnamed
from .sources.file_locks import with_lock_advice
from .stalls import may_be_captured, may_loop_unseen
from .stragglers.rule import Slowness, slowness
from .wording import describe_wait

RULES = (failed, stopped, lagging, cycles)
MAX_WAITS = 256  # edges in a verdict; the findings are always complete


def diagnose(snapshot: Snapshot) -> Verdict:
    return conclude(Analysis(snapshot))


def conclude(analysis: Analysis) -> Verdict:
    evidence = analysis.evidence
    findings = [finding for rule in RULES for finding in rule(analysis)]
    findings += unreachable(analysis, is_explained=bool(findings))
    findings = findings or list(unnamed(analysis)) or list(transport(analysis))
    motionless = [] if findings else list(stuck(analysis))
    is_hung, findings = bool(motionless or (findings and analysis.stalled)), findings or motionless

    findings = quoted(analysis, explained(evidence, sorted(findings, key=_likeliest_first)))
    findings = [with_lock_advice(analysis.graph, finding) for finding in findings]
    status, summary = _status(analysis, findings, is_hung)
    libraries = evidence.libraries
    slow = slowness(evidence, libraries) if status == "progressing" else Slowness([], [], [], [])
    timed = [w for w in analysis.stalled if w.ledger.stall or not evidence.is_from_files]
    ages = [still_s(analysis)] if motionless else [wait.age_s for wait in timed if is_hung]
    verdict = Verdict(
        status=status,
        world_size=_size(evidence, findings),
        summary=summary,
        findings=findings,
        stalls=stalls_of(evidence.snapshot.output),
        hung_seconds=round(max(ages, default=0), 1) or None,
        waits=[
            Waiting(list(w.ranks), list(w.awaited), list(w.operations), round(w.age_s, 1))
            for w in analysis.graph.waits[:MAX_WAITS]
        ],
        unseen=_unseen(evidence) + slow.unseen + output_gaps(analysis, status, bool(findings)),
        libraries=sorted(libraries),
        rank_states=rank_states(analysis, findings),
        stragglers=slow.stragglers,
        trends=slow.trends,
        step_times=slow.step_times,
    )
    return with_action(analysis, verdict)


def _likeliest_first(finding: Finding) -> tuple[int, int, list[int]]:
    return LEVELS.index(finding.confidence), list(KINDS).index(finding.kind), finding.ranks


def _size(evidence: Evidence, findings: list[Finding]) -> int | None:
    """Pasted stacks may be of only some ranks, and a size that a log prints may be a subgroup's."""
    if not evidence.is_from_files or evidence.where(lambda r: r.flight_recorder.groups):
        return len(evidence.world) or None
    size = evidence.snapshot.output.world_size
    seen = [*evidence.world, *(r for f in findings for r in (*f.ranks, *f.waiting_ranks))]
    return size if size > max(seen, default=size) else None


def _status(analysis: Analysis, findings: list[Finding], is_hung: bool) -> tuple[Status, str]:
    evidence = analysis.evidence
    job = evidence.snapshot.job
    if findings:
        return "hung" if is_hung else "failed", findings[0].summary
    if evidence.is_from_files:
        return outcome(evidence)
    if evidence.has_failed:
        return "failed", f"the launcher ended with status {job.exit_status}; no rank shows why"
    if not evidence.reported:
        return "unknown", "no rank could be read"
    if evidence.reported <= evidence.gone:
        return "unknown", "the job has ended, and no rank was seen to wait or fail"
    if evidence.stopped == evidence.reported:
        return "unknown", "every rank is stopped, so the job is suspended and not hung"
    if evidence.progressing and not may_be_heartbeats(evidence, analysis.graph.waits):
        return "progressing", f"operations are completing on {named(evidence.progressing)}"
    if (idle := analysis.idle_servers) and analysis.idle_waits >= set(analysis.graph.waits):
        where = f"requests on {analysis.servers[idle.first].address}"
        return (
            "progressing",
            f"the job is idle: {named(idle)} {verb(idle, 'waits', 'wait')} for {where}",
        )
    # A message that a CUDA graph has captured stays open while its rank goes on.
    waits = [
        wait
        for wait in analysis.graph.waits
        if not (may_be_captured(evidence, wait) and wait.ranks <= evidence.moving)
        or wait.age_s < evidence.threshold_s
    ]
    if waits:
        oldest = max(waits, key=lambda wait: wait.age_s)
        if oldest.age_s >= evidence.threshold_s and may_loop_unseen(evidence, oldest):
            return "unknown", (
                f"{named(oldest.ranks)} may be in one long {oldest.entry.name} or in many short "
                f"ones, as {named(oldest.awaited)} {verb(oldest.awaited, 'keeps', 'keep')} waking "
                "in the same loop, which counts nothing; `hvd-debug run` counts the calls"
            )
        return "unknown", f"{describe_wait(oldest)}, too briefly to call it a hang"
    in_hooks = evidence.where_stacks(runs_a_backward_hook)
    if evidence.moving or evidence.where(_has_just_run_python, in_hooks):
        return "progressing", "no rank waits for another, and their stacks are moving"
    if not evidence.with_stacks:
        return "unknown", "no queue shows a wait, and no stack could be read"
    return "unknown", "no rank is seen to wait for another, and none is seen to move"


def _has_just_run_python(report: RankReport) -> bool:
    return report.progress.HasField("frozen_s") and not report.progress.frozen_s


def _unseen(evidence: Evidence) -> list[Unseen]:
    alike: dict[tuple[str, str, str], list[int]] = {}
    gaps = [(rank, gap) for rank in evidence.having("gaps") for gap in evidence.reports[rank].gaps]
    gaps += [(rank, absence.gap) for rank, absence in sorted(evidence.absences.items())]
    for rank, gap in gaps:
        alike.setdefault((gap.what, gap.why, gap.remedy), []).append(rank)
    for rank in evidence.contested:
        claims = (report for report in evidence.snapshot.reports if report.identity.rank == rank)
        places = sorted(f"pid {claim.process.pid} on {claim.identity.host}" for claim in claims)
        why = f"{' and '.join(places[:2])} both claim this rank, so neither is believed"
        alike["report", why, "Find the process that does not belong to the job."] = [rank]
    return [Unseen(ranks, *gap) for gap, ranks in alike.items()]
