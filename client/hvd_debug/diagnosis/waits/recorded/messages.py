"""Waits in recorded sends and receives.

Waitall and Sendrecv do not say which of their messages have already gone through. The ranks'
counts of messages do: a receive is surely unanswered if its peer has sent too few.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from hvd_debug_proto.report_pb2 import COLLECTIVE, RECEIVE, SEND, Call, Group

from ....ranks import RankSet
from ....verdict import Confidence
from ...evidence import location_of
from ...threads import main_location
from ..graph import NOBODY, Wait
from .groups import RecordedJob

_RECENT_CALLS_KEPT = 32  # a recording with fewer has dropped none

_Channel = list[Call]  # the calls of one wait that have the same group, kind and peer


def message_waits(job: RecordedJob, rank: int, calls: list[Call], cut_off: bool) -> Iterator[Wait]:
    """The waits of one thread: one for each peer that holds it up, however many requests there are.

    `cut_off` means that the thread waits on further requests, of which nothing is known.
    """
    alike: dict[tuple[str, int, int | None], _Channel] = {}
    for call in calls:
        alike.setdefault((call.group, call.kind, _peer(call)), []).append(call)
    channels = list(alike.values())
    answered = [(channel, _is_answered(job, rank, channel)) for channel in channels]
    suspects = [one for one, state in answered if state is False and one[0].kind == RECEIVE]
    confidence: Confidence = "likely" if cut_off else "certain"
    if not suspects:
        # A send that the peer has not asked for may have gone through all the same, from a buffer.
        suspects = [one for one, state in answered if not state or _has_other_tags(job, rank, one)]
        suspects = [one for one in suspects if _peer(one[0]) is None] or suspects or channels
        if cut_off or len({_peer(one[0]) for one in suspects}) > 1:
            confidence = "possible"
    for channel, state in answered:
        if any(channel is one for one in suspects):
            wait = _wait(job, rank, channel[0])
            if state is not False and _is_under_way(job, rank, channel[0]):
                wait = replace(wait, awaited=NOBODY)
            yield wait if confidence == "certain" else replace(wait, confidence=confidence)


def wait_for_any(job: RecordedJob, rank: int, calls: list[Call], cut_off: bool) -> Wait:
    """Waitany, Waitsome, and a loop that polls several requests."""
    waits = [_wait(job, rank, call) for call in calls]
    awaited = job.evidence.world - waits[0].ranks if cut_off else NOBODY
    return replace(
        waits[0],
        awaited=_still_there(job, RankSet.union([awaited, *(wait.awaited for wait in waits)])),
        members=RankSet.union([awaited, *(wait.members for wait in waits)]),
        operations=tuple(sorted({call.name for call in calls})),
        any_of=len(waits) > 1 or waits[0].any_of,
        arguments=waits[0].arguments if len(waits) == 1 else {},
        confidence="possible" if cut_off else waits[0].confidence,
    )


def _wait(job: RecordedJob, rank: int, call: Call) -> Wait:
    ranks, members = RankSet.one(rank), job.members[call.group]
    from_anyone = call.kind == COLLECTIVE or _peer(call) is None
    confidence: Confidence = "certain"
    if from_anyone:
        awaited = _still_there(job, members - ranks)
        if call.kind == RECEIVE:
            awaited, confidence = _likeliest_senders(job, rank, call.group, awaited)
    else:
        members, awaited = RankSet([rank, call.peer]), RankSet.one(call.peer)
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
        confidence=confidence,
        arguments={"tag": str(call.tag)} if call.HasField("tag") else {},
        site=location_of([call.site]),
    )


def _still_there(job: RecordedJob, ranks: RankSet) -> RankSet:
    """Leave out the ranks that have ended, unless all have. A master outlives its first workers."""
    return (ranks - job.ended) or ranks


def _likeliest_senders(
    job: RecordedJob, rank: int, group: str, ranks: RankSet
) -> tuple[RankSet, Confidence]:
    """Whom a receive from any source waits for, when several ranks are free to end it.

    Not all of them need be meant to send. One is singled out only if every other has sent exactly
    one message more, and so has answered this round.
    """
    evidence, free = job.evidence, ranks - RankSet(job.waiting)
    if len(free) < 2:
        return ranks, "certain"
    counts = {peer: _sent(job, group, peer, rank) for peer in job.members[group] if peer != rank}
    if None in counts.values() or free & evidence.progressing:
        return ranks, "possible"
    numbers = sorted({count or 0 for count in counts.values()})
    behind = RankSet(peer for peer, count in counts.items() if count == numbers[0])
    if numbers[1:] == [numbers[0] + 1] and len(behind) == 1:
        return behind, "likely"
    are_alike = len(numbers) == 1 and len({main_location(evidence, peer) for peer in free}) == 1
    return ranks, "likely" if are_alike else "possible"


def _is_answered(job: RecordedJob, rank: int, channel: _Channel) -> bool | None:
    """Whether the peer has sent, or asked for, as many messages as these need; None if unknown."""
    group, peer = channel[0].group, _peer(channel[0])
    if peer is None or peer not in job.recordings:
        return None
    if channel[0].kind == SEND:
        sent = _sent(job, group, rank, peer) or 0
        receives = _counterparts(job, rank, channel[0], recent=False)
        return _asked_for(job, peer, rank, group, receives) >= sent
    has_sent = _sent(job, group, peer, rank)
    return None if has_sent is None else has_sent >= _asked_for(job, rank, peer, group, channel)


def _asked_for(job: RecordedJob, rank: int, peer: int, group: str, receives: list[Call]) -> int:
    """How many messages the rank has had from its peer once these receives are done.

    mpi4py's receives are counted as they complete. The others are numbered as they begin.
    """
    earlier = [c for c in job.recordings[rank].recent if (c.group, c.kind) == (group, RECEIVE)]
    numbered = max((c.sequence for c in (*earlier, *receives) if _peer(c) == peer), default=0)
    completed = _group(job, rank, group).received.get(peer, 0)
    return numbered or completed + sum(call.omitted or 1 for call in receives)


def _sent(job: RecordedJob, group: str, sender: int, receiver: int) -> int | None:
    """How many sends to `receiver` it has begun; None if its recording does not reach back."""
    recording = job.recordings.get(sender)
    if recording is None:
        return None
    if recording.counts_messages:
        return _group(job, sender, group).sent.get(receiver, 0)
    numbers = [
        call.sequence
        for call in (*recording.open, *recording.recent)
        if (call.group, call.kind, _peer(call)) == (group, SEND, receiver)
    ]
    return max(numbers, default=0 if len(recording.recent) < _RECENT_CALLS_KEPT else None)


def _has_other_tags(job: RecordedJob, rank: int, channel: _Channel) -> bool:
    """The peer has sent enough messages, but none that we can see fits one of these receives."""
    sends = _counterparts(job, rank, channel[0], recent=True) if channel[0].kind == RECEIVE else []
    return bool(sends) and not any(_tags_fit(send, call) for send in sends for call in channel)


def _is_under_way(job: RecordedJob, rank: int, call: Call) -> bool:
    """The peer waits in the other half of this very message."""
    others = job.waiting.get(call.peer, ()) if call.HasField("peer") else ()
    return any(is_counterpart(one, call, rank) and _tags_fit(one, call) for one in others)


def _counterparts(job: RecordedJob, rank: int, call: Call, *, recent: bool) -> list[Call]:
    recording = job.recordings[call.peer]
    calls = (*recording.open, *(recording.recent if recent else ()))
    return [other for other in calls if is_counterpart(other, call, rank)]


def is_counterpart(other: Call, call: Call, rank: int) -> bool:
    """Whether the peer's call `other` is the opposite half of a message like this rank's `call`."""
    is_opposite = {other.kind, call.kind} == {SEND, RECEIVE}
    # A send with no peer goes to MPI.PROC_NULL.
    is_for_it = _peer(other) == rank or (_peer(other) is None and other.kind == RECEIVE)
    return other.group == call.group and is_opposite and is_for_it


def _tags_fit(one: Call, other: Call) -> bool:
    return one.tag == other.tag or not (one.HasField("tag") and other.HasField("tag"))


def _group(job: RecordedJob, rank: int, group: str) -> Group:
    return next((one for one in job.recordings[rank].groups if one.id == group), Group())


def _peer(call: Call) -> int | None:
    return call.peer if call.HasField("peer") else None
