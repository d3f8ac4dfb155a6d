"""Splits the ranks of a cycle into sides, and compares and describes those."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from hvd_debug_proto.report_pb2 import COLLECTIVE, STARTUP, Call, Frame, RankReport

from ...ranks import RankSet, grouped, named
from ...verdict import Location, Operation, Side
from ...wording import some
from ..analysis import Analysis
from ..confidence import hides_its_peers
from ..evidence import location_of
from ..graph import Wait
from ..ledger import Order, named_arguments
from ..ranks.threads import call_location, main_stack
from ..wording import operations_of
from .callers import Caller, caller_of

_OPERATION_TYPE = re.compile(
    r"Horovod(?:Grouped)?([A-Z][a-z]+)|^(?:grouped_)?(\w+?)\."  # TensorFlow's names; PyTorch's
)
_MAX_AWAITED = 64
_HISTORY_SHOWN = 8
SIDES_SHOWN = 6


@dataclass(frozen=True)
class CycleSide:
    """Ranks that have exactly the same waits."""

    ranks: RankSet
    waits: tuple[Wait, ...]
    frames: Sequence[Frame]  # the stack that made the call; empty if the call has since returned

    @property
    def awaited(self) -> RankSet:
        return RankSet.union(wait.awaited for wait in self.waits)

    @property
    def is_sure(self) -> bool:
        """Whether the evidence shows whom it awaits."""
        return not any(map(hides_its_peers, self.waits))

    @property
    def operations(self) -> list[str]:
        return operations_of(self.waits)

    @property
    def arguments(self) -> dict[str, str]:
        return dict(self.waits[0].entry.arguments) if len(self.waits) == 1 else {}

    @property
    def location(self) -> Location | None:
        """Where the operation was submitted. A request is waited on somewhere else."""
        wait = self.waits[0]
        # A collective's wait may also hold ranks outside this side, which came by other lines.
        rows = wait.ledger.rows if wait.ledger.order is Order.BY_NUMBER else ()
        own = (entry for row in rows if self.ranks.first in row.ranks for entry in row.entries)
        entry = next((one for one in own if one.number == wait.entry.number), wait.entry)
        return entry.site or location_of(self.frames)

    @property
    def caller(self) -> Caller | None:
        return caller_of(self.frames)

    def is_in_another_group(self, other: CycleSide) -> bool:
        own, theirs = ({wait.ledger.group for wait in side.waits} - {""} for side in (self, other))
        return bool(own and theirs) and own.isdisjoint(theirs)

    def makes_the_same_call(self, other: CycleSide) -> bool:
        """Whether both reach the same type of operation through the same lines and callback."""
        if self.is_in_another_group(other):
            return False
        names = self.operations + other.operations
        types = [set(map(_type_of, side.operations)) for side in (self, other)]
        if types[0] != types[1] or self.caller != other.caller:
            return False
        if self.location is None and other.location is None:
            if self.operations == other.operations:
                return self.arguments != other.arguments
            return all(".noname." in name for name in names)
        # A root's call and the others' are often written on two lines.
        if self.differing_arguments(other) == ["root"]:
            return True
        sites = [{wait.entry.site for wait in side.waits} for side in (self, other)]
        lines = [[(f.file, f.line) for f in side.frames if f.own] for side in (self, other)]
        return sites[0] == sites[1] and (lines[0] == lines[1] or not all(lines))

    def differing_arguments(self, other: CycleSide) -> list[str]:
        """None if the other side's are not recorded."""
        theirs = other.arguments
        return [name for name, own in self.arguments.items() if theirs and theirs.get(name) != own]

    def call_in_words(self, other: CycleSide) -> str:
        """Describe this side's call by what sets it apart from the other's."""
        text = some([n for n in self.operations if n not in other.operations] or self.operations)
        differing = [f"{name} {self.arguments[name]}" for name in self.differing_arguments(other)]
        if self.operations == other.operations and differing:
            text += f" with {', '.join(differing)}"
        elif self.operations == other.operations and self.is_in_another_group(other):
            wait = self.waits[0]
            text += f" on {wait.ledger.title or 'a group'} of {named(wait.members)}"
        if self.caller and self.caller != other.caller:
            text += f" (called by {self.caller.name})"
        return text


