"""Waits for the lock of an MPI window."""

from __future__ import annotations

from hvd_debug_proto.report_pb2 import LOCK, Call

from ....ranks import RankSet
from ...evidence import location_of
from ..graph import Wait
from .groups import RecordedJob


def lock_wait(job: RecordedJob, rank: int, call: Call) -> Wait:
    """The rank waits for those that hold a lock in its way, or else for the target to call MPI."""
    members = job.members[call.group]
    holders = RankSet(
        other
        for other in members & RankSet(job.recordings)
        if any(_conflicts(held, call) and not held.blocking for held in job.recordings[other].open)
        # MPI may put off taking a lock until the flush or unlock, so this one may not have it.
        and not any(_conflicts(one, call) for one in job.waiting.get(other, ()))
    )
    targets = RankSet.one(call.peer) if call.HasField("peer") else members
    awaited = holders or targets - RankSet(job.waiting)
    return Wait(
        ranks=RankSet.one(rank),
        awaited=awaited,
        members=members,
        operations=(call.name,),
        age_s=call.age_s,
        library=call.library,
        group=call.group,
        kind=LOCK,
        unsure=job.unsure_in(call.group),
        confidence="possible" if len(awaited) > 1 else "certain" if holders else "likely",
        arguments={"target": str(call.peer)} if call.HasField("peer") else {},
        site=location_of([call.site]),
    )


def _conflicts(one: Call, other: Call) -> bool:
    """Both lock the same target of the same window, and one of them exclusively."""
    on_all = not (one.HasField("peer") and other.HasField("peer"))
    is_same = (one.kind, one.group) == (LOCK, other.group) and (on_all or one.peer == other.peer)
    return is_same and bool(one.tag or other.tag)
