"""Compares the two sides of a finding, branch by branch, to find where and why they parted."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from hvd_debug_proto.frames import file_and_function, function_name, source_line
from hvd_debug_proto.report_pb2 import Branch, Ending, Frame, ThreadValues
from hvd_debug_proto.report_pb2 import Value as Reading

from ...ranks import RankSet
from ...verdict import Finding, Location, Value
from ..evidence import Evidence
from ..ranks.threads import explaining_thread, loop_thread

_MOST = 8
_MOST_ALONE = 5
# These differ in a healthy job too, but on two ranks no value shows that. So the name hides them.
_ALWAYS_DIFFERS = re.compile(r"(?i)(^|[._'])(rank|seed|pid)s?(_?id)?('\])?$")
_OUTSIDE, _INSIDE, _IN_ELSE = range(3)


@dataclass(frozen=True)
class Party:
    """The ranks of one side, with the stack of the first and the values of those that were read."""

    ranks: Sequence[int]
    frames: Sequence[Frame]
    read: dict[int, ThreadValues]
    operations: Sequence[str] = ()
    call: Location | None = None

    @cached_property
    def lines(self) -> dict[tuple[str, str], int]:
        """Its line in each function. A rank may have gone on from its call, as on a GPU."""
        lines = {(frame.file, function_name(frame)): frame.line for frame in self.frames}
        if self.call:
            lines[self.call.file, self.call.function.rpartition(".")[2]] = self.call.line
        return lines

    @property
    def handled(self) -> Ending | None:
        """The error that each rank of the side is handling, as the first has it."""
        errors = [one.handled for one in self.read.values()]
        return errors[0] if errors and all(error.exception for error in errors) else None

    def is_in(self, pattern: str) -> Frame | None:
        """Its innermost frame whose `file:function` has this pattern."""
        return next(
            (f for f in self.frames[::-1] if re.search(pattern, file_and_function(f))), None
        )

    def arm_of(self, branch: Branch) -> int:
        line = self.lines.get((branch.site.file, branch.site.function), 0)
        if not branch.first_line <= line <= branch.last_line:
            return _OUTSIDE
        return _IN_ELSE if 0 < branch.else_line <= line and not branch.exit else _INSIDE


class _Variable(NamedTuple):
    """An expression, with its value on each rank of the two sides."""

    expression: str
    ours: dict[int, str]
    theirs: dict[int, str]

    @property
    def is_own_number(self) -> bool:
        is_equal = all(value == str(rank) for rank, value in (self.ours | self.theirs).items())
        return is_equal and "len(" not in self.expression

    @property
    def is_alike_within_sides(self) -> bool:
        return all(len(set(side.values())) == 1 for side in (self.ours, self.theirs))

    def tells(self, is_decisive: bool) -> bool:
        """`is_decisive` says that the test which uses it comes out differently on the sides."""
        sides = set(self.ours.values()), set(self.theirs.values())
        count = len(self.ours | self.theirs)
        if self.is_own_number or _ALWAYS_DIFFERS.search(self.expression) or sides[0] & sides[1]:
            return False
        if is_decisive or (self.is_alike_within_sides and count > 2):
            return True
        # Any two ranks differ in a loss or a time, so those tell nothing unless one is no number.
        has_fractions = [any(map(_is_fraction, side)) for side in sides]
        if any(has_fractions):
            return not all(has_fractions)
        # A side of one rank is alike by itself. So is one that has nothing, where others have some.
        return count == 2 or any(side <= {"0", "None"} for side in sides)


@dataclass(frozen=True)
class Fork:
    """One branch, as each rank of the two sides has it."""

    ours: dict[int, Branch]
    theirs: dict[int, Branch]
    branch: Branch
    arms: tuple[int, int]  # where each side is in it

    @property
    def location(self) -> Location:
        site = self.branch.site
        return Location(site.file, site.line, site.function, source_line(site))

    @property
    def separates(self) -> bool:
        return self.arms[0] != self.arms[1]

    @property
    def outcomes_differ(self) -> bool | None:
        """None unless every rank's is known."""
        sides = (self.ours.values(), self.theirs.values())
        if not all(side and all(one.HasField("outcome") for one in side) for side in sides):
            return None
        ours, theirs = ({one.outcome for one in side} for side in sides)
        return ours.isdisjoint(theirs)

    @property
    def uses_own_number(self) -> bool:
        """Whether one of its values is the rank's number, on every rank that has it."""
        return any(one.is_own_number for one in self._variables(Reading.OPERAND))

    @property
    def may_skip_a_call(self) -> bool:
        """Whether it has a way round a side's call, which ranks are not seen to take alike."""
        kind, exit = self.branch.kind, self.branch.exit
        if kind != Branch.IF or not (self.separates or exit):
            return kind == Branch.EXCEPT
        if any(one.is_open for one in (self.ours | self.theirs).values()) or self.outcomes_differ:
            return True
        return self.outcomes_differ is None and not exit and self.uses_own_number

    @cached_property
    def operands(self) -> list[Value]:
        """The values of its test, its bound or its arguments that tell the sides apart."""
        if (is_decisive := self.outcomes_differ) is False:
            return []
        compared = (one for one in self._variables(Reading.OPERAND) if one.ours and one.theirs)
        return [self._value(one) for one in compared if one.tells(bool(is_decisive))]

    @cached_property
    def counters(self) -> list[Value]:
        """Its counts of turns, whether they differ or not."""
        return [self._value(v) for v in self._variables(Reading.COUNTER) if v.is_alike_within_sides]

    def alone(self, role: int) -> Iterator[Value]:
        """The values of the first rank that has this branch."""
        for rank, branch in islice((self.ours or self.theirs).items(), 1):
            for name, value in _shown(branch, role).items():
                if not _ALWAYS_DIFFERS.search(name):
                    yield Value(name, value, [rank], self.location)

    def _variables(self, role: int) -> Iterator[_Variable]:
        """Those that were read on every rank that has this branch."""
        shown = {rank: _shown(one, role) for rank, one in (self.ours | self.theirs).items()}
        for name in _shown(self.branch, role):
            if all(name in values for values in shown.values()):
                ours, theirs = ({r: shown[r][name] for r in s} for s in (self.ours, self.theirs))
                yield _Variable(name, ours, theirs)

    def _value(self, variable: _Variable) -> Value:
        name, ours, theirs = variable
        value, others = (" or ".join(dict.fromkeys(side.values())) for side in (ours, theirs))
        return Value(name, value, sorted(ours), self.location, others, sorted(theirs))


