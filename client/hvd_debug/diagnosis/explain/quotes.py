"""Adds what the job's output says to a verdict: its stalls, its messages, and how the job ended."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from hvd_debug_proto.output_pb2 import LoggedFailure, OutputEvidence, Stall

from ... import verdict
from ...ranks import named
from ...verdict import Status, Unseen, Verdict
from ...wording import some
from ..advice import advise
from ..analysis import Analysis
from ..failures.output import FailureLog
from ..timeline import HOROVOD_WARNINGS, current_warnings, is_before, main_stall

_ROWS_SHOWN = 6
_SILENT_HANG = "one in start-up, in MPI or in NCCL can print nothing at all"


def quote_output(analysis: Analysis, found: Verdict) -> Verdict:
    """Completes a verdict that rests on the output alone."""
    evidence, output = analysis.evidence, analysis.evidence.snapshot.output
    log, stall = FailureLog(output), main_stall(output)
    stalls = [
        verdict.Stall(list(one.missing_ranks), list(one.operations), one.count, one.truncated)
        for one in output.stalls
    ]
    unseen = [Unseen([], "a part of the output", gap.rstrip("."), "") for gap in output.gaps]
    found = replace(found, stalls=stalls, unseen=unseen, hung_seconds=found.hung_seconds or None)
    restarted = _first_attempt(output)
    if restarted and found.findings:
        findings = [replace(f, evidence=[*f.evidence, restarted]) for f in found.findings]
        found = replace(found, findings=findings)
    if stall:
        notes = [line for one in current_warnings(output) or [stall] for line in _quotes(one)]
        notes += _counts(output) if stall.source == Stall.NCCL_WATCHDOG else ()
        notes += _other_events(log, is_explained=bool(analysis.failures))
        advice = advise(evidence, "look_live") * (not analysis.failures)
        findings = [
            replace(f, evidence=f.evidence + notes, advice=f.advice + advice)
            for f in found.findings
        ]
        return replace(found, findings=findings)
    if found.findings:
        return found
    status, summary = _outcome(output, log)
    if restarted and status != "failed":
        status, summary = "unknown", f"{restarted}; no failure shows since"
    if status != "progressing":
        topic = "interface" if log.first(LoggedFailure.NETWORK_WARNING) else "look_live"
        unseen = [Unseen([], "a silent hang", _SILENT_HANG, *advise(evidence, topic)), *unseen]
    return replace(found, status=status, summary=summary, unseen=unseen)


def _quotes(stall: Stall) -> Iterator[str]:
    if stall.source not in HOROVOD_WARNINGS:
        repeats = f" (and {stall.count - 1} more like it)" if stall.count > 1 else ""
        yield f'the output says "{stall.message}"{repeats}'
        if stall.source == Stall.NCCL_RAS:
            yield "a running job's counts differ too: see whether a second report has the same"
        elif not stall.missing_ranks and stall.fatal:
            yield "a rank that prints this is waiting, and is not the late one"
        elif stall.missing_ranks and stall.source != Stall.COORDINATION_BARRIER:
            yield "the message counts ranks within a group, and the default group is assumed"
        return
    lasted = f"a wait of more than {stall.seconds:g} s" if stall.seconds else "a stall"
    yield f"Horovod warned {_times(stall.count)} of {lasted}"
    for row in stall.absences[:_ROWS_SHOWN]:
        lacks = some(row.operations) + (", at least" if row.truncated else "")
        yield f"its last warning says that {named(row.ranks)} had not submitted {lacks}"
    if stall.source == Stall.HOROVOD_READY_RANKS:
        yield "this form of the warning lists the ready ranks, so any rank above those is late too"
    elif not stall.absences:
        yield "the warning is cut off before its list of ranks"
    elif len(stall.missing_ranks) > 1:
        yield "Horovod also lists ranks that wait in a cached operation or in hvd.join()"
    if stall.count == 1 and not stall.fatal:
        yield "if the job still runs, the stall may yet pass"


def _counts(output: OutputEvidence) -> list[str]:
    """The watchdog's numbers, with alike ranks together."""
    alike: dict[tuple[str, int, int], list[int]] = {}
    for work in output.work:
        if work.HasField("rank") and work.HasField("enqueued"):
            alike.setdefault((work.group, work.enqueued, work.completed), []).append(work.rank)
    return [
        f"in process group {group}, {named(ranks)} enqueued work {enqueued} and completed {done}"
        for (group, enqueued, done), ranks in sorted(alike.items())[:_ROWS_SHOWN]
    ]


def _first_attempt(output: OutputEvidence) -> str:
    """How the first attempt ended, if the launcher has restarted the ranks."""
    if not output.restarts:
        return ""
    restart = output.restarts[0]
    first = OutputEvidence(
        failures=[failure for failure in output.failures if not is_before(restart, failure.place)],
        stalls=[stall for stall in output.stalls if stall.fatal and is_before(stall.last, restart)],
    )
    for stall in first.stalls:
        stall.passed = False
    failure, timeout = FailureLog(first).cause(), main_stall(first)
    why = (
        failure.summary() if failure else f'it said "{timeout.message}"' if timeout else "it failed"
    )
    where = f" at {at.file}:{at.line}" if (at := failure and failure.location) else ""
    return f"the job was restarted; in its first attempt, {why}{where}"


def _other_events(log: FailureLog, is_explained: bool) -> Iterator[str]:
    if not is_explained and (failure := log.cause()):
        yield f"besides, {failure.summary()}"
    if ending := log.first(LoggedFailure.EVICTED, LoggedFailure.CANCELLED):
        yield f'the job then ended: "{ending.message}"'
    if warning := log.first(LoggedFailure.NETWORK_WARNING):
        yield f'the network gave trouble: "{warning.message}"'


def _outcome(output: OutputEvidence, log: FailureLog) -> tuple[Status, str]:
    """The state of a job that shows neither a lasting stall nor a fault of its own."""
    if evicted := log.first(LoggedFailure.EVICTED):
        return "failed", f"the scheduler ended the job: {evicted.message}"
    if cancelled := log.first(LoggedFailure.CANCELLED):
        return "unknown", f"the job was cancelled with no sign of a stall: {cancelled.message}"
    if terminated := log.first(LoggedFailure.TERMINATED):
        return "failed", f"a signal from outside ended the job: {terminated.message}"
    if output.stalls:
        last, often = output.stalls[-1], _times(len(output.stalls))
        awaited = named(last.missing_ranks) if last.missing_ranks else some(last.operations)
        waited = f"; it last waited for {awaited}" if awaited else ""
        return "progressing", f"the job stalled {often} and went on{waited}"
    if warning := log.first(LoggedFailure.NETWORK_WARNING):
        return "unknown", f"the output shows no stall, but network trouble: {warning.message}"
    if outlived := [failure for failure in output.failures if failure.progress_followed]:
        return "unknown", f"no stall is shown, and training went on after {outlived[0].message}"
    if output.unread_error:
        return "unknown", f'the output has an error that we cannot place: "{output.unread_error}"'
    return "unknown", "the output shows neither a stall nor a failure"


def _times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count} times")
