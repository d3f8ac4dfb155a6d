"""Whether a hang can end by itself, which decides if and when `run` may abort the job."""

from __future__ import annotations

import re

from hvd_debug_proto.report_pb2 import Frame

from ..ranks import RankSet
from ..verdict import Finding, Verdict
from .analysis import Analysis
from .evidence import Evidence
from .kinds import KINDS, Outlook
from .ranks.threads import ThreadView, explaining_thread, printed_counter, threads_of
from .rules.stuck import ended_ranks
from .servers import server_of

_HELPER = re.compile(r"-packages/|/multiprocessing/")  # a thread that a library keeps for itself
_EXCEPT = re.compile(r"\s*except\b(?! KeyboardInterrupt:)")


def outlook(analysis: Analysis, verdict: Verdict) -> Outlook:
    """The first of the outlooks that fits a `hung` verdict, whichever finding shows it."""
    evidence, findings = analysis.evidence, verdict.findings
    culprits = RankSet(rank for finding in findings for rank in finding.ranks)
    may_be_at_prompt = (culprits | (evidence.reported - analysis.graph.waiting)) - evidence.gone
    if _is_traced(evidence) or any(_is_at_prompt(evidence, rank) for rank in may_be_at_prompt):
        return Outlook.IN_DEBUGGER
    if culprits & RankSet(analysis.servers):
        return Outlook.SERVING
    if any(KINDS[finding.kind].is_standstill for finding in findings):
        if evidence.world - evidence.reported - ended_ranks(evidence):
            return Outlook.NO_CULPRIT  # the ranks that we cannot see may be at work
        if any(server_of(evidence, rank, []) for rank in culprits) and not findings[0].chain:
            return Outlook.SERVING
    usual = [KINDS[one.kind].outlooks.get(one.confidence, Outlook.MAY_END) for one in findings]
    if all(one in (Outlook.NO_CULPRIT, Outlook.STUCK) for one in usual):
        return usual[0]
    # Even in a job that is lost, that rank may be saving what can be saved.
    if moving := RankSet(r for one in findings if one.activity == "moving" for r in one.ranks):
        advances = any(_advances(evidence, rank) for rank in moving & evidence.reported)
        return Outlook.ADVANCING if advances else Outlook.WORKING
    final = (finding for finding, one in zip(findings, usual) if one is Outlook.CANNOT_END)
    return (
        Outlook.MAY_END if all(_may_be_broken(evidence, f) for f in final) else Outlook.CANNOT_END
    )


def _is_traced(evidence: Evidence) -> bool:
    """Whether a tracer such as gdb holds a rank or one of its children."""
    ranks = (evidence.stopped | evidence.having("children")) - evidence.gone
    reports = (evidence.reports[rank] for rank in ranks)
    return any(p.stopped_by and p.state == "t" for r in reports for p in (r.process, *r.children))


def _is_at_prompt(evidence: Evidence, rank: int) -> bool:
    thread = explaining_thread(evidence, rank)
    return bool(thread and thread.prompt)


def _advances(evidence: Evidence, rank: int) -> bool:
    """Whether the rank shows progress. An endless loop moves through its code and uses CPU too."""
    thread = explaining_thread(evidence, rank)
    if thread is None or thread.work is None:
        return bool(thread and thread.counter)
    has_data = thread.work.bytes_per_s or thread.work.call_bytes
    return bool(has_data or printed_counter(evidence, evidence.reports[rank], None))


def _may_be_broken(evidence: Evidence, cycle: Finding) -> bool:
    members = {rank for side in cycle.sides for rank in side.ranks}
    return any(_may_break_cycle(view) for rank in members for view in threads_of(evidence, rank))


def _may_break_cycle(view: ThreadView) -> bool:
    """Whether this thread may give up its call, or make the one that another rank waits for."""
    if view.is_child:
        return False
    # A signal handler can run any code, and a loop that polls can give up at any turn.
    if view.process.catches_timer or any(frame.polls for frame in view.frames):
        return True
    if view.is_main:
        # Gloo's time-out raises an exception. One that nobody catches ends the job anyway.
        return any(map(_catches_errors, view.frames))
    # A timer or a pool runs none of the user's code until its time comes.
    return bool(view.location) or not any(_HELPER.search(frame.file) for frame in view.frames)


def _catches_errors(frame: Frame) -> bool:
    lines_after = frame.context[frame.line - frame.context_start + 1 :]
    return any(_EXCEPT.match(line) for line in lines_after)