class Parting:
    """`ours` is the side that the finding names first. A late rank's others are its waiters."""

    def __init__(self, evidence: Evidence, finding: Finding) -> None:
        self.evidence, self.finding = evidence, finding
        self.parties = [
            _party(evidence, side.ranks, side.operations, side.location)
            for side in finding.sides[:8]
        ] or [
            _party(evidence, finding.ranks, is_late=True),
            _party(evidence, finding.waiting_ranks),
        ]
        self.ours = next(
            (p for p in self.parties if p.ranks[:1] == finding.ranks[:1]), self.parties[0]
        )
        others = [party for party in self.parties if party is not self.ours]
        self.theirs = max(others, key=lambda party: len(party.ranks), default=Party([], [], {}))

    @cached_property
    def forks(self) -> list[Fork]:
        """The branches that lead to either side's line, innermost first."""
        found: dict[tuple[object, ...], tuple[dict[int, Branch], dict[int, Branch]]] = {}
        for index, party in enumerate((self.ours, self.theirs)):
            for rank, read in party.read.items():
                for one in read.branches:
                    key = (one.site.file, one.site.line, one.kind)
                    found.setdefault(key, ({}, {}))[index].setdefault(rank, one)
        forks = []
        for ours, theirs in found.values():
            branch = next(iter((ours or theirs).values()))
            arms = (self.ours.arm_of(branch), self.theirs.arm_of(branch))
            # Both sides took the same arm, and nothing there lets a rank go another way.
            is_passed = branch.kind == Branch.IF and arms[0] == arms[1] and not branch.exit
            if any(arms) and not is_passed:
                forks.append(Fork(ours, theirs, branch, arms))
        return sorted(forks, key=self._depth)

    @property
    def turn_is_the_same(self) -> bool:
        """Whether both sides are in one loop, and are seen to be in the same turn of it."""
        loops = [f for f in self.forks if f.branch.kind == Branch.LOOP and self._is_shared(f)]
        if not (loops and loops[0].counters) or any(fork.separates for fork in loops):
            return False
        return all(one.value == one.others_value for fork in loops for one in fork.counters)

    def is_in_a_later_round(self, loop: Fork) -> bool:
        """Whether the only side in this loop has begun it anew, in a later turn of one around it.

        The other side has then made all of its turns, so the loop does not tell the two apart.
        """
        around = (f for f in self.forks[self.forks.index(loop) + 1 :] if not f.separates)
        for one in reversed([one for fork in around for one in fork.counters[:1]]):
            if one.value != one.others_value:
                turns = [one.value, one.others_value or ""]
                inside, outside = turns if loop.arms[0] else turns[::-1]
                is_later = inside.isdecimal() and outside.isdecimal() and int(inside) > int(outside)
                return loop.separates and is_later
        return False

    def differing(self, fork: Fork) -> list[Value]:
        """Its operands, but for the counters of loops, which differ as a result of parting."""
        counted = {one.expression for other in self.forks for one in other.counters}
        return [one for one in fork.operands if one.expression not in counted]

    def values(self) -> list[Value]:
        if not self.finding.sides or not self.theirs.read:
            return self._of_one_side()
        forks = sorted(
            self.forks, key=lambda f: (f.branch.kind == Branch.CALL, not f.outcomes_differ)
        )
        counters = [c for f in self.forks if not self.is_in_a_later_round(f) for c in f.counters]
        values = [one for fork in forks for one in self.differing(fork)]
        # The other side has left the function with this test, or has never entered it.
        entered = (f for f in reversed(self.forks) if f.branch.outcome and not self._is_shared(f))
        uncompared = (f for f in entered if f.outcomes_differ is None and not f.branch.exit)
        tests = (f for f in uncompared if f.arms[0] == _INSIDE)
        if not values and (test := next(tests, None)):
            values += islice(test.alone(Reading.OPERAND), 2)
        values += [one for one in counters if one.value != one.others_value]
        return _distinct(values)[:_MOST]

    def _of_one_side(self) -> list[Value]:
        """Where the rank is in its work: its loops' counters, and the arguments of its call."""
        forks = [fork for fork in self.forks if fork.ours and fork.arms[0]]
        tests = [fork for fork in forks if fork.outcomes_differ and fork.separates]
        values = [one for fork in forks for one in fork.alone(Reading.COUNTER)][:2]
        if self.finding.activity != "moving":
            calls = [fork for fork in forks if fork.branch.kind == Branch.CALL][:2]
            polls = [f for f in forks[:2] if f.branch.kind == Branch.LOOP]
            values += [one for fork in calls + polls for one in fork.alone(Reading.OPERAND)]
            values += [one for fork in forks for one in fork.alone(Reading.ITEM)]
        told = [one for fork in tests for one in fork.operands][:2]
        return _distinct(told + _distinct(values)[:_MOST_ALONE])

    def _is_shared(self, fork: Fork) -> bool:
        """Whether both sides are in its function."""
        key = (fork.branch.site.file, fork.branch.site.function)
        return key in self.ours.lines and key in self.theirs.lines

    def _depth(self, fork: Fork) -> tuple[int, int]:
        site, span = fork.branch.site, fork.branch.last_line - fork.branch.first_line
        places = (list(party.lines) for party in (self.ours, self.theirs))
        key = (site.file, site.function)
        return -max(stack.index(key) for stack in places if key in stack), span


def _party(
    evidence: Evidence,
    ranks: Sequence[int],
    operations: Sequence[str] = (),
    call: Location | None = None,
    *,
    is_late: bool = False,
) -> Party:
    thread_of = explaining_thread if is_late else loop_thread
    having = list(evidence.having("values") & RankSet(ranks))
    views = {rank: view for rank in having or ranks[:1] if (view := thread_of(evidence, rank))}
    read = {
        rank: one
        for rank, view in views.items()
        for one in evidence.reports[rank].values
        if one.tid == view.thread.tid
    }
    return Party(ranks, next((view.frames for view in views.values()), ()), read, operations, call)


def _is_fraction(value: str) -> bool:
    try:
        return math.isfinite(float(value)) and not value.lstrip("-").isdecimal()
    except ValueError:
        return False


def _shown(branch: Branch, role: int) -> dict[str, str]:
    return {one.source: one.number or repr(one.text) for one in branch.values if one.role == role}


def _distinct(values: list[Value]) -> list[Value]:
    first: dict[str, Value] = {}
    for value in values:
        first.setdefault(value.expression, value)
    return list(first.values())
