"""Sorts the calls that ranks wait in by kind, and turns each kind into waits."""

from __future__ import annotations

from collections.abc import Iterator

from hvd_debug_proto.report_pb2 import COLLECTIVE, STARTUP, Call

from ....ranks import RankSet
from ...evidence import Evidence, location_of
from ..graph import Wait
from .collectives import collective_waits
from .groups import RecordedJob
from .messages import message_waits, wait_for_any


def recorded_waits(evidence: Evidence) -> Iterator[Wait]:
    job = RecordedJob(evidence)
    collectives: dict[str, dict[int, dict[int, Call]]] = {}
    unattributed: dict[str, dict[int, Call]] = {}
    for rank, calls in job.waiting.items():
        messages, alternatives = [], []
        for call in calls:
            if call.kind == STARTUP:
                continue
            if call.group not in job.members:
                unattributed.setdefault(call.name, {})[rank] = call
            elif call.alternative:
                alternatives.append(call)
            elif call.kind == COLLECTIVE:
                collectives.setdefault(call.group, {}).setdefault(call.sequence, {})[rank] = call
            else:
                messages.append(call)
        yield from message_waits(job, rank, messages)
        if alternatives:
            yield wait_for_any(job, rank, alternatives)
    for group, stuck in collectives.items():
        yield from collective_waits(job, group, stuck)
    for alike in unattributed.values():
        yield _wait_without_a_group(job, alike)


def _wait_without_a_group(job: RecordedJob, calls: dict[int, Call]) -> Wait:
    """As from stacks alone: a rank outside communication would explain it."""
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
        confidence="likely",
        site=location_of([call.site]),
    )
