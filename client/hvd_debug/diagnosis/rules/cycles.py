"""Findings about ranks that wait for each other: `diverged`, `mismatch` and `deadlock`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from hvd_debug_proto.report_pb2 import COLLECTIVE, STARTUP

from ...ranks import RankSet, named, verb
from ...verdict import Confidence, Finding, Kind, Location, Side
from ...wording import some
from .. import advice
from ..analysis import Analysis
from ..threads import main_location, main_stack
from ..waits.graph import Wait
from ..waits.horovod import JOIN
from ..wording import operations_of, weakest, who

_OPERATION_TYPE = re.compile(
    r"Horovod(?:Grouped)?([A-Z][a-z]+)|^(?:grouped_)?(\w+?)\."  # TensorFlow's names; PyTorch's
)
_SIDES_SHOWN = 6


@dataclass(frozen=True)
class _Side:
    """Ranks that have just the same waits."""

    ranks: RankSet
    waits: tuple[Wait, ...]
    location: Location | None

    @property
    def awaited(self) -> RankSet:
        return RankSet.union(wait.awaited for wait in self.waits)

    def describe(self) -> Side:
        return Side(
            list(self.ranks),
            operations_of(self.waits),
            self.location,
            self.waits[0].arguments if len(self.waits) == 1 else {},
            list(self.awaited) if len(self.awaited) <= 64 else [],
        )


def cycles(analysis: Analysis) -> Iterator[Finding]:
    for members in analysis.graph.cycles():
        sides = _sides(analysis, members)
        waits = [wait for side in sides for wait in side.waits]
        # A side that has only just come to wait may still be served.
        if not any(wait in analysis.stalled for wait in waits):
            continue
        # A rank in hvd.join() has done nothing wrong, whatever the others disagree on.
        sides = [side for side in sides if operations_of(side.waits) != [JOIN]] or sides
        if _is_deadlock(sides):
            yield _deadlock(analysis, sides)
        else:
            yield from _disagreements(analysis, sides)


def _sides(analysis: Analysis, members: RankSet) -> list[_Side]:
    alike: dict[tuple[Wait, ...], list[int]] = {}
    for rank in members:
        alike.setdefault(tuple(analysis.graph.of(rank)), []).append(rank)
    return [
        _Side(RankSet(ranks), waits, _location(analysis, ranks[0], waits[0]))
        for waits, ranks in alike.items()
    ]


def _location(analysis: Analysis, rank: int, wait: Wait) -> Location | None:
    """Where the operation was submitted, which for a request is not where it is waited on."""
    return wait.site or (None if wait.moved_on else main_location(analysis.evidence, rank))


def _is_deadlock(sides: list[_Side]) -> bool:
    """A cycle through point-to-point calls or across groups."""
    waits = [wait for side in sides for wait in side.waits]
    collective = [wait.kind in (COLLECTIVE, STARTUP) for wait in waits]
    if not any(wait.group for wait in waits):  # stacks alone do not say whom a recv awaits
        return not any(collective)
    if not all(collective) or len({wait.members for wait in waits}) > 1 or len(sides) == 1:
        return True
    across_groups = len({w.group for w in waits}) > 1 and len({w.library for w in waits}) == 1
    return across_groups and len({len(side.ranks) for side in sides}) == 1


def _deadlock(analysis: Analysis, sides: list[_Side]) -> Finding:
    # Everyone is in a cycle with a rank that would take a message from anyone.
    receivers = [side for side in sides if any(wait.any_of for wait in side.waits)]
    ranks = RankSet.union(side.ranks for side in receivers or sides)
    ordered = _around_the_cycle(sides)
    path = [named(side.ranks) for side in ordered[:_SIDES_SHOWN]]
    path += ["…"] if len(ordered) > _SIDES_SHOWN else []
    summary = f"{named(ranks)} {verb(ranks, 'is', 'are')} in a deadlock"
    if len(ordered) > 1:
        summary += ": " + " → ".join([*path, path[0]])
    return _finding(analysis, "deadlock", receivers or ordered, ordered, summary, "certain")


def _around_the_cycle(sides: list[_Side]) -> list[_Side]:
    by_rank = {rank: side for side in sides for rank in side.ranks}
    left = RankSet(by_rank)
    ordered: list[_Side] = []
    while left:
        ahead = ordered[-1].awaited & left if ordered else left
        ordered.append(by_rank[(ahead or left).first])
        left -= ordered[-1].ranks
    return ordered


def _disagreements(analysis: Analysis, sides: list[_Side]) -> Iterator[Finding]:
    """The smaller sides are named; on a tie, all of them."""
    evidence = analysis.evidence
    sides = sorted(sides, key=lambda side: -len(side.ranks))
    largest, lead = sides[0], len(sides[0].ranks) - len(sides[1].ranks)
    unsure = RankSet.union(wait.unsure for side in sides for wait in side.waits)

    def kind_of(side: _Side) -> Kind:
        return "mismatch" if _same_call(analysis, side, largest) else "diverged"

    if lead <= len(unsure):
        kind = min(map(kind_of, sides))  # "diverged", unless every side is a mismatch
        ranks = RankSet.union(side.ranks for side in sides)
        summary = f"{named(ranks)} wait for each other in {len(sides)} different operations"
        if unsure:
            summary += (
                f"; which side is the smaller depends on {named(unsure)}, which we cannot see"
            )
        yield _finding(analysis, kind, [] if unsure else sides, sides, summary, "likely")
        return
    alike: dict[tuple[Kind, Location | None], list[_Side]] = {}
    for side in sides[1:]:
        alike.setdefault((kind_of(side), side.location), []).append(side)
    for (kind, _), astray in alike.items():
        ranks = RankSet.union(side.ranks for side in astray)
        theirs, usual = astray[0].describe(), largest.describe()
        summary = (
            f"{who(evidence, ranks)} {verb(ranks, 'waits', 'wait')} in {_call(theirs, usual)}, "
            f"but {named(largest.ranks)} in {_call(usual, theirs)}"
        )
        yield _finding(analysis, kind, astray, [*astray, largest], summary, "certain")


def _call(side: Side, other: Side) -> str:
    names = [name for name in side.operations if name not in other.operations] or side.operations
    if side.operations == other.operations and side.arguments != other.arguments:
        differing = [f"{k} {v}" for k, v in side.arguments.items() if other.arguments.get(k) != v]
        return f"{some(names)} with {', '.join(differing)}"
    return some(names)


def _same_call(analysis: Analysis, one: _Side, other: _Side) -> bool:
    """The same type of operation, reached through the same lines of the user's code."""

    moved_on = any(wait.moved_on for wait in (*one.waits, *other.waits))

    def call(side: _Side) -> tuple[object, ...]:
        frames = main_stack(analysis.evidence, side.ranks.first)
        lines = [(frame.file, frame.line) for frame in frames if frame.own and not moved_on]
        sites = {wait.site for wait in side.waits}
        return {_type_of(name) for name in operations_of(side.waits)}, lines, sites

    if one.location is None and other.location is None:
        return _differ_in_arguments_or_counter(one.describe(), other.describe())
    return call(one) == call(other)


