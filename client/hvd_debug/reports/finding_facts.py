"""The one description of a finding or a straggler, which the text and the page both draw."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from ..ranks import RankSet, named
from ..verdict import Finding, Location, Operation, RankState, Side, Straggler, Verdict, Waiting
from ..wording import describe_difference, duration, file_and_line, in_order, some
from .grouping import alike
from .plain import cut

MAX_LINES = 60  # of a fact; one more is kept, to show that it goes on


class Code(str):
    """Words from the job, such as an operation's name, which a page sets in fixed-width type."""


class Aside(str):
    """Words that stand apart from the rest of their line."""


class Line(NamedTuple):
    words: Sequence[str | Location]
    ranks: Sequence[int] = ()  # those that this line and the following ones are about


class Fact(NamedTuple):
    label: str
    lines: list[Line]
    rows: int  # the most lines that a terminal shows


def fact(label: str, lines: Iterable[Line | str], rows: int = 4) -> Fact:
    kept = islice(lines, MAX_LINES + 1)
    return Fact(label, [Line([line]) if isinstance(line, str) else line for line in kept], rows)


def describe(finding: Finding, verdict: Verdict) -> list[Fact]:
    subject = f"Rank {finding.ranks[0]} is" if len(finding.ranks) == 1 else "Each is"
    state = [Line([finding.doing])] if finding.doing else []
    if finding.location and not finding.sides:
        state.append(Line([finding.location]))
    facts = [
        *_waits(finding, verdict),
        fact(subject if finding.doing else "Where", state),
        fact("Chain", _chain(finding), rows=9),
        fact("Why", _why(finding), rows=5),
        fact("Evidence", evidence_shown(finding)),
        _differences(finding),
        fact("Confidence", [] if finding.confidence == "certain" else [finding.confidence]),
        fact("Try", finding.advice),
    ]
    return [each for each in facts if each.lines]


def describe_straggler(straggler: Straggler) -> list[Fact]:
    peers = "each other" if straggler.kind == "turns" else named(straggler.peers)
    facts = [
        fact("Where", [Line([straggler.location])] if straggler.location else []),
        fact("Compared", [f"with {peers}, over {duration(straggler.seconds)}"]),
        _differences(straggler),
    ]
    return [each for each in facts if each.lines]


def evidence_shown(finding: Finding) -> list[str]:
    """Only the clues where other facts repeat the rest. A finding from a log has no others."""
    has_other_facts = finding.doing or finding.sides or finding.clues or finding.differences
    return finding.clues if has_other_facts else finding.evidence


def heading(verdict: Verdict) -> str:
    """The status as people read it: "delayed", and not "hung", if the first culprit works."""
    works = any(finding.activity == "moving" for finding in verdict.findings[:1])
    return "delayed" if verdict.status == "hung" and works else verdict.status


def waiters(finding: Finding, verdict: Verdict) -> list[tuple[RankSet, list[str]]]:
    """The ranks that a finding holds up, with the operations that they wait on, if those are known.

    Those can differ from the finding's: a rank may wait in a barrier for two that are deadlocked
    in `recv`. Ranks on one of the finding's sides are left out, as the side shows them.
    """
    rest = RankSet(finding.waiting_ranks) - RankSet.union(RankSet(s.ranks) for s in finding.sides)
    known: Sequence[RankState | Waiting] = verdict.rank_states or verdict.waits
    waits = alike((tuple(one.operations), RankSet(one.ranks) & rest) for one in known)
    groups = [(RankSet.union(ranks), in_order(names)) for names, ranks in waits.items() if names]
    groups = sorted((one for one in groups if one[0]), key=lambda one: (-len(one[0]), one[0].first))
    rest -= RankSet.union(ranks for ranks, _ in groups)
    # A log or a traceback gives only the operations that the finding's ranks are awaited in.
    awaited_in = [] if groups or finding.sides else in_order(finding.operations)
    return [*groups, (rest, awaited_in)] if rest else groups


def _chain(finding: Finding) -> Iterator[Line]:
    """A line for each link. The last one's source is shown too, unless it is the finding's."""
    for link in finding.chain:
        command = [f"({cut(' '.join(link.command), 100)})"] if link.command else []
        in_full = link is finding.chain[-1] and link.location != finding.location
        place = [Code(file_and_line(link.location))] if link.location and not in_full else []
        yield Line([" ".join([link.who, *command, "is", link.doing]), *place])
        if link.location and in_full:
            yield Line([link.location])


