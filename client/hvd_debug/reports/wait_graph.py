"""Lays out who waits for whom: boxes of alike ranks in one column, with arrows between them."""

from __future__ import annotations

from itertools import chain, product

from ..ranks import RankSet, named, ranges
from ..verdict import Verdict, Waiting
from ..wording import in_order
from .roles import ROLES, Roles
from .short_names import ShortNames

MAX_WAITS = 256  # that are told apart, and that a verdict lists
_MAX_BOXES = 10
_BOX_HEIGHT, _STEP = 52, 84  # in pixels, as report.css has them


def all_waits(verdict: Verdict) -> list[Waiting]:
    """The verdict's waits, and those that only its findings give, as in a very long cycle."""
    listed = RankSet.union(RankSet(wait.ranks) for wait in verdict.waits)
    sides = (side for finding in verdict.findings for side in finding.sides)
    waits = verdict.waits + [
        Waiting(side.ranks, side.waits_for, side.operations, 0)
        for side in sides
        if RankSet(side.ranks) - listed
    ]
    return waits or [
        Waiting(finding.waiting_ranks, finding.ranks, finding.operations, 0)
        for finding in verdict.findings
        if finding.waiting_ranks and finding.kind not in ("mismatch", "diverged")
    ]


class WaitGraph:
    """A box has the ranks of one role that wait, and are awaited, in just the same waits.

    The ranks for which there is no room share the box `folded`, so that a cycle stays closed.
    """

    def __init__(self, verdict: Verdict, roles: Roles) -> None:
        self._roles, self._names = roles, ShortNames(verdict, 24)
        # A straggler is awaited step after step, whoever happened to wait at the snapshot.
        self.waits = [
            Waiting(list(RankSet(slow.peers) - RankSet(slow.ranks)), slow.ranks, [], 0)
            for slow in verdict.stragglers
            if slow.kind != "turns"
        ] or all_waits(verdict)
        self._sides = [(RankSet(w.ranks), RankSet(w.waits_for)) for w in self.waits[:MAX_WAITS]]
        further = self.waits[MAX_WAITS:]
        self.folded = RankSet(rank for wait in further for rank in wait.ranks)
        self._sides.append((self.folded, RankSet(r for wait in further for r in wait.waits_for)))
        self.boxes = self._in_waiting_order(self._nearest_a_cause())
        self.arrows = [
            _arrow(start, end)
            for (start, waiter), (end, awaited) in product(enumerate(self.boxes), repeat=2)
            if self._awaited_by(waiter) & awaited and not waiter == awaited == self.folded
        ]

    def role(self, box: RankSet) -> str:
        return self._roles.shared_by(box) or ("unknown" if box == self.folded else "unseen")

    def title(self, box: RankSet) -> str:
        is_long = len(ranges(box, most=3)) > 16
        return f"Rank {box.first} and {len(box) - 1:,} more" if is_long else named(box).capitalize()

    def caption(self, box: RankSet) -> str:
        """What its ranks wait on, or else their role."""
        if box == self.folded:
            return "several groups"
        waits = [wait for wait, (waiting, _) in zip(self.waits, self._sides) if waiting & box]
        if not (names := in_order({name for wait in waits for name in wait.operations})):
            return "held up" if waits else ROLES[self.role(box)].lower()
        more = f" +{len(names) - 1}" if len(names) > 1 else ""
        return f"in {self._names.within(names[0][:1000])}{more}"

    def _awaited_by(self, ranks: RankSet) -> RankSet:
        return RankSet.union(awaited for waiting, awaited in self._sides if waiting & ranks)

    def _nearest_a_cause(self) -> list[RankSet]:
        """Takes boxes while there is room: the causes first, and each next to an earlier one."""
        boxes: list[RankSet] = []
        left, near = RankSet.union(chain(*self._sides)) - self.folded, RankSet()
        while left:
            candidates = left & self._roles.blamed or left
            box, rank = left, (candidates & near or candidates).first
            for ranks in chain(self._roles.ranks.values(), *self._sides):
                box = box & ranks if rank in ranks else box - ranks
            if len(boxes) == _MAX_BOXES - 1 and (self.folded or box != left):
                break
            boxes.append(box)
            left -= box
            near |= RankSet.union(a | b for a, b in self._sides if (a | b) & box)
        self.folded |= left
        boxes.sort(key=lambda box: (list(ROLES).index(self.role(box)), box.first))
        return [*boxes, self.folded] if self.folded else boxes

    def _in_waiting_order(self, boxes: list[RankSet]) -> list[RankSet]:
        """Each box above those that it waits for, as far as cycles allow."""
        finished: list[RankSet] = []
        seen: set[RankSet] = set()

        def visit(ranks: RankSet) -> None:
            for box in boxes:
                if box & ranks and box not in seen:
                    seen.add(box)
                    visit(self._awaited_by(box))
                    finished.append(box)

        visit(RankSet.union(boxes))
        return finished[::-1]


def _arrow(start: int, end: int) -> tuple[str, str]:
    """Where its x is 0, and an SVG path."""
    if end == start + 1:
        return "50%", f"M0 {start * _STEP + _BOX_HEIGHT}V{end * _STEP - 3}"
    # Downward arrows bow out to the right, and those that close a cycle to the left.
    side, edge = (1, "100%") if end > start else (-1, "0")
    bow = side * min(24 + 4 * abs(end - start), 44)
    leave = start * _STEP + _BOX_HEIGHT // 2 + side * 10
    arrive = end * _STEP + _BOX_HEIGHT // 2 - side * 10
    return edge, f"M0 {leave}C{bow} {leave} {bow} {arrive} {side * 3} {arrive}"