def _differ_in_arguments_or_counter(one: Side, other: Side) -> bool:
    if one.operations == other.operations:
        return one.arguments != other.arguments
    names = one.operations + other.operations
    return all(".noname." in name for name in names) and len(set(map(_type_of, names))) == 1


def _type_of(operation: str) -> str:
    found = _OPERATION_TYPE.search(operation)
    return (found[1] or found[2] if found else operation).lower()


def _finding(
    analysis: Analysis,
    kind: Kind,
    named_sides: list[_Side],
    all_sides: list[_Side],
    summary: str,
    confidence: Confidence,
) -> Finding:
    ranks = RankSet.union(side.ranks for side in named_sides)
    waits = [wait for side in all_sides for wait in side.waits]
    described = [side.describe() for side in all_sides]
    from_stacks = not all(wait.group for wait in waits)
    return Finding(
        kind=kind,
        ranks=list(ranks),
        waiting_ranks=list(analysis.graph.held_up_by(ranks) if ranks else analysis.graph.waiting),
        operations=operations_of(w for side in named_sides or all_sides for w in side.waits),
        confidence=weakest(
            "likely" if from_stacks else "certain",
            confidence,
            *("possible" if w.tentative else w.confidence for w in waits),
        ),
        summary=summary,
        location=named_sides[0].location if named_sides else None,
        evidence=[_side_in_words(side) for side in described[:_SIDES_SHOWN]],
        advice=advice.for_cycle(kind, described),
        sides=described,
    )


def _side_in_words(side: Side) -> str:
    text = f"{named(side.ranks)}: {some(side.operations)}"
    if side.arguments:
        text += " (" + ", ".join(f"{name} {value}" for name, value in side.arguments.items()) + ")"
    return text + (f" at {side.location.file}:{side.location.line}" if side.location else "")
