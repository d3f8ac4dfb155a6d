"""Finds the operations that each rank has enqueued and that have not completed.

Flight Recorder says which they are. Our own recorder sees only that an NCCL call has returned, so
there an operation counts as unfinished when some member has not enqueued a match for it.
"""

from __future__ import annotations

from collections.abc import Iterator

from hvd_debug_proto.report_pb2 import COLLECTIVE, RECEIVE, Call, Recording

from ....ranks import RankSet
from ..recorded.calls import is_still_computing
from ..recorded.collectives import first_unmatched
from ..recorded.groups import RecordedJob
from ..recorded.messages import is_counterpart

_SHORT_HISTORY = 8  # with fewer calls than this, a recording has surely dropped none


def on_gpu(call: Call) -> bool:
    return call.arguments.device == "cuda"


def unfinished_calls(job: RecordedJob) -> dict[int, list[Call]]:
    """Return each rank's unfinished calls, oldest first."""
    candidates = {rank: list(_may_be_unfinished(one)) for rank, one in job.recordings.items()}
    groups = {call.group for calls in candidates.values() for call in calls} & job.members.keys()
    unmatched = {group: first_unmatched(job, group) for group in groups - job.tracked}

    def is_unfinished(rank: int, call: Call) -> bool:
        if call.group not in unmatched:
            return call.group in groups
        if call.blocking and is_still_computing(job.evidence, job.evidence.reports[rank], call):
            return False  # it has yet to enqueue it
        if call.kind == COLLECTIVE:
            return call.sequence >= unmatched[call.group]
        return _lacks_its_counterpart(job, rank, call)

    found = {r: [c for c in calls if is_unfinished(r, c)] for r, calls in candidates.items()}
    return {rank: sorted(calls, key=lambda c: -c.age_s) for rank, calls in found.items() if calls}


def _may_be_unfinished(recording: Recording) -> Iterator[Call]:
    tracked = {group.id for group in recording.groups if group.HasField("completed")}
    returned = [call for call in recording.recent if call.group not in tracked and on_gpu(call)]
    yield from returned
    # A barrier has no tensor, so it is on a GPU if the calls before it were.
    groups = tracked | {call.group for call in returned}
    yield from (call for call in recording.open if call.group in groups or on_gpu(call))


def _lacks_its_counterpart(job: RecordedJob, rank: int, call: Call) -> bool:
    """Compare the numbers of the messages between two ranks, which only our recorder counts."""
    peer = job.recordings.get(call.peer) if call.HasField("peer") else None
    if peer is None or any(group.backend for group in peer.groups):
        return False
    if peer.counts_messages:
        theirs = (
            g.sent if call.kind == RECEIVE else g.received
            for g in peer.groups
            if g.id == call.group
        )
        return sum(counts.get(rank, 0) for counts in theirs) < call.sequence
    calls = [*peer.recent, *peer.open]  # an older recording, whose last calls must tell
    if numbers := [other.sequence for other in calls if is_counterpart(other, call, rank)]:
        return max(numbers) < call.sequence
    return len(calls) < _SHORT_HISTORY or max(other.age_s for other in calls) > call.age_s


def have_completed(job: RecordedJob, group: str, number: int) -> RankSet:
    return RankSet(
        rank
        for rank in job.members[group]
        if rank in job.recordings
        for one in job.recordings[rank].groups
        if one.id == group and one.completed >= number
    )
