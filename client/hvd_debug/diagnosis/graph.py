"""The wait-for graph. Its sinks and cycles are the causes of a hang."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from ..ranks import RankSet, grouped
from ..verdict import Confidence
from .ledger import NOBODY, Entry, Ledger, Order


@dataclass(frozen=True, eq=False)
class Wait:
    """Ranks that are blocked on the same operations, for the same other ranks."""

    ledger: Ledger
    entry: Entry  # what they are blocked on, with the age of the oldest of them
    ranks: RankSet
    awaited: RankSet  # seen not to have done their part; empty if nobody is
    members: RankSet  # all who take part
    unsure: RankSet = NOBODY  # members of whom we cannot tell
    names: tuple[str, ...] = ()  # of all the operations, if there are several
    any_of: bool = False  # one of the awaited is enough
    limit: Confidence = "certain"  # lower if the awaited ranks were inferred, and not counted
    disagrees: bool = False  # the awaited ranks have made another call under the same number
    moved_on: bool = False  # the call has returned on some of the ranks, so their stacks mislead
    further: RankSet = NOBODY  # members whose GPUs have got further in this operation

    @property
    def operations(self) -> tuple[str, ...]:
        return self.names or ((self.entry.name,) if self.entry.name else ())

    @property
    def age_s(self) -> float:
        return self.entry.age_s

    @property
    def is_tentative(self) -> bool:
        """Whether the ranks may be blocked elsewhere, so that a cycle through it is unproven."""
        return self.entry.blocks is None

    @property
    def is_grouped(self) -> bool:
        return self.ledger.order is not Order.UNGROUPED


def ranks_of(waits: Iterable[Wait]) -> RankSet:
    return RankSet.union(wait.ranks for wait in waits)


class WaitGraph:
    def __init__(self, waits: Iterable[Wait]) -> None:
        self.waits = sorted(waits, key=lambda wait: (wait.ranks.first, wait.operations))
        self.waiting = ranks_of(self.waits)
        self.awaited = RankSet.union(wait.awaited for wait in self.waits)
        self.sinks = self.awaited - self.waiting  # others wait for them, and they for no one
        self._by_rank: dict[int, tuple[Wait, ...]] = {}
        for wait in self.waits:
            for rank in wait.ranks:
                self._by_rank[rank] = (*self.of(rank), wait)

    def of(self, rank: int) -> tuple[Wait, ...]:
        return self._by_rank.get(rank, ())

    def on(self, ranks: RankSet) -> list[Wait]:
        return [wait for wait in self.waits if wait.awaited & ranks] if ranks else []

    def held_up_by(self, ranks: RankSet) -> RankSet:
        """Those that wait for these ranks, directly or through others."""
        reached = ranks
        for members, awaited in self._components:
            if awaited & reached:
                reached |= members
        reached |= ranks_of(self.on(reached))
        # An operation that all have enqueued does not end while one of them is held up before it.
        shared = (wait.ranks for wait in self.waits if not wait.awaited and wait.ranks & reached)
        return RankSet.union([reached, *shared]) - ranks

    def only_on(self, ranks: RankSet) -> set[Wait]:
        """The waits that nobody else holds up, directly or through other ranks."""
        if ranks:
            ranks |= self.held_up_by(ranks) - RankSet.union(self.cycles())
        return {wait for wait in self.on(ranks) if wait.any_of or wait.awaited <= ranks}

    def cycles(self) -> Iterator[RankSet]:
        """Ranks that wait for each other, whatever the ranks outside the cycle do."""
        for members, awaited in self._components:
            if awaited & members and all(
                wait.awaited <= members if wait.any_of else wait.awaited & members
                for wait in {wait for rank in members for wait in self.of(rank)}
            ):
                yield members

    def surest_cycles(self) -> Iterator[dict[tuple[Wait, ...], RankSet]]:
        """Yield each cycle as its sides: the ranks that have the same waits, with those waits.

        A disagreement is a cycle by itself, whatever else its ranks have gone on to wait for. A
        cycle that stands without the tentative waits is given without them.
        """
        sure = [wait for wait in self.waits if not wait.is_tentative]
        parts = [[wait for wait in self.waits if wait.disagrees], sure]
        seen = NOBODY
        for graph in [*(WaitGraph(one) for one in parts if 0 < len(one) < len(self.waits)), self]:
            for members in graph.cycles():
                if not members & seen:
                    seen |= members
                    yield grouped(members, graph.of)

    @cached_property
    def _components(self) -> list[tuple[RankSet, RankSet]]:
        """The strongly connected components of the ranks in mid-chain, with whom each awaits.

        Each comes after those that it waits for. This is the path-based algorithm on sets, so a
        collective among n ranks costs n steps and not n * n edges.
        """
        finished: list[tuple[RankSet, RankSet]] = []
        path: list[tuple[RankSet, RankSet]] = []
        unvisited, on_path = self.waiting & self.awaited, NOBODY
        while path or unvisited:
            members, awaited = path[-1] if path else (NOBODY, unvisited)
            if awaited & (on_path - members):
                path.pop()
                path[-1] = (path[-1][0] | members, path[-1][1] | awaited)
            elif ahead := awaited & unvisited:
                rank = RankSet.one(ahead.first)
                path.append((rank, RankSet.union(w.awaited for w in self.of(ahead.first))))
                unvisited, on_path = unvisited - rank, on_path | rank
            else:
                finished.append(path.pop())
                on_path -= members
        return finished
