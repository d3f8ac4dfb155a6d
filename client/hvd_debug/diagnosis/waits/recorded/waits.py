"""Sorts the calls that ranks wait in by kind, and turns each kind into waits."""

from __future__ import annotations

from collections.abc import Iterator

from hvd_debug_proto.report_pb2 import COLLECTIVE, LOCK, RECEIVE, SEND, STARTUP, Call

from ....ranks import RankSet
from ...evidence import Evidence, location_of
from ..graph import Wait
from .collectives import collective_waits
from .groups import RecordedJob
from .locks import lock_wait
from .messages import message_waits, wait_for_any
from .pools import pool_waits


def recorded_waits(evidence: Evidence) -> Iterator[Wait]:
    job = RecordedJob(evidence)
    collectives: dict[str, dict[int, dict[int, Call]]] = {}
    unattributed: dict[str, dict[int, Call]] = {}
    for rank, waited in job.waiting.items():
        for thread in {call.thread for call in waited}:
            calls = [call for call in waited if call.thread == thread and call.kind != STARTUP]
            known = [call for call in calls if call.group in job.members]
            unknown = [call for call in calls if call.group not in job.members]
            for call in known:
                if call.kind == COLLECTIVE and not call.alternative:
                    by_number = collectives.setdefault(call.group, {})
                    by_number.setdefault(call.sequence, {})[rank] = call
            for call in unknown:
                if not (call.omitted and known):
                    unattributed.setdefault(call.name, {})[rank] = call
            yield from _waits_for_peers(job, rank, known, any(call.omitted for call in unknown))
    for group, stuck in collectives.items():
        yield from collective_waits(job, group, stuck)
    for alike in unattributed.values():
        yield _wait_without_a_group(job, alike)
    yield from pool_waits(evidence, RankSet(job.waiting))


def _waits_for_peers(
    job: RecordedJob, rank: int, calls: list[Call], cut_off: bool
) -> Iterator[Wait]:
    if alternatives := [call for call in calls if call.alternative]:
        yield wait_for_any(job, rank, alternatives, cut_off)
    messages = [call for call in calls if call.kind in (SEND, RECEIVE) and not call.alternative]
    yield from message_waits(job, rank, messages, cut_off)
    yield from (lock_wait(job, rank, call) for call in calls if call.kind == LOCK)


def _wait_without_a_group(job: RecordedJob, calls: dict[int, Call]) -> Wait:
    """With no members to go by, it waits for any rank that is outside communication."""
    evidence, ranks, call = job.evidence, RankSet(calls), calls[min(calls)]
    waiting = RankSet(job.waiting) | evidence.where(lambda r: r.stack_call.library == "horovod")
    outside = evidence.world - waiting - job.unsure
    return Wait(
        ranks=ranks,
        awaited=outside or (RankSet() if job.unsure else waiting - ranks),
        members=evidence.world,
        operations=(call.name,),
        age_s=max(one.age_s for one in calls.values()),
        library=call.library,
        kind=call.kind,
        unsure=job.unsure,
        confidence="possible" if call.omitted else "likely",
        site=location_of([call.site]),
    )
