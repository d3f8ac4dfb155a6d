"""Fits a verdict to dumps, which show one moment and cannot be asked for more."""

from __future__ import annotations

from dataclasses import replace

from ...ranks import RankSet, named, verb
from ...verdict import Finding, Unseen, Verdict
from ...wording import some
from ..advice import advise
from ..evidence import Evidence
from ..libraries import libraries_of

_NO_SOURCE = "a stack does not show groups, or a wait in compiled code below its last line"
_ONE_LOOK = "a dump shows one moment, and a healthy job waits at times too"


def fit_to_dumps(evidence: Evidence, live: Verdict, logged: Verdict) -> Verdict:
    """Lower the verdict's confidence. Pasted stacks, for example, may be of only some ranks."""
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
    """Reword a `lagging` finding. It is `likely` if no call is unfinished and Gloo is not used."""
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
