"""Waits in recorded sends and receives."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from hvd_debug_proto.report_pb2 import COLLECTIVE, RECEIVE, SEND, Call

from ....ranks import RankSet
from ...evidence import location_of
from ..graph import NOBODY, Wait
from .groups import RecordedJob


def message_waits(job: RecordedJob, rank: int, calls: list[Call]) -> Iterator[Wait]:
    """One wait for each peer, however many requests there are."""
    alike = {
        (call.group, call.kind, call.peer if call.HasField("peer") else None): call
        for call in reversed(_holding_it_up(job, rank, calls))
    }
    for call in alike.values():
        yield _wait(job, rank, call)


def wait_for_any(job: RecordedJob, rank: int, calls: list[Call]) -> Wait:
    """Waitany and Waitsome."""
    waits = [_wait(job, rank, call) for call in calls]
    return replace(
        waits[0],
        awaited=_still_there(job, RankSet.union(wait.awaited for wait in waits)),
        members=RankSet.union(wait.members for wait in waits),
        operations=tuple(sorted({call.name for call in calls})),
        any_of=len(waits) > 1 or waits[0].any_of,
        arguments=waits[0].arguments if len(waits) == 1 else {},
    )


def _holding_it_up(job: RecordedJob, rank: int, calls: list[Call]) -> list[Call]:
    """Waitall and Sendrecv do not say which of their messages have already gone through.

    A receive has surely not if the peer has sent too few. A send that the peer has not asked for
    may well have, from a buffer, so it is suspected only when no receive explains the wait.
    """
    if len(calls) == 1:
        return calls
    unanswered = [
        call for call in calls if call.HasField("peer") and not _answered(job, rank, call)
    ]
    return (
        [call for call in unanswered if call.kind == RECEIVE]
        or [call for call in calls if not call.HasField("peer")]
        or unanswered
        or [call for call in calls if call.kind == RECEIVE]
        or calls
    )


def _answered(job: RecordedJob, rank: int, call: Call) -> bool:
    recording = job.recordings.get(call.peer)
    return recording is not None and any(
        _is_counterpart(other, call, rank)
        and other.HasField("peer")
        and other.sequence >= call.sequence
        for other in (*recording.open, *recording.recent)
    )


def _is_counterpart(other: Call, call: Call, rank: int) -> bool:
    return (
        other.group == call.group
        and {other.kind, call.kind} == {SEND, RECEIVE}
        and (other.peer == rank or not other.HasField("peer"))
    )


def _is_under_way(job: RecordedJob, rank: int, call: Call) -> bool:
    """The peer waits in the other half of this very message."""
    return any(
        _is_counterpart(other, call, rank)
        and other.sequence == call.sequence
        and (other.tag == call.tag or not (other.HasField("tag") and call.HasField("tag")))
        for other in job.waiting.get(call.peer, ())
    )


def _still_there(job: RecordedJob, ranks: RankSet) -> RankSet:
    """Workers may leave one by one while their master listens for the rest."""
    return (ranks - job.ended) or ranks


def _wait(job: RecordedJob, rank: int, call: Call) -> Wait:
    ranks, members = RankSet.one(rank), job.members[call.group]
    from_anyone = call.kind == COLLECTIVE or not call.HasField("peer")
    if from_anyone:
        awaited = _still_there(job, members - ranks)
    else:
        members = RankSet([rank, call.peer])
        awaited = NOBODY if _is_under_way(job, rank, call) else RankSet.one(call.peer)
    return Wait(
        ranks=ranks,
        awaited=awaited,
        members=members,
        operations=(call.name,),
        age_s=call.age_s,
        library=call.library,
        group=call.group,
        kind=call.kind,
        any_of=from_anyone,
        arguments={"tag": str(call.tag)} if call.HasField("tag") else {},
        site=location_of([call.site]),
    )
