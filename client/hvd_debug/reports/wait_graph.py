"""Lays out who waits for whom: groups of alike ranks in one column, with arrows between them."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from ..ranks import RankSet, ranges
from ..verdict import Finding, Verdict, Waiting
from ..wording import in_order
from .plain import cut
from .rank_map import ROLES, Roles
from .short_names import ShortNames

MAX_GROUPS = 10
_MAX_WAITS = 200
_MAX_SPLIT = 256  # groups that are kept while they are being told apart
WIDTH, BOX_WIDTH, BOX_HEIGHT, _STEP = 440, 300, 52, 88
LEFT = (WIDTH - BOX_WIDTH) // 2


@dataclass(frozen=True)
class Group:
    """Ranks that wait, and are awaited, in just the same waits."""

    ranks: RankSet
    role: str
    waits: tuple[int, ...]  # indexes into the graph's waits
    awaited_in: tuple[int, ...]

    @property
    def title(self) -> str:
        text = ranges(self.ranks, most=3)
        if len(text) > 26:
            return f"Rank {self.ranks.first} and {len(self.ranks) - 1:,} more"
        return f"Rank{'s' * (len(self.ranks) > 1)} {text}"


@dataclass(frozen=True)
class Operation:
    name: str
    cells: list[float | str]  # for each group: seconds waited, "awaited" or ""


@dataclass(frozen=True)
class WaitGraph:
    waits: list[Waiting]
    groups: list[Group]
    is_partial: bool
    short_names: ShortNames

    @property
    def height(self) -> int:
        return self.top(len(self.groups) - 1) + BOX_HEIGHT + 2

    def top(self, row: int) -> int:
        return 2 + row * _STEP

    def caption(self, group: Group) -> str:
        """What the group waits on, or else its role, cut to fit its box."""
        names = in_order({name for index in group.waits for name in self.waits[index].operations})
        if not names:
            return ROLES[group.role].lower()
        more = f" +{len(names) - 1}" if len(names) > 1 else ""
        return f"in {cut(self.short_names.within(names[0][:1000]), 32)}{more}"

    def arrows(self) -> list[str]:
        """An SVG path from each group to each group that it waits for."""
        return [
            self._arrow(start, end)
            for start, waiter in enumerate(self.groups)
            for end, awaited in enumerate(self.groups)
            if set(waiter.waits) & set(awaited.awaited_in)
        ]

    def operations(self) -> list[Operation]:
        """The rank-by-operation table."""
        rows: dict[str, list[float | str]] = defaultdict(lambda: [""] * len(self.groups))
        for column, group in enumerate(self.groups):
            for index in group.awaited_in:
                for name in self.waits[index].operations:
                    rows[name][column] = "awaited"
            for index in group.waits:
                for name in self.waits[index].operations:
                    rows[name][column] = self.waits[index].seconds
        return [Operation(name, rows[name]) for name in in_order(rows)]

    def _arrow(self, start: int, end: int) -> str:
        if end == start + 1:
            return f"M{WIDTH // 2} {self.top(start) + BOX_HEIGHT}V{self.top(end) - 3}"
        # Downward arrows bow out to the right, and those that close a cycle to the left.
        side, edge = (1, LEFT + BOX_WIDTH) if end > start else (-1, LEFT)
        bow = edge + side * min(40 + 10 * abs(end - start), 88)
        leave = self.top(start) + BOX_HEIGHT // 2 + side * 10
        arrive = self.top(end) + BOX_HEIGHT // 2 - side * 10
        return f"M{edge} {leave}C{bow} {leave} {bow} {arrive} {edge + side * 3} {arrive}"


def wait_graph(verdict: Verdict, roles: Roles) -> WaitGraph:
    every_wait = verdict.waits or [wait for each in verdict.findings for wait in _implied(each)]
    waits = sorted(every_wait, key=lambda w: not roles.blamed & RankSet(w.waits_for))[:_MAX_WAITS]
    groups = _groups(waits, roles)
    groups.sort(key=lambda g: (list(ROLES).index(g.role), not g.awaited_in, g.ranks.first))
    is_partial = len(waits) < len(every_wait) or len(groups) > MAX_GROUPS
    return WaitGraph(
        waits, _in_waiting_order(groups[:MAX_GROUPS]), is_partial, ShortNames(verdict, 30)
    )


def _implied(finding: Finding) -> list[Waiting]:
    """The waits that a finding implies, for a verdict from a log, which lists none."""
    if finding.sides:
        return [Waiting(side.ranks, side.waits_for, side.operations, 0) for side in finding.sides]
    if finding.waiting_ranks and finding.kind not in ("mismatch", "diverged"):
        return [Waiting(finding.waiting_ranks, finding.ranks, finding.operations, 0)]
    return []


def _groups(waits: list[Waiting], roles: Roles) -> list[Group]:
    """Start with a group for each role, and split the groups by each wait in turn."""
    sides = [(RankSet(wait.ranks), RankSet(wait.waits_for)) for wait in waits]
    involved = RankSet.union(waiting | awaited for waiting, awaited in sides)
    groups = [Group(ranks & involved, role, (), ()) for role, ranks in roles.ranks.items()]
    groups.append(Group(involved - roles.everyone, "unseen", (), ()))
    for index, (waiting, awaited) in enumerate(sides):
        groups = [
            Group(ranks, group.role, group.waits + its, group.awaited_in + awaited_in)
            for group in groups
            for part, its in ((group.ranks & waiting, (index,)), (group.ranks - waiting, ()))
            for ranks, awaited_in in ((part & awaited, (index,)), (part - awaited, ()))
            if ranks
        ][:_MAX_SPLIT]
    return [group for group in groups if group.ranks]


def _in_waiting_order(groups: list[Group]) -> list[Group]:
    """Each group above those that it waits for, as far as cycles allow."""
    finished: list[Group] = []
    seen: set[int] = set()

    def visit(group: Group) -> None:
        if id(group) not in seen:
            seen.add(id(group))
            for awaited in groups:
                if set(group.waits) & set(awaited.awaited_in):
                    visit(awaited)
            finished.append(group)

    for group in groups:
        visit(group)
    return finished[::-1]
