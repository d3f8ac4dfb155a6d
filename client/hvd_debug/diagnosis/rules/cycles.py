"""Findings about ranks that wait for each other: `diverged`, `mismatch` and `deadlock`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from hvd_debug_proto.report_pb2 import COLLECTIVE, LOCK, RECEIVE, SEND, STARTUP

from ...ranks import RankSet, named, verb
from ...verdict import Finding, Kind, Location
from ...wording import some
from .. import confidence
from ..advice import advise, are_messages, to_see_groups
from ..analysis import Analysis
from ..evidence import location_of
from ..kinds import KINDS
from ..ledger import JOIN
from ..wording import operations_of, who
from .sides import SIDES_SHOWN, CycleSide, describe_sides, every_side, side_in_words, side_of


def cycles(analysis: Analysis) -> Iterator[Finding]:
    for cycle in analysis.graph.surest_cycles():
        sides = [side_of(analysis, ranks, waits) for waits, ranks in cycle.items()]
        # A side that has only just begun to wait may still be served.
        if not any(wait in analysis.stalled for side in sides for wait in side.waits):
            continue
        # A receive from any source may be waiting for a rank that is late or dead.
        if any(wait.any_of and wait.members & analysis.late for s in sides for wait in s.waits):
            continue
        # A rank in hvd.join() has done nothing wrong, whatever the others disagree on.
        sides = [side for side in sides if side.operations != [JOIN]] or sides
        if _is_deadlock(sides):
            yield _deadlock(analysis, sides)
        else:
            yield from _disagreements(analysis, sides)


def _is_deadlock(sides: list[CycleSide]) -> bool:
    """Whether the cycle runs through point-to-point calls, or across groups."""
    waits = [wait for side in sides for wait in side.waits]
    collective = [wait.entry.kind in (COLLECTIVE, STARTUP) for wait in waits]
    if len(sides) == 1:
        return True
    if not any(wait.ledger.group for wait in waits):  # stacks alone do not say whom a recv awaits
        return not any(collective)
    if not all(collective) or len({wait.members for wait in waits}) > 1:
        return True
    ledgers = {wait.ledger for wait in waits}
    across_groups = len(ledgers) > 1 and len({ledger.source for ledger in ledgers}) == 1
    is_a_tie = len({len(side.ranks) for side in sides}) == 1 and not any(w.unsure for w in waits)
    return across_groups and is_a_tie


def _deadlock(analysis: Analysis, sides: list[CycleSide]) -> Finding:
    """Name the whole cycle, unless it runs through a lock: then the holder is the cause."""
    locked = RankSet.union(w.awaited for side in sides for w in side.waits if w.entry.kind == LOCK)
    holders = [side for side in sides if side.ranks & locked]
    ordered = _around_the_cycle(sides)
    # The finding points at the side that most others wait for. The rest may only be behind it.
    awaited = [side.awaited for side in sides[:SIDES_SHOWN]]
    culprits = holders or sorted(ordered, key=lambda s: -sum(bool(s.ranks & a) for a in awaited))
    ranks = RankSet.union(side.ranks for side in culprits)
    path = [named(side.ranks) for side in ordered[:SIDES_SHOWN]]
    path += ["…"] if len(ordered) > SIDES_SHOWN else []
    summary = f"{named(ranks)} {verb(ranks, 'is', 'are')} in a deadlock"
    if not all(side.is_sure for side in ordered):
        summary = f"{named(ranks)} may be in a deadlock"
    elif len(ordered) > 1:
        summary += ": " + " → ".join([*path, path[0]])
    waits = (wait for side in ordered for wait in side.waits)
    # A send that has returned is waited on only if its message fits none of its peer's receives.
    if any(w.moved_on and not w.ledger.on_gpu and w.entry.kind == SEND for w in waits):
        summary = f"{named(ranks)} disagree on the tag or the communicator of a message"
        return _finding(analysis, "mismatch", culprits, ordered, summary)
    if len(ordered) == 2 and all("elements" in side.arguments for side in ordered):
        summary = f"{named(ranks)} disagree on the size of a message"
        return _finding(analysis, "mismatch", culprits, ordered, summary)
    strays = (hint for side in ordered[:SIDES_SHOWN] for hint in _other_tags(side))
    return _finding(analysis, "deadlock", culprits, ordered, summary + next(strays, ""))


def _other_tags(side: CycleSide) -> Iterator[str]:
    """A small message leaves without its receiver, so one with a wrong tag blocks no sender."""
    rank = side.ranks.first
    for wait in (wait for wait in side.waits if wait.entry.kind == RECEIVE):
        rows, peer = {row.ranks.first: row for row in wait.ledger.rows}, wait.entry.peer
        if peer is None or peer not in rows or rank not in rows:
            continue
        wanted = {one.tag for one in rows[rank].entries if one.kind == RECEIVE and one.is_open}
        for send in rows[peer].entries:
            is_unreceived = send.peer == rank and send.number > rows[rank].received.get(peer, 0)
            if send.kind == SEND and is_unreceived and not {send.tag, None} & wanted:
                yield f"; rank {rank} awaits tag {wait.entry.tag}, but was sent tag {send.tag}"


def _around_the_cycle(sides: list[CycleSide]) -> list[CycleSide]:
    by_rank = {rank: side for side in sides for rank in side.ranks}
    left = RankSet(by_rank)
    ordered: list[CycleSide] = []
    while left:
        ahead = ordered[-1].awaited & left if ordered else left
        ordered.append(by_rank[(ahead or left).first])
        left -= ordered[-1].ranks
    return ordered


def _disagreements(analysis: Analysis, sides: list[CycleSide]) -> Iterator[Finding]:
    """Name the smaller sides; on a tie, all of them."""
    sides = sorted(sides, key=lambda side: -len(side.ranks))
    largest, lead = sides[0], len(sides[0].ranks) - len(sides[1].ranks)
    waits = [wait for side in sides for wait in side.waits]
    unsure = RankSet.union(w.unsure | w.members if w.disagrees else w.unsure for w in waits)
    unsure -= RankSet.union(side.ranks for side in sides)

    def kind_of(side: CycleSide) -> Kind:
        return "mismatch" if side.makes_the_same_call(largest) else "diverged"

    if lead <= len(unsure):
        kind = min(map(kind_of, sides[1:]))  # "diverged", unless every side is a mismatch
        ranks = RankSet.union(side.ranks for side in sides)
        summary = f"{named(ranks)} wait for each other in {len(sides)} different operations"
        if kind == "mismatch" and (differing := sides[1].differing_arguments(largest)):
            summary = f"{named(ranks)} disagree on the {differing[0]} of {some(largest.operations)}"
        if unsure:
            summary += (
                f"; which side is the smaller depends on {named(unsure)}, whose call is unknown"
            )
        yield _finding(analysis, kind, [] if unsure else sides, sides, summary, is_a_tie=True)
        return
    alike: dict[tuple[Kind, Location | None], list[CycleSide]] = {}
    for side in sides[1:]:
        alike.setdefault((kind_of(side), side.location), []).append(side)
    for (kind, _), smaller in alike.items():
        ranks = RankSet.union(side.ranks for side in smaller)
        own, theirs = smaller[0].call_in_words(largest), largest.call_in_words(smaller[0])
        summary = f"{who(analysis.evidence, ranks)} {verb(ranks, 'waits', 'wait')} in {own}, "
        if own == theirs:
            summary += f"but not in the same one as {named(largest.ranks)}"
        else:
            summary += f"but {named(largest.ranks)} in {theirs}"
        yield _finding(analysis, kind, smaller, [*smaller, largest], summary)


def _finding(
    analysis: Analysis,
    kind: Kind,
    culprits: list[CycleSide],
    sides: list[CycleSide],
    summary: str,
    is_a_tie: bool = False,
) -> Finding:
    ranks = RankSet.union(side.ranks for side in culprits)
    waits = [wait for side in sides for wait in side.waits]
    guessed = [wait for wait in waits if confidence.hides_its_peers(wait)]
    if guessed:
        sides = every_side(analysis, sides)
    described = describe_sides(analysis, sides, with_history=kind != "deadlock")
    # A callback's own advice replaces the usual, which is about the user's calls.
    steps = list(dict.fromkeys(side.caller.advice for side in sides if side.caller))
    steps = steps or advise(analysis.evidence, *_topics(analysis, kind, sides))
    if guessed:
        steps += advise(analysis.evidence, to_see_groups(guessed))
    return replace(
        analysis.finding(kind, ranks, [], confidence.of_cycle(waits, is_a_tie), summary),
        operations=operations_of(wait for side in culprits or sides for wait in side.waits),
        location=_place(culprits[0]) if culprits else None,
        evidence=[side_in_words(side) for side in described[:SIDES_SHOWN]],
        advice=steps,
        sides=described,
    )


def _topics(analysis: Analysis, kind: Kind, sides: list[CycleSide]) -> Sequence[str]:
    names = {name for side in sides for name in side.operations}
    unnamed = ["unnamed_tensors"] if any(".noname." in name for name in names) else []
    if "new_group" in names:
        return ["same_groups"]
    if kind == "deadlock" and are_messages(names):
        return ["send_first"]
    if kind == "mismatch" and len(names) > 1 and not are_messages(names):
        return unnamed or ["same_names"]
    # In a live job, explain/causes.py gives the further rows where it finds evidence for them.
    return [*KINDS[kind].topics[: None if analysis.evidence.is_from_files else 1], *unnamed]


def _place(side: CycleSide) -> Location | None:
    """Compiled code is shown where it waits for its messages, as it would be from its stack."""
    wait = side.waits[0]
    is_compiled_message = wait.ledger.library == "mpi" and wait.entry.kind != COLLECTIVE
    return (location_of(side.frames) if is_compiled_message else None) or side.location