def side_of(analysis: Analysis, ranks: RankSet, waits: tuple[Wait, ...]) -> CycleSide:
    frames = () if waits[0].moved_on else main_stack(analysis.evidence, ranks.first)
    return CycleSide(ranks, waits, frames)


def every_side(analysis: Analysis, sides: Sequence[CycleSide]) -> list[CycleSide]:
    """For a cycle that is only guessed: its sides and all other waiting ranks, line by line."""
    shown, found = RankSet(), []
    others = [(wait.ranks, (wait,)) for wait in analysis.graph.waits]
    for ranks, waits in [*((side.ranks, side.waits) for side in sides), *others]:
        if waits[0].is_grouped:
            found += [side_of(analysis, ranks - shown, waits)] if ranks - shown else []
        else:
            by_line = grouped(ranks - shown, partial(call_location, analysis.evidence))
            for line, alike in by_line.items():
                wait = replace(waits[0], entry=waits[0].entry._replace(site=line))
                found.append(side_of(analysis, alike, (wait, *waits[1:])))
        shown |= ranks
    return found


def describe_sides(
    analysis: Analysis, sides: Sequence[CycleSide], *, with_history: bool = True
) -> list[Side]:
    shown = sides[:SIDES_SHOWN] if with_history else []
    reports = [analysis.evidence.reports.get(side.ranks.first, RankReport()) for side in shown]
    histories = _since_last_shared([_history(r, s.waits[0]) for r, s in zip(reports, shown)])
    return [
        Side(
            list(side.ranks),
            side.operations,
            side.location,
            side.arguments | ({"group": title} if (title := side.waits[0].ledger.title) else {}),
            list(side.awaited) if len(side.awaited) <= _MAX_AWAITED and side.is_sure else [],
            next(histories, []),
            side.caller.name if side.caller else "",
        )
        for side in sides
    ]


def _history(report: RankReport, wait: Wait) -> list[Operation]:
    """The rank's recorded operations, oldest first, ending in the one of this wait."""

    def is_waited_in(call: Call) -> bool:
        if wait.ledger.order is not Order.BY_NUMBER:
            return call.name in wait.operations
        wanted = (wait.ledger.group, COLLECTIVE, wait.entry.number)
        return (call.group, call.kind, call.sequence) == wanted

    recording = report.flight_recorder if wait.ledger.source == "flight" else report.recording
    calls = sorted((*recording.recent, *recording.open), key=lambda call: -call.age_s)
    while calls and not is_waited_in(calls[-1]):
        calls.pop()
    return [_operation(call) for call in calls if call.kind != STARTUP]


def _since_last_shared(histories: list[list[Operation]]) -> Iterator[list[Operation]]:
    """Cut each side's operations back to the last one that all sides made alike, on one line."""
    earlier = [history[:-1] for history in histories if history]
    candidates = reversed(earlier[0]) if len(earlier) > 1 else ()
    shared = next((one for one in candidates if all(one in each for each in earlier)), None)
    for history in histories:
        if shared and history:
            start = max(index for index, one in enumerate(history[:-1]) if one == shared)
            yield [replace(shared, shared=True), *history[start + 1 :][1 - _HISTORY_SHOWN :]]
        else:
            yield history[-_HISTORY_SHOWN:]


def _operation(call: Call) -> Operation:
    arguments = named_arguments(call.arguments)
    if call.HasField("peer"):
        arguments["peer"] = str(call.peer)
    if call.inputs and "shape" not in arguments:
        arguments["input"] = call.inputs[0]
    return Operation(call.sequence or None, call.name, arguments, location_of([call.site]))


def side_in_words(side: Side) -> str:
    text = f"{named(side.ranks)}: {some(side.operations)}"
    if side.arguments:
        text += " (" + ", ".join(f"{name} {value}" for name, value in side.arguments.items()) + ")"
    text += f" at {side.location.file}:{side.location.line}" if side.location else ""
    return text + (f", called by {side.caller}" if side.caller else "")


def _type_of(operation: str) -> str:
    found = _OPERATION_TYPE.search(operation)
    return (found[1] or found[2] if found else operation).lower()
