"""Decides which waits have stalled.

A hang is a wait that lasts for the threshold while the awaited ranks complete no operation.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from hvd_debug_proto.frames import below_own_code
from hvd_debug_proto.report_pb2 import COLLECTIVE, STARTUP, RankReport, StackCall

from ..ranks import RankSet
from .evidence import Evidence
from .graph import Wait, ranks_of
from .ranks.heartbeats import beat_unrecorded, only_seem_to_work
from .ranks.threads import loop_thread
from .thresholds import SETTLING_S, SKEW_S, THREAD_BUSY


def stalled_waits(
    evidence: Evidence, waits: Sequence[Wait], halted: RankSet, blocked: RankSet
) -> set[Wait]:
    """The `blocked` ranks cannot have completed anything, whether we were watching or not."""
    threshold_s, waiting = evidence.threshold_s, ranks_of(waits)
    old = [wait for wait in waits if wait.age_s >= threshold_s]
    may_work = _may_work(evidence, old, blocked) - halted if old else RankSet()
    # Ranks in a new call that nobody holds up. Their stacks may be older than their queues, and
    # they may since have become late themselves. The next snapshot will tell.
    new = (w for w in waits if not w.awaited and w.age_s < min(threshold_s, SETTLING_S))
    unsettled = ranks_of(new) - evidence.gone
    is_any_captured = any(may_be_captured(evidence, wait) for wait in waits)
    has_stacks_alone = any(not wait.is_grouped for wait in old)
    passing = _caught_in_passing(evidence, waiting) if has_stacks_alone else RankSet()

    def was_just_resumed(report: RankReport) -> bool:
        progress = report.progress
        return progress.HasField("unsuspended_s") and progress.unsuspended_s < threshold_s

    awaited = RankSet.union(wait.awaited - halted or wait.ranks for wait in old)
    just_resumed = evidence.where(was_just_resumed, awaited - halted)

    def has_stalled(wait: Wait) -> bool:
        if (wait.awaited - halted or wait.ranks) & just_resumed:
            return False
        if wait.entry.kind == STARTUP:
            importing = evidence.where(partial(_is_importing, evidence), wait.awaited)
            return not wait.awaited or wait.awaited != importing
        if wait.operations == ("MPI_Finalize",):  # the last rank may be saving the results
            return not wait.awaited & evidence.moving
        # Stacks alone miss short calls, and catch one only by chance.
        if not wait.is_grouped and (
            wait.awaited & passing or _may_talk_unseen(evidence, wait.awaited - waiting, passing)
        ):
            return False
        if not wait.awaited & waiting and may_loop_unseen(evidence, wait):
            return False
        # Ranks come to rest one by one, and the last may yet prove late for the others' messages.
        if is_any_captured and _is_a_matched_message(wait):
            return False
        return not wait.awaited & unsettled and not (wait.awaited or wait.ranks) & may_work

    return set(filter(has_stalled, old))


def may_be_captured(evidence: Evidence, wait: Wait) -> bool:
    """Whether its ranks' GPUs may be finishing work. A message in a CUDA graph stays open for ever.

    So a message counts only once its rank has been seen to stay in one wait for the GPU.
    """
    if not _is_a_matched_message(wait) or wait.ranks.first not in evidence.reports:
        return False
    report = evidence.reports[wait.ranks.first]
    may_loop = report.stack_call.step == StackCall.DEVICE_SYNC or evidence.runs_python(report)
    return evidence.has_moved(report) or (may_loop and not report.stack_call.frozen)


def may_loop_unseen(evidence: Evidence, wait: Wait) -> bool:
    """Whether what stacks show as one long call may be a new one in each turn of a healthy loop.

    The waiting ranks' memory stays the same in a loop that counts nothing, such as one that
    broadcasts a stop flag. If the awaited ranks keep waking in that same loop, they may make the
    call each time.
    """
    if wait.ledger.source != "stacks" or not wait.awaited or not wait.awaited <= evidence.reported:
        return False

    def loops(report: RankReport) -> set[tuple[str, int]]:
        return {(f.file, f.uncounted_loop) for f in evidence.main_stack(report) if f.uncounted_loop}

    theirs = loops(evidence.reports.get(wait.ranks.first, RankReport()))

    def goes_round(report: RankReport) -> bool:
        if not loops(report) & theirs:
            return False
        progress, is_running = report.progress, report.process.threads[0].state == "R"
        return (progress.frozen_s if is_running else progress.asleep_s) < evidence.threshold_s

    awaited = wait.awaited - evidence.stopped - evidence.gone
    return bool(theirs) and evidence.where(goes_round, awaited) == wait.awaited


def _is_a_matched_message(wait: Wait) -> bool:
    return wait.ledger.on_gpu and wait.entry.kind != COLLECTIVE and not wait.awaited


def _may_work(evidence: Evidence, old: Sequence[Wait], blocked: RankSet) -> RankSet:
    """Return the ranks that may have completed an operation within the threshold."""
    if not evidence.lately_busy:
        return RankSet()
    beating = beat_unrecorded(evidence, old)
    if not beating:  # what we saw for sure outweighs what the queues suggest
        blocked -= evidence.where(
            lambda r: r.progress.idle_s + r.progress.slack_s + SKEW_S < evidence.threshold_s,
            evidence.progressing,
        )
    return evidence.lately_busy - blocked - beating - only_seem_to_work(evidence, ranks_of(old))


def _may_talk_unseen(evidence: Evidence, outside: RankSet, passing: RankSet) -> bool:
    """Whether a rank `outside` mostly sleeps and keeps waking, as if to exchange short messages.

    Its peer would do the same, or be one of the `passing`, which were caught in such a call.
    """
    unrecorded = evidence.where(lambda r: not (r.recording.groups or r.HasField("work")), outside)
    bursts = (loop.thread.burst for rank in unrecorded if (loop := loop_thread(evidence, rank)))
    waking = sum(burst.runnable < THREAD_BUSY and burst.wakeups > 1 for burst in bursts)
    caught = (evidence.reports[rank].stack_call for rank in passing)
    return waking > 1 or (waking == 1 and any(c.library and not c.frozen for c in caught))


def _caught_in_passing(evidence: Evidence, waiting: RankSet) -> RankSet:
    """The `waiting` ranks that were elsewhere a moment ago.

    Native frames are read after Python's. If only the last look found MPI's, and Python still runs,
    the rank may have gone on from its line to that call between the two reads.
    """

    def is_new(report: RankReport) -> bool:
        call = report.stack_call
        if call.library != "mpi" or call.age_s or not evidence.runs_python(report):
            return False
        return any(frame.file.endswith(".py") for frame in evidence.main_stack(report))

    return evidence.where(lambda report: evidence.has_moved(report) or is_new(report), waiting)


def _is_importing(evidence: Evidence, report: RankReport) -> bool:
    """Whether it is still loading libraries, which can take minutes, and is not stuck in that."""
    frames, progress = evidence.main_stack(report), report.progress
    if not any("importlib._bootstrap" in frame.file for frame in below_own_code(frames)):
        return False
    still_s = progress.moved_s if progress.HasField("moved_s") else progress.idle_s
    return report.process.threads[0].state == "R" or still_s < evidence.threshold_s
