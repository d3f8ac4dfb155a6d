"""Finds the ranks whose completed calls are no progress of the job.

A heartbeat thread goes on exchanging messages while the main threads hang. We know it by the ranks
that are stuck: what their other threads complete meanwhile does not depend on the job's progress.
"""

from __future__ import annotations

from collections.abc import Iterable

from hvd_debug_proto.report_pb2 import Call, RankReport
from hvd_debug_proto.threads import hands_over

from ...ranks import RankSet
from ..evidence import Evidence, location_of
from ..graph import Wait, ranks_of
from ..ledger import JOIN
from ..thresholds import SKEW_S, THREAD_BUSY
from .calls import waited_on
from .threads import calling_thread, is_in_horovod, main_stack

_Origin = tuple[str, ...]  # of a call: its group, or its function in the user's code


def only_seem_to_work(evidence: Evidence, stuck: RankSet) -> RankSet:
    """The ranks that, within the threshold, have done no more than poll or send heartbeats.

    `stuck` are the ranks in a wait that has lasted for the threshold.
    """
    heartbeats: set[_Origin] = set()
    idle = []
    for rank in stuck & evidence.having("recording"):
        report = evidence.reports[rank]
        waited = [c for c in waited_on(evidence, report) if c.age_s >= evidence.threshold_s]
        threads = {call.thread for call in waited} or {0}
        for call in _just_completed(evidence, report):
            if call.thread and call.thread not in threads:
                heartbeats.add(_function(call))
                # Beside a training loop on a second thread, a third may serve other ranks' loops.
                if 0 in threads and call.group:
                    heartbeats.add((call.group,))
        # Its stacks change as it polls, which looks like one operation after another.
        if any(not call.blocking for call in waited) and not _just_completed(evidence, report):
            idle.append(rank)
    busy = evidence.lately_busy if heartbeats else RankSet()
    return RankSet(idle) | evidence.where(lambda r: _only_beats(evidence, r, heartbeats), busy)


def beat_unrecorded(evidence: Evidence, waits: Iterable[Wait]) -> RankSet:
    """The same for Horovod and Flight Recorder, which do not say which thread made a call.

    If every rank of a wait has completed operations since it began, a second thread makes them.
    Then they are no sign of work on any rank with such a thread whose own loop stands still.
    """

    def has_completed_during(wait: Wait, rank: int) -> bool:
        report = evidence.reports[rank]
        if wait.is_tentative or evidence.has_moved(report) or not report.progress.seen:
            return False
        if report.progress.idle_s + report.progress.slack_s + SKEW_S >= wait.age_s:
            return False
        # Horovod's queue also holds what nobody waits on yet, so there the stack must agree.
        if wait.ledger.library != "horovod" or rank in evidence.in_a_call:
            return True
        return is_in_horovod(main_stack(evidence, rank))

    stuck = ranks_of(
        wait
        for wait in waits
        if JOIN not in wait.operations and wait.ranks <= evidence.reported
        if all(has_completed_during(wait, rank) for rank in wait.ranks)
    )
    if not stuck:
        return stuck
    has_threads = evidence.where(lambda r: len(r.process.threads) > 1 and not r.recording.groups)
    return has_threads - evidence.moving - (evidence.in_a_call - stuck)


def may_be_heartbeats(evidence: Evidence, waits: Iterable[Wait]) -> bool:
    """Whether all that completes may be heartbeats, beside a wait that is too young to tell.

    Stacks date a wait only from our first look at it, so there its thread's sleep must show that.
    """

    def has_slept_through(report: RankReport) -> bool:
        busy = [t for t in report.process.threads if location_of(evidence.stack(t.stack))]
        has_slept = calling_thread(report).still_s > report.progress.idle_s
        return len(busy) > 1 and has_slept and not report.recording.groups

    young = [wait for wait in waits if wait.age_s < evidence.threshold_s]
    by_stacks = ranks_of(wait for wait in young if not wait.is_grouped) & evidence.progressing
    has_slept = bool(evidence.where(has_slept_through, by_stacks))
    return has_slept or evidence.progressing <= beat_unrecorded(evidence, young)


def _only_beats(evidence: Evidence, report: RankReport, heartbeats: set[_Origin]) -> bool:
    calls = _just_completed(evidence, report)
    if not calls or len(report.horovod.process_sets) > 1:  # Horovod may be at work in another set
        return False
    if not all(call.thread and {_function(call), (call.group,)} & heartbeats for call in calls):
        return False
    beating = {call.thread for call in calls}
    others = [t for t in report.process.threads[1:] if location_of(evidence.stack(t.stack))]
    # A thread that computes between its calls, or that the main thread waits for, is the job.
    in_a_call = {call.thread for call in report.recording.open if call.blocking}
    computes = any(t.tid in beating - in_a_call and t.burst.runnable >= THREAD_BUSY for t in others)
    is_joined = hands_over(evidence.main_stack(report)) and {t.tid for t in others} <= beating
    return not computes and not is_joined


def _just_completed(evidence: Evidence, report: RankReport) -> list[Call]:
    return [
        call
        for call in report.recording.recent
        if not call.error and call.age_s - call.took_s < evidence.threshold_s
    ]


def _function(call: Call) -> _Origin:
    return call.site.file, call.site.function
