"""Turns each rank's unfinished operations into waits.

An NCCL call returns at once, and the rank waits later, on some line that uses a result. Ranks
run ahead by different amounts, so neither that line nor the latest call says anything. What counts
is the oldest unfinished operation, and who has not done their part in it.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from hvd_debug_proto.flight import LIBRARY as TORCH
from hvd_debug_proto.frames import source_line
from hvd_debug_proto.report_pb2 import COLLECTIVE, SEND, Call

from ....ranks import RankSet
from ...evidence import Evidence, location_of
from ...states import State, ThreadStates
from ..graph import NOBODY, Wait
from ..recorded.collectives import collective_waits
from ..recorded.groups import RecordedJob
from ..recorded.messages import is_counterpart
from .unfinished import have_completed, on_gpu, unfinished_calls

_BLOCKING_MESSAGE = re.compile(r"\b(send|recv)\(")

# A collective's group and number, or a message's group, sender and receiver.
_Key = tuple[object, ...]


def with_asynchronous_waits(
    evidence: Evidence, states: ThreadStates, recorded: Sequence[Wait]
) -> list[Wait]:
    """Add these waits to those in recorded calls, and drop the ones that they supersede."""
    if ranks := evidence.where(lambda report: report.flight_recorder.groups):
        recordings = {rank: evidence.reports[rank].flight_recorder for rank in ranks}
        job = RecordedJob(evidence, recordings)
    elif evidence.where(lambda report: any(map(on_gpu, report.recording.recent))):
        job = RecordedJob(evidence)
    else:
        return list(recorded)
    waits = _Queues(job, states).waits()
    waiting = RankSet.union(wait.ranks for wait in waits)
    # Where it has seen every blocked call, our recorder knows more: the root, and the user's name.
    in_recorded_calls = RankSet.union(wait.ranks for wait in recorded if wait.library == TORCH)
    if waiting <= in_recorded_calls and not any(wait.on_gpu for wait in waits):
        return list(recorded)
    rest = (replace(w, ranks=w.ranks - waiting) if w.library == TORCH else w for w in recorded)
    return [*waits, *(wait for wait in rest if wait.ranks)]


class _Queues:
    """The unfinished operations of all ranks."""

    def __init__(self, job: RecordedJob, states: ThreadStates) -> None:
        self._job, self._states = job, states
        self._enqueued = unfinished_calls(job)
        self._unfinished = {rank: self._in_the_way(rank) for rank in self._enqueued}
        self._holders: dict[_Key, dict[int, Call]] = {}
        self._running: dict[_Key, list[int]] = {}
        for rank, calls in self._unfinished.items():
            for call in calls:
                self._holders.setdefault(_key(rank, call), {}).setdefault(rank, call)
            for call in _at_the_head(calls):
                self._running.setdefault(_key(rank, call), []).append(rank)

    def waits(self) -> list[Wait]:
        working = self._states.among(RankSet(self._unfinished), State.WORKING)
        if len(working) == len(self._unfinished):
            return []  # work may be left unfinished for long, as long as nobody needs it
        found = list(self._waits_for_members())
        # A working rank that has not enqueued its part is late, whatever else it has enqueued.
        absent = (wait.awaited - RankSet(self._holders.get(key, ())) for wait, key in found)
        late = working & RankSet.union(absent)
        waits = [
            replace(wait, ranks=wait.ranks - (late if wait.on_gpu else working))
            for matched, key in found
            for wait in ([matched] if matched.awaited else self._matched(matched, key))
        ]
        return [wait for wait in waits if wait.ranks]

    def _in_the_way(self, rank: int) -> list[Call]:
        """Leave out a message that both ends have posted and that a collective can overtake."""
        calls = self._enqueued[rank]
        if all(call.kind != COLLECTIVE for call in calls):
            return calls
        return [
            call
            for call in calls
            if call.kind == COLLECTIVE or _is_blocking(call) or not self._is_matched(rank, call)
        ]

    def _is_matched(self, rank: int, call: Call) -> bool:
        is_known = call.HasField("peer") and call.group in self._job.tracked
        theirs = self._enqueued.get(call.peer, ()) if is_known else ()
        return any(is_counterpart(other, call, rank) for other in theirs)

    def _waits_for_members(self) -> Iterator[tuple[Wait, _Key]]:
        """Yield the waits for members that have enqueued nothing, or something else."""
        collectives: dict[str, dict[int, dict[int, Call]]] = {}
        for rank, calls in self._unfinished.items():
            for call in _may_block(calls):
                if call.kind == COLLECTIVE:
                    stuck = collectives.setdefault(call.group, {})
                    stuck.setdefault(call.sequence, {})[rank] = call
                else:
                    yield self._message_wait(rank, call), _key(rank, call)
        # With work in several Gloo groups, we cannot tell which of them the rank waits for.
        ambiguous = RankSet(r for r, c in self._unfinished.items() if _count_cpu_groups(c) > 1)
        for group, stuck in collectives.items():
            is_on_gpu = any(map(on_gpu, self._unfinished[min(stuck[min(stuck)])]))
            for wait in collective_waits(self._job, group, stuck):
                wait = replace(
                    wait,
                    on_gpu=is_on_gpu,
                    moved_on=wait.moved_on or is_on_gpu,
                    tentative=bool(wait.ranks & ambiguous),
                    confidence=wait.confidence if group in self._job.tracked else "likely",
                )
                yield self._allow_for_unlisted(wait), (group, wait.number)

    def _message_wait(self, rank: int, call: Call) -> Wait:
        blocks = _is_blocking(call)
        if call.group in self._job.tracked:
            blocks = blocks or len(self._enqueued[rank]) == 1
        elif call.kind == SEND:
            blocks = False  # a small message leaves without its receiver
        wait = Wait(
            ranks=RankSet.one(rank),
            awaited=NOBODY if self._is_matched(rank, call) else RankSet.one(call.peer),
            members=RankSet([rank, call.peer]),
            operations=(call.name,),
            age_s=call.age_s,
            library=call.library,
            group=call.group,
            kind=call.kind,
            confidence="certain" if call.group in self._job.tracked else "likely",
            site=location_of([call.site]),
            moved_on=True,
            on_gpu=True,
            tentative=not blocks,
        )
        if call.HasField("peer"):
            return wait
        # A receive from any source, or a message in a group whose members were not recorded.
        members = self._job.members[call.group]
        others = members - wait.ranks
        return replace(wait, awaited=others, members=members, any_of=True, confidence="possible")

    def _allow_for_unlisted(self, wait: Wait) -> Wait:
        """Await the working ranks outside a Gloo subgroup, as its members are not all known."""
        if wait.awaited or wait.group not in self._job.partly_known:
            return wait
        evidence = self._job.evidence
        others = self._states.among(evidence.reported - wait.members, State.WORKING)
        return replace(wait, awaited=others, confidence="possible")

    def _matched(self, wait: Wait, key: _Key) -> Iterator[Wait]:
        """Refine a wait that every member has enqueued: find whose GPUs have not yet run it."""
        holders = self._holders.get(key, {})
        if not wait.on_gpu or wait.group not in self._job.tracked:
            yield wait
            return
        running = RankSet(self._running.get(key, ()))
        wait = replace(wait, ranks=wait.ranks & running)
        started = RankSet(rank for rank, call in holders.items() if call.started)
        if queued := RankSet(holders) - running:
            # An earlier isend or irecv need not hold up what was enqueued after it.
            heads = (self._unfinished[rank][0] for rank in queued)
            is_sure = all(call.kind == COLLECTIVE or _is_blocking(call) for call in heads)
            yield replace(wait, awaited=queued, tentative=wait.tentative or not is_sure)
        elif started and started != running:
            yield replace(wait, ranks=wait.ranks & started, awaited=running - started)
            yield replace(wait, ranks=wait.ranks - started, further=started)
        elif wait.kind == COLLECTIVE:
            yield replace(wait, further=have_completed(self._job, wait.group, wait.number))
        else:
            yield wait


def _is_blocking(message: Call) -> bool:
    """Whether it is send() or recv(). Only the user's line tells those from isend() and irecv()."""
    return bool(_BLOCKING_MESSAGE.search(source_line(message.site)))


