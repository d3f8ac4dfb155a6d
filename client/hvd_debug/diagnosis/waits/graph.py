"""The wait-for graph. Its sinks and cycles are the causes of a hang."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from hvd_debug_proto.output_pb2 import Stall
from hvd_debug_proto.report_pb2 import COLLECTIVE, Arguments, CallKind

from ...ranks import RankSet
from ...verdict import Confidence, Location

NOBODY = RankSet()


@dataclass(frozen=True, eq=False)
class Wait:
    """Ranks that are blocked on the same operations, for the same other ranks."""

    ranks: RankSet
    awaited: RankSet  # seen not to have done their part; empty if all have
    members: RankSet  # all who take part
    operations: tuple[str, ...]
    age_s: float
    library: str
    group: str = ""  # empty where there is no group data
    kind: CallKind.ValueType = COLLECTIVE
    unsure: RankSet = NOBODY  # members of whom we cannot tell
    any_of: bool = False  # one of the awaited is enough
    confidence: Confidence = "certain"
    arguments: dict[str, str] = field(default_factory=dict)
    site: Location | None = None  # where it was submitted, if the stack does not show that
    moved_on: bool = False  # the call has returned on some of the ranks, so their stacks mislead
    number: int = 0  # of a collective in its group; 0 where it is not counted
    on_gpu: bool = False  # it is the ranks' GPUs that wait, whatever their threads do
    further: RankSet = NOBODY  # members whose GPUs have got further in this operation
    tentative: bool = False  # the ranks may be blocked elsewhere, so a cycle through it is unproven
    stall: Stall | None = None  # the message in the job's output that it comes from


class WaitGraph:
    def __init__(self, waits: Iterable[Wait]) -> None:
        self.waits = sorted(waits, key=lambda wait: (wait.ranks.first, wait.operations))
        self.waiting = RankSet.union(wait.ranks for wait in self.waits)
        self.awaited = RankSet.union(wait.awaited for wait in self.waits)
        self._by_rank: dict[int, list[Wait]] = {}
        for wait in self.waits:
            for rank in wait.ranks:
                self._by_rank.setdefault(rank, []).append(wait)

    @property
    def sinks(self) -> RankSet:
        """Ranks that others wait for, and that wait for no one."""
        return self.awaited - self.waiting

    def of(self, rank: int) -> list[Wait]:
        return self._by_rank.get(rank, [])

    def on(self, ranks: RankSet) -> list[Wait]:
        return [wait for wait in self.waits if wait.awaited & ranks]

    def held_up_by(self, ranks: RankSet) -> RankSet:
        """Those that wait for these ranks, directly or through others."""
        reached = ranks
        for members, awaited in self._components:
            if awaited & reached:
                reached |= members
        return RankSet.union([reached, *(wait.ranks for wait in self.on(reached))]) - ranks

    def cycles(self) -> Iterator[RankSet]:
        """Ranks that wait for each other, whatever the ranks outside the cycle do."""
        for members, awaited in self._components:
            if awaited & members and all(
                wait.awaited <= members if wait.any_of else wait.awaited & members
                for wait in {wait for rank in members for wait in self.of(rank)}
            ):
                yield members

    def surest_cycles(self) -> Iterator[list[tuple[RankSet, tuple[Wait, ...]]]]:
        """Yield each cycle as its sides: the ranks that have the same waits, with those waits.

        A cycle that stands without the tentative waits is given without them.
        """
        sure = [wait for wait in self.waits if not wait.tentative]
        seen = NOBODY
        for graph in [WaitGraph(sure), self] if len(sure) < len(self.waits) else [self]:
            for members in graph.cycles():
                if not members & seen:
                    seen |= members
                    sides: dict[tuple[Wait, ...], list[int]] = {}
                    for rank in members:
                        sides.setdefault(tuple(graph.of(rank)), []).append(rank)
                    yield [(RankSet(ranks), waits) for waits, ranks in sides.items()]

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


def named_arguments(arguments: Arguments) -> dict[str, str]:
    return {field.name: str(value) for field, value in arguments.ListFields()}