def _waits(finding: Finding, verdict: Verdict) -> Iterator[Fact]:
    held_up = waiters(finding, verdict)
    by_ranks = (Line([Code(some(names)) or "not known"], list(ranks)) for ranks, names in held_up)
    if finding.sides:
        yield fact("Waiting on", _sides(finding, verdict), rows=9)
        yield fact("Held up", by_ranks)
        yield fact("Last calls", _histories(finding.sides), rows=17)
    elif len(held_up) > 1:
        yield fact("Waiting on", by_ranks)
    elif operations := held_up[0][1] if held_up else in_order(finding.operations):
        words = [Code(some(operations)), *_submitted(operations[0], finding, verdict)]
        yield fact("Waiting on", [Line(words)])


def _submitted(operation: str, finding: Finding, verdict: Verdict) -> Iterator[Aside]:
    ranks = RankSet.union(RankSet(w.ranks) for w in verdict.waits if operation in w.operations)
    # A start-up, or a wait for the GPU such as `.item()`, is not submitted.
    done = "reached" if finding.kind == "never_joined" or "(" in operation else "submitted"
    if ranks and verdict.world_size:
        yield Aside(f"{done} by {len(ranks)} of {verdict.world_size} ranks")


def _sides(finding: Finding, verdict: Verdict) -> Iterator[Line]:
    places = [(RankSet(s.ranks), s.location) for s in verdict.rank_states if s.location]
    for side in finding.sides:
        words = [Code(some(in_order(side.operations))), *_arguments(side.arguments)]
        if side.caller:
            words.append(f"called by {side.caller}")
        if side.waits_for and finding.kind == "deadlock":
            words.append(Aside(f"waits for {named(side.waits_for)}"))
        yield Line(words, side.ranks)
        if side.location:
            ranks = RankSet(side.ranks)
            yield from _places(side.location, [place for its, place in places if its & ranks])


def _places(call: Location, current: list[Location]) -> list[Line]:
    """The line of a call, and where its ranks are now if they have gone on, as on a GPU."""
    later = {(place.file, place.line): place for place in current}
    if not later or (call.file, call.line) in later:
        return [Line([call])]
    return [Line(["called at", call]), *(Line(["now at", at]) for at in islice(later.values(), 2))]


def _histories(sides: list[Side]) -> Iterator[Line]:
    """The last operation that all sides made alike, and then what each did after it."""
    if all(len(side.history) < 2 for side in sides):
        return
    if shared := next((each for side in sides for each in side.history if each.shared), None):
        everyone = [rank for side in sides if side.history for rank in side.ranks]
        yield Line([*_operation(shared), "(the last alike)"], everyone)
    for side in sides:
        for index, operation in enumerate(each for each in side.history if not each.shared):
            yield Line(_operation(operation), () if index else side.ranks)


def _operation(operation: Operation) -> list[str]:
    """`#12 all_reduce  shape [4]  train.py:20`."""
    number = "" if operation.number is None else f"#{operation.number} "
    place = [Code(file_and_line(operation.location))] if operation.location else []
    return [Code(number + operation.name), *_arguments(operation.arguments), *place]


def _arguments(arguments: dict[str, str]) -> list[str]:
    return [Code(f"{name} {value}") for name, value in arguments.items()]


def _why(finding: Finding) -> Iterator[Line | str]:
    if finding.cause:
        yield finding.cause
    for value in finding.values:
        if value.others_value is not None:
            ours = f"{value.value} on {named(value.ranks)}"
            text = f"{ours}, and {value.others_value} on {named(value.others)}"
            yield Line([f"`{value.expression}` is {text}", Aside(file_and_line(value.location))])
    if alone := [value for value in finding.values if value.others_value is None]:
        text = ", ".join(f"`{value.expression}` is {value.value}" for value in alone)
        yield f"on {named(alone[0].ranks)}, {text}"


def _differences(cause: Finding | Straggler) -> Fact:
    lines = (Line([Code(describe_difference(each))]) for each in cause.differences)
    return fact("It differs" if len(cause.ranks) == 1 else "They differ", lines)
