"""Builds ledgers from `Recording`s, the form that our recorder and Flight Recorder share."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from hvd_debug_proto.frames import source_line
from hvd_debug_proto.report_pb2 import COLLECTIVE, LOCK, Call, Group, Recording

from ...ranks import RankSet
from ..evidence import location_of
from ..ledger import NOBODY, Entry, Order, Row, Stage, named_arguments

_BLOCKING_MESSAGE = re.compile(r"\b(send|recv)\(")


class Marked(NamedTuple):
    """A call, with what its source knows of it."""

    call: Call
    stage: Stage
    blocks: bool | None = False

    @property
    def order(self) -> Order:
        if self.call.kind == LOCK:
            return Order.BY_LOCK
        is_numbered = self.call.kind == COLLECTIVE and not self.call.alternative
        return Order.BY_NUMBER if is_numbered else Order.BY_CHANNEL


class Recordings:
    """The recordings of one source, indexed by group."""

    def __init__(
        self,
        by_rank: Mapping[int, Recording],
        finished: Stage,
        to_entry: Callable[[Marked], Entry],
        ended: RankSet = NOBODY,
    ) -> None:
        """`finished` is the stage of the calls in `Recording.recent`. The `ended` make no more."""
        self._ended = ended
        self.by_rank, self._finished, self._to_entry = by_rank, finished, to_entry
        self.groups: dict[str, dict[int, Group]] = {}
        for rank, recording in by_rank.items():
            for group in recording.groups:
                self.groups.setdefault(group.id, {})[rank] = group

    def rows(
        self, group: str, order: Order, members: RankSet, marked: Mapping[int, Sequence[Marked]]
    ) -> Iterator[Row]:
        """The rows of those `members` that have a recording. `marked` are the unfinished calls."""
        own = {
            rank: [one for one in marked.get(rank, ()) if one.call.group == group]
            for rank in members
            if rank in self.by_rank
        }
        if order is Order.BY_NUMBER:
            own = {r: [m for m in ms if m.call.kind == COLLECTIVE] for r, ms in own.items()}
            return self._collective_rows(group, own)
        return self._single_rows(group, order, own)

    def _collective_rows(self, group: str, own: Mapping[int, list[Marked]]) -> Iterator[Row]:
        counts, unused = self.groups[group], Group()
        blocked = [m.call.sequence for ms in own.values() for m in ms if m.blocks is not False]
        # While a member has yet to come, the earlier calls decide nothing. They are most calls.
        begun = (counts.get(rank, unused) for rank in own if rank not in self._ended)
        is_one_late = blocked and min(blocked) > min(
            (one.collectives for one in begun if not one.at_least), default=max(blocked)
        )
        alike: dict[tuple[object, ...], list[int]] = {}
        for rank, calls in own.items():
            count = counts.get(rank, unused)
            earlier = () if is_one_late else self.by_rank[rank].recent
            key = (
                (count.collectives, count.at_least, count.completed),
                *((_signature(m.call), m.stage, m.blocks, m.call.site.line) for m in calls),
                *(_signature(c) for c in earlier if c.group == group and c.kind == COLLECTIVE),
            )
            alike.setdefault(key, []).append(rank)
        for ranks in alike.values():
            oldest = max(ranks, key=lambda rank: [one.call.age_s for one in own[rank][:1]])
            calls = own[oldest]
            if not is_one_late:
                calls = calls + self._earlier(oldest, group, calls, Order.BY_NUMBER)
            yield self._row(
                RankSet(ranks), counts.get(oldest, unused), calls, min(blocked, default=0)
            )

    def _row(self, ranks: RankSet, count: Group, calls: list[Marked], awaited_number: int) -> Row:
        begun = [one for one in calls if one.stage is not Stage.MISSING]
        # A collective that is one of several alternatives is waited on as a message is.
        entries = [
            self._to_entry(m._replace(blocks=False) if m.call.alternative else m) for m in begun
        ]
        # The count that outlives a group's calls may be that of its messages. So it is believed
        # only if it puts the ranks just before the collective that the others wait in.
        if count.at_least and count.HasField("completed") and count.completed + 1 == awaited_number:
            return Row(ranks, begun=count.completed)
        return Row(ranks, entries, not count.at_least, count.collectives - len(calls) + len(begun))

    def _single_rows(
        self, group: str, order: Order, own: Mapping[int, list[Marked]]
    ) -> Iterator[Row]:
        """Peers differ from rank to rank, so each rank that bears on a wait has its own row."""
        waited = {
            (rank, one.call.peer if one.call.HasField("peer") else None)
            for rank, calls in own.items()
            for one in calls
            if one.order is order and one.blocks is not False
        }
        involved = {rank for pair in waited for rank in pair}
        is_for_all = order is Order.BY_LOCK or None in involved
        for rank, unfinished in own.items():
            if is_for_all or rank in involved:
                calls = [one for one in unfinished if one.order is order]
                if order is Order.BY_CHANNEL:
                    calls += self._earlier(rank, group, calls, order)
                recording, count = self.by_rank[rank], self.groups[group].get(rank, Group())
                yield Row(
                    RankSet.one(rank),
                    [self._to_entry(one) for one in calls],
                    order is Order.BY_LOCK or recording.counts_messages,
                    sent=count.sent,
                    received=count.received,
                    is_cut=any(c.omitted and c.blocking and not c.group for c in recording.open),
                )

    def _earlier(self, rank: int, group: str, marked: list[Marked], order: Order) -> list[Marked]:
        taken = {_identity(one.call) for one in marked}
        calls = (Marked(c, self._finished) for c in self.by_rank[rank].recent if c.group == group)
        return [m for m in calls if m.order is order and _identity(m.call) not in taken]


def blocking(marked: Mapping[int, Sequence[Marked]]) -> dict[tuple[str, Order], Call]:
    """Each ledger that has a wait, by group and order, with one of the calls that block in it."""
    waited = (one for calls in marked.values() for one in calls if one.blocks is not False)
    return {(one.call.group, one.order): one.call for one in waited}


def entry_of(marked: Marked) -> Entry:
    call = marked.call
    return Entry(
        call.name,
        call.age_s,
        marked.stage,
        marked.blocks,
        call.sequence,
        call.kind,
        named_arguments(call.arguments) if call.kind == COLLECTIVE else {},
        location_of([call.site]),
        call.peer if call.HasField("peer") else None,
        call.tag if call.HasField("tag") else None,
        call.omitted or 1,
        call.thread,
        call.alternative,
    )


def on_gpu(call: Call) -> bool:
    return call.arguments.device == "cuda"


def in_gpu_order(calls: Iterable[Call], is_working: bool) -> Iterator[Marked]:
    """Mark a rank's unfinished calls on its GPU.

    An NCCL call returns at once, and the rank waits later, on some line that uses a result. Ranks
    run ahead by different amounts, so neither that line nor the latest call says anything. What
    holds the rank is its oldest collective, and perhaps the messages before that.
    """
    queue = sorted(calls, key=lambda call: -call.age_s)
    holder: Call | None = None  # the first call that surely holds up those after it
    for call in queue:
        running = Stage.STARTED if call.started else Stage.RUNNING
        if is_working:  # it may leave work unfinished for long, as long as it does not need it
            yield Marked(call, running)
        elif holder and _launch(holder) != _launch(call):
            yield Marked(call, Stage.POSTED)
        elif _holds_up_the_rest(call, queue):
            holder = call
            yield Marked(call, running, True)
        else:  # an irecv is often posted early, and a small message leaves without its receiver
            is_alone = _launch(queue[0]) == _launch(queue[-1])
            yield Marked(call, running, is_alone or None)


def _holds_up_the_rest(call: Call, queue: Sequence[Call]) -> bool:
    """Only its line tells recv() from irecv(). A batch runs on the stream of its group."""
    if call.kind == COLLECTIVE or _BLOCKING_MESSAGE.search(source_line(call.site)):
        return True
    return _is_batch(call, queue) and all(other.group == call.group for other in queue)


def _is_batch(call: Call, queue: Sequence[Call]) -> bool:
    """A batch of one message looks like an irecv(), but its line may have launched larger ones."""
    alike = (one for one in queue if one is call or (call.site.file and one.site == call.site))
    launches = set(map(_launch, alike))
    return sum(_launch(other) in launches for other in queue) > len(launches)


def _launch(call: Call) -> tuple[object, ...]:
    """What the messages of one batch have in common."""
    return call.group, call.kind == COLLECTIVE, call.sequence


def _identity(call: Call) -> tuple[object, ...]:
    return call.kind, call.sequence, call.peer, call.tag


def _signature(call: Call) -> tuple[object, ...]:
    return call.sequence, call.name, call.arguments.SerializeToString(), call.alternative
