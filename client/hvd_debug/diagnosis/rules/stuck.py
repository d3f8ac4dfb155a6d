"""The `stuck` finding: no rank waits for another, and none has moved for ten thresholds."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from hvd_debug_proto.frames import file_and_function
from hvd_debug_proto.report_pb2 import StackCall, Step
from hvd_debug_proto.snapshot_pb2 import Absence

from ...ranks import RankSet, grouped, named, verb
from ...verdict import Finding, Location
from ..advice import advise
from ..analysis import Analysis
from ..chains import FILES, Chain
from ..evidence import Evidence
from ..ranks.doing import advice_on, doing
from ..ranks.states import State
from ..ranks.threads import ThreadView, threads_of
from ..servers import server_of
from ..thresholds import BUSY_PROCESS_PERCENT, PATIENCE
from ..wording import hosts_of, who

_LIKE_A_SERVER = (Step.SIGNAL, Step.THREAD, Step.TASK)  # the waits of one that is idle


def stuck(analysis: Analysis) -> Iterator[Finding]:
    """Yield a finding for the ranks on each line, or none if any rank may be at work."""
    evidence = analysis.evidence
    if still_s(analysis) < PATIENCE * evidence.threshold_s:
        return
    ended = ended_ranks(evidence)
    chains = {rank: _chain(evidence, rank) for rank in _running(evidence)}
    if any(_may_work(analysis, rank, chain, bool(ended)) for rank, chain in chains.items()):
        return
    # Only a few ranks have been followed. Those with the same stacks are taken to be alike.
    places: dict[int, Location | None] = {}
    for alike in evidence.alike.values():
        threads = (chains[rank].thread for rank in alike if rank in chains)
        places.update(dict.fromkeys(alike, next((t.location for t in threads if t), None)))
    for ranks in grouped(chains, places.get).values():
        yield _finding(analysis, ranks, chains[ranks.first], ended - RankSet(chains))


def still_s(analysis: Analysis) -> float:
    """For how long no running rank has moved. 0 if one waits for another, or is stopped."""
    evidence = analysis.evidence
    if analysis.graph.waits or evidence.stopped or evidence.progressing:
        return 0.0
    return min((_still_s(evidence, rank) for rank in _running(evidence)), default=0.0)


def left_to_watch_s(analysis: Analysis, watched_s: float) -> float | None:
    """How much longer ranks must poll for a file, or to exit, before they are stuck.

    The kernel knows for how long a thread has slept, but not for how long it has polled.
    """
    evidence, seconds = analysis.evidence, still_s(analysis)
    left_s = PATIENCE * evidence.threshold_s - seconds
    has_moved = seconds < watched_s / 2 - 1  # a look takes a moment, in which it is not counted
    if left_s <= 0 or has_moved or analysis.graph.waits or evidence.progressing:
        return None
    for rank in _running(evidence):
        steps = (step for chain in evidence.reports[rank].chains for step in chain.steps)
        if any(step.kind in FILES for step in steps) or _is_exiting(evidence, rank):
            return left_s
    return None


def ended_ranks(evidence: Evidence) -> RankSet:
    return evidence.gone | evidence.finished | evidence.absent(Absence.GONE)


def _running(evidence: Evidence) -> RankSet:
    """A rank whose Python has ended may only be waiting for the rest, as in MPI_Finalize."""
    alive = evidence.reported - evidence.gone
    return (alive - evidence.finished) or alive


def _chain(evidence: Evidence, rank: int) -> Chain:
    """At exit no thread runs the training loop, and the main one knows whom it waits for."""
    if not _is_exiting(evidence, rank):
        return Chain(evidence, rank)
    process, frames = evidence.reports[rank].process, evidence.main_stack(evidence.reports[rank])
    return Chain(evidence, rank, ThreadView(process, process.threads[0], frames, is_main=True))


def _still_s(evidence: Evidence, rank: int) -> float:
    report = evidence.reports[rank]
    views = [v for v in threads_of(evidence, rank) if v.is_main or (v.location and not v.is_child)]
    seconds = min((view.thread.still_s for view in views), default=0.0)
    return min(seconds, report.progress.idle_s) if report.progress.seen else seconds


def _is_exiting(evidence: Evidence, rank: int) -> bool:
    frames = evidence.main_stack(evidence.reports[rank])
    return bool(frames) and file_and_function(frames[0]).endswith("/threading.py:_shutdown")


def _may_work(analysis: Analysis, rank: int, chain: Chain, has_any_ended: bool) -> bool:
    evidence, thread = analysis.evidence, chain.thread
    report, state = evidence.reports[rank], analysis.threads.of(rank).state
    lately_s = PATIENCE * evidence.threshold_s / 2  # a child falls asleep later than its parent
    if thread is None or thread.work or thread.prompt or chain.leads_to_work(lately_s):
        return True
    if any(step.kind in FILES for step in chain.steps):
        return False  # a number that it prints meanwhile counts its attempts
    if thread.activity in ("moving", "spinning") or report.stack_call.step == StackCall.COMPUTING:
        return True
    if state is State.WAITING or analysis.threads.gpu_is_busy(report):
        return True
    if not chain.steps and thread.thread.system_call.name == "futex":
        # Compiled code may have handed its work to threads of its own.
        is_busy = report.process.cpu_percent >= BUSY_PROCESS_PERCENT
        if is_busy or (state is State.UNKNOWN and not report.native_threads):
            return True
    server = server_of(evidence, rank, [])
    is_explained = has_any_ended or any(step.kind not in _LIKE_A_SERVER for step in chain.steps)
    return server is not None and (server.is_idle or not is_explained)


def _finding(analysis: Analysis, ranks: RankSet, chain: Chain, ended: RankSet) -> Finding:
    evidence, thread, subject = analysis.evidence, chain.thread, who(analysis.evidence, ranks)
    has, is_exiting = verb(ranks, "has", "have"), _is_exiting(evidence, ranks.first)
    summary = f"{subject} {has} stood still, and no rank waits for another"
    if len(evidence.world) == 1:
        summary = f"process {evidence.reports[ranks.first].process.pid} has stood still"
    elif ended:
        what = "not exited" if is_exiting else "stood still"
        summary = (
            f"{subject} {has} {what}, though {named(ended)} {verb(ended, 'has', 'have')} ended"
        )
    finding = analysis.finding("stuck", ranks, [], "likely" if ended else "possible", summary)
    if thread:
        advice = advice_on(evidence, thread, "blocked", hosts_of(evidence, ranks))
        state = doing(thread, "blocked")
        finding = replace(finding, location=thread.location, doing=state, advice=advice)
    finding = chain.added_to(replace(finding, activity="blocked"))
    return replace(finding, advice=advise(evidence, "at_exit")) if is_exiting else finding