def _key(rank: int, call: Call) -> _Key:
    if call.kind == COLLECTIVE:
        return call.group, call.sequence
    return (call.group, rank, call.peer) if call.kind == SEND else (call.group, call.peer, rank)


def _at_the_head(calls: list[Call]) -> list[Call]:
    """Return the oldest call on the GPU. The messages of one batch share a number."""
    queue = list(filter(on_gpu, calls))
    return [call for call in queue if _batch(call) == _batch(queue[0])]


def _batch(call: Call) -> tuple[str, bool, int]:
    return call.group, call.kind == COLLECTIVE, call.sequence


def _may_block(calls: list[Call]) -> Iterator[Call]:
    """Yield the calls that the rank may be blocked on.

    On a GPU these are its oldest collective and the messages before that, as a receive is often
    posted early. Gloo's groups advance each on its own, so there it is the oldest call of each.
    """
    gpu_groups = {call.group for call in calls if on_gpu(call)}
    seen: set[object] = set()
    for call in calls:
        queue = "gpu" if call.group in gpu_groups else call.group
        kind = queue if call.kind == COLLECTIVE else (call.group, call.kind, call.peer)
        if queue not in seen and kind not in seen:
            yield call
        seen.add(kind)


def _count_cpu_groups(calls: list[Call]) -> int:
    return len({call.group for call in calls if call.arguments.device == "cpu"})
