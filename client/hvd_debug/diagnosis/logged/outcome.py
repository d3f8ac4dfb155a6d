"""The verdict that a job's output alone supports."""

from __future__ import annotations

from dataclasses import replace

from hvd_debug_proto import output_pb2
from hvd_debug_proto.output_pb2 import LoggedFailure, OutputEvidence

from ...ranks import named
from ...verdict import Finding, Stall, Status, Unseen, Verdict
from .failures import Failures
from .horovod import HOROVOD_WARNINGS, explain_warnings, from_different_sets
from .timeouts import explain_timeout
from .words import CHECK_INTERFACES, LOOK_LIVE, some_of, times


def diagnose_output(evidence: OutputEvidence) -> Verdict:
    lasting = _lasting(list(evidence.stalls))
    verdict = _hung(evidence, lasting) if lasting else _not_hung(evidence)
    stalls = [
        Stall(list(stall.missing_ranks), list(stall.operations), stall.count, stall.truncated)
        for stall in evidence.stalls
    ]
    gaps = [Unseen([], "a part of the output", gap.rstrip("."), "") for gap in evidence.gaps]
    return replace(verdict, stalls=stalls, unseen=verdict.unseen + gaps)


def _lasting(stalls: list[output_pb2.Stall]) -> list[output_pb2.Stall]:
    """The stalls that were not over when the output ended."""
    lasting = [stall for stall in stalls if not stall.passed]
    warnings = [stall for stall in stalls if stall.source in HOROVOD_WARNINGS]
    if not warnings:
        return lasting
    warnings.sort(key=lambda stall: stall.last.offset)
    # A coordinator's warning lists all that is stalled, so it replaces its earlier ones.
    current: list[output_pb2.Stall] = []
    for stall in reversed(warnings):
        if all(from_different_sets(stall, later) for later in current):
            current.append(stall)
    if warnings[-1].passed:
        current = []
    return [s for s in lasting if s.source not in HOROVOD_WARNINGS or any(s is c for c in current)]


def _hung(evidence: OutputEvidence, lasting: list[output_pb2.Stall]) -> Verdict:
    warnings = [stall for stall in lasting if stall.source in HOROVOD_WARNINGS]
    if warnings:
        stall, finding = warnings[-1], explain_warnings(warnings)
        seconds = stall.seconds * stall.count
    else:
        stall = max(lasting, key=lambda stall: (bool(stall.missing_ranks), bool(stall.operations)))
        finding, seconds = explain_timeout(stall), stall.seconds
    failures = Failures(evidence.failures, stall)
    if cause := failures.cause():
        finding = _with_cause(finding, cause, stall)
    notes = [f'The job then ended: "{ending.message}".' for ending in failures.endings[:1]]
    if warning := failures.first(LoggedFailure.NETWORK_WARNING):
        notes.append(f'The network gave trouble: "{warning.message}".')
    finding = replace(finding, evidence=finding.evidence + notes)
    return Verdict("hung", None, finding.summary, [finding], hung_seconds=seconds or None)


def _with_cause(stalled: Finding, cause: Finding, stall: output_pb2.Stall) -> Finding:
    """A failure explains the stall, unless the stall shows that those ranks were still at work."""
    suspects = set(cause.ranks)
    fits = not stall.missing_ranks or bool(suspects & set(stall.missing_ranks))
    if not fits or (suspects and suspects <= set(stall.waiting_ranks)):
        return replace(stalled, evidence=[*stalled.evidence, f"Besides, {cause.summary}."])
    return replace(
        cause,
        waiting_ranks=sorted({*stalled.waiting_ranks, *cause.waiting_ranks} - suspects),
        operations=list(dict.fromkeys(cause.operations + stalled.operations)),
        evidence=cause.evidence + stalled.evidence,
    )


def _not_hung(evidence: OutputEvidence) -> Verdict:
    failures = Failures(evidence.failures, None)
    if cause := failures.cause():
        return Verdict("failed", None, cause.summary, [cause])
    status, summary = _outcome(evidence, failures)
    unseen = []
    if status != "progressing":
        network = failures.first(LoggedFailure.NETWORK_WARNING)
        unseen.append(
            Unseen(
                [],
                "a silent hang",
                "one in start-up, in MPI or in NCCL can print nothing at all",
                CHECK_INTERFACES if network else LOOK_LIVE,
            )
        )
    return Verdict(status, None, summary, unseen=unseen)


def _outcome(evidence: OutputEvidence, failures: Failures) -> tuple[Status, str]:
    """How a job stands that shows neither a lasting stall nor a fault of its own."""
    if evicted := failures.first(LoggedFailure.EVICTED):
        return "failed", f"the scheduler ended the job: {evicted.message}"
    if cancelled := failures.first(LoggedFailure.CANCELLED):
        return "unknown", f"the job was cancelled with no sign of a stall: {cancelled.message}"
    if terminated := failures.first(LoggedFailure.TERMINATED):
        return "failed", f"a signal from outside ended the job: {terminated.message}"
    if evidence.stalls:
        return "progressing", _passed(evidence)
    if warning := failures.first(LoggedFailure.NETWORK_WARNING):
        return "unknown", f"the output shows no stall, but network trouble: {warning.message}"
    if outlived := [failure for failure in evidence.failures if failure.progress_followed]:
        return "unknown", f"no stall is shown, and training went on after {outlived[0].message}"
    return "unknown", "the output shows neither a stall nor a failure"


def _passed(evidence: OutputEvidence) -> str:
    last = evidence.stalls[-1]
    awaited = named(last.missing_ranks) if last.missing_ranks else some_of(last.operations)
    often = times(len(evidence.stalls))
    return f"the job stalled {often} and went on; it last waited for {awaited}"
