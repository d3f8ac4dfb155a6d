"""Chooses between the verdict on the ranks and the verdict on the job's output."""

from __future__ import annotations

import signal
from dataclasses import replace

from ...ranks import RankSet, named, verb
from ...verdict import Finding, Unseen, Verdict
from ...wording import some
from ..advice import advise
from ..analysis import Analysis
from ..evidence import Evidence
from ..libraries import libraries_of
from ..threads import explaining_thread
from ..wording import CONFIDENCES
from .quotes import quote_output

__all__ = ["add_output", "quote_output"]

_NO_SOURCE = "a stack does not show groups, or a wait in compiled code below its last line"
_ONE_LOOK = "a dump shows one moment, and a healthy job waits at times too"


def add_output(analysis: Analysis, live: Verdict, logged: Verdict) -> Verdict:
    """The verdict on the ranks, with the output's findings instead where those say more."""
    evidence = analysis.evidence
    live = replace(live, stalls=logged.stalls)
    if not evidence.snapshot.HasField("job"):
        live = _from_dumps(evidence, live, logged)
    if not _output_knows_better(evidence, live, logged):
        return live
    return replace(
        live,
        status=logged.status,
        summary=logged.summary,
        findings=[_locate(evidence, finding) for finding in logged.findings],
        hung_seconds=live.hung_seconds or logged.hung_seconds,
    )


def _from_dumps(evidence: Evidence, live: Verdict, logged: Verdict) -> Verdict:
    """Dumps were taken once, and pasted stacks may be of only some of the ranks."""
    unseen = live.unseen + [gap for gap in logged.unseen if not gap.remedy]
    if logged.status != "hung":
        unseen.append(Unseen([], "how long it lasted", _ONE_LOOK, *advise(evidence, "look_live")))
    if evidence.where(lambda report: report.flight_recorder.groups):
        live = replace(live, findings=[_from_traces(evidence, f) for f in live.findings])
    else:
        findings = [_from_stacks(evidence, finding) for finding in live.findings]
        live = replace(live, findings=findings, world_size=None)
    summary = live.findings[0].summary if live.findings else "no dump shows a call that waits"
    return replace(live, summary=summary, unseen=unseen, hung_seconds=logged.hung_seconds)


def _from_traces(evidence: Evidence, finding: Finding) -> Finding:
    """A late rank with no unfinished call waits for nobody, unless in a Gloo send or receive."""
    ranks = RankSet(finding.ranks)
    if finding.kind != "lagging" or ranks & evidence.with_stacks:
        return finding
    traces = [evidence.reports[rank].flight_recorder for rank in ranks]
    is_idle = not any(trace.open for trace in traces) and all(
        group.HasField("completed") and not group.at_least for t in traces for group in t.groups
    )
    may_wait = "gloo" in libraries_of(evidence)
    has = verb(ranks, "has", "have")
    return replace(
        finding,
        summary=f"{named(ranks)} {has} not reached {some(finding.operations)}",
        confidence="likely" if is_idle and not may_wait else "possible",
        evidence=["it may be in a send or receive, which Gloo does not record"] * may_wait,
        advice=advise(evidence, "last_output", "uneven_steps", ranks=named(ranks)),
    )


def _from_stacks(evidence: Evidence, finding: Finding) -> Finding:
    finding = replace(finding, confidence="possible", doing="", evidence=[_NO_SOURCE])
    if finding.kind != "transport":
        return finding
    ranks, call = finding.waiting_ranks, some(finding.operations)
    summary = f"{named(ranks)} {verb(ranks, 'waits', 'wait')} in {call}, and no stack shows why"
    return replace(finding, summary=summary, advice=advise(evidence, "all_stacks"))


def _output_knows_better(evidence: Evidence, live: Verdict, logged: Verdict) -> bool:
    if not evidence.snapshot.HasField("job"):
        if not live.findings or not logged.findings:
            output = evidence.snapshot.output
            shows_trouble = bool(output.failures or output.stalls or output.unread_error)
            return shows_trouble and not live.findings
        return _weight(logged.findings[0]) >= _weight(live.findings[0])
    if not logged.findings:
        return False
    if live.status == "failed" and not live.findings:
        return True
    if any(f.kind in ("crashed", "stopped", "never_joined", "lagging") for f in live.findings):
        return False
    first = logged.findings[0]
    # The watchdog aborts a rank that met a CUDA error just as it does one that waited too long.
    aborted = evidence.where(lambda report: report.ending.signal == signal.SIGABRT)
    if _is_death(first) and RankSet(first.ranks) & aborted:
        return True
    # Without a readable queue, the stall warning is the only word on who submitted what.
    has_counters = evidence.where(lambda r: r.HasField("horovod") or r.recording.groups)
    worked = evidence.where(lambda r: r.progress.seen and r.progress.idle_s < evidence.threshold_s)
    moved = evidence.where(lambda r: 0 < r.progress.moved_s < evidence.threshold_s)
    is_refuted = has_counters or worked or moved & RankSet(first.waiting_ranks)
    return logged.status == "hung" and bool(first.ranks) and not is_refuted


def _is_death(finding: Finding) -> bool:
    return finding.kind == "crashed" and finding.confidence != "possible"


def _weight(finding: Finding) -> tuple[bool, bool, int]:
    """A death explains a wait, and a finding that names a rank says more than one that does not."""
    names_a_rank = bool(finding.ranks) and finding.kind != "unreachable"
    return _is_death(finding), names_a_rank, -CONFIDENCES.index(finding.confidence)


def _locate(evidence: Evidence, finding: Finding) -> Finding:
    worker = explaining_thread(evidence, finding.ranks[0]) if finding.ranks else None
    if worker is None or finding.location:
        return finding
    activity = worker.activity if finding.kind == "lagging" else None
    return replace(finding, location=worker.location, activity=activity)
