"""Waits from Horovod's stall warning.

The warning lists the ranks that have not submitted an operation. That includes ranks that wait in
another one, and ranks in `hvd.join()`, so a listed rank is not always awaited.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from hvd_debug_proto.output_pb2 import Stall

from ...ranks import RankSet
from .graph import NOBODY, Wait

NAMES_IN_A_ROW = 6
MAX_SIDES = 64  # the smallest sides beyond these are taken as one
# Unlisted ranks are inferred from the highest number in a warning, up to this many.
MAX_INFERRED_RANKS = 1 << 15


@dataclass(frozen=True)
class _Group:
    """Ranks that lack the same operations."""

    ranks: list[int]
    lacks: frozenset[str]
    # Their list was shortened, so it says nothing of names that sort after this one.
    listed_up_to: str | None

    def has_submitted(self, operation: str) -> bool:
        seen = self.listed_up_to is None or operation < self.listed_up_to
        return seen and operation not in self.lacks


def warning_waits(warnings: list[Stall]) -> Iterable[Wait]:
    """`warnings` hold at the same time, one for each process set."""
    if len(warnings) > 1:
        return _across_sets(warnings)
    (stall,) = warnings
    groups, listed, unlisted = _groups(stall), RankSet(stall.missing_ranks), _unlisted(stall)
    if not groups:
        return [_wait(stall, RankSet(stall.waiting_ranks))]
    operations = sorted({name for group in groups for name in group.lacks})
    idle = [group for group in groups if not any(map(group.has_submitted, operations))]
    if len(groups) > 1 and len(idle) == 1 and idle[0].listed_up_to and not unlisted:
        # Somebody has submitted each operation. If all the others lack one, it is these ranks.
        others = [group.lacks for group in groups if group is not idle[0]]
        if frozenset.intersection(*others) - idle[0].lacks:
            idle = []
    if not idle:
        return _sides(stall, groups, operations)
    late = RankSet(rank for group in idle for rank in group.ranks)
    if _is_one_short_list(stall) and len(late) > max(len(unlisted), 1):
        return [replace(_wait(stall, unlisted), unsure=late)]
    waiting = (unlisted | listed) - late
    is_ambiguous = len(groups) - len(idle) > 1 or len(late) > max(len(waiting), 1)
    is_weak = stall.count == 1 and len(stall.operations) < 3 and len(waiting) < 2
    wait = replace(_wait(stall, waiting), awaited=late)
    return [wait if is_ambiguous or is_weak else replace(wait, confidence="likely")]


def _wait(stall: Stall, ranks: RankSet) -> Wait:
    operations, age_s = tuple(stall.operations), stall.seconds * stall.count
    return Wait(
        ranks, NOBODY, NOBODY, operations, age_s, "horovod", "0", confidence="possible", stall=stall
    )


def _groups(stall: Stall) -> list[_Group]:
    absences_of: defaultdict[int, list[int]] = defaultdict(list)
    for index, absence in enumerate(stall.absences):
        for rank in absence.ranks:
            absences_of[rank].append(index)
    ranks_of: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
    for rank in sorted(absences_of):
        ranks_of[tuple(absences_of[rank])].append(rank)
    names = [frozenset(absence.operations) for absence in stall.absences]
    groups = []
    for indexes, ranks in ranks_of.items():
        lacks = frozenset[str]().union(*(names[index] for index in indexes))
        shortened = stall.absences[indexes[0]].truncated
        # A name that was cut off ends in "…", and sorts after the one that it stands for.
        up_to = max(lacks, default="").rstrip("…") if shortened else None
        groups.append(_Group(ranks, lacks, up_to))
    return groups


def _unlisted(stall: Stall) -> RankSet:
    """Ranks that must exist, and are not missing. A process set may leave some of them out."""
    known = [*stall.waiting_ranks, stall.coordinator_rank]
    highest = max([*stall.missing_ranks, *known])
    is_plausible = highest - len(stall.missing_ranks) < MAX_INFERRED_RANKS
    return RankSet(range(highest + 1) if is_plausible else known) - RankSet(stall.missing_ranks)


def _is_one_short_list(stall: Stall) -> bool:
    """Whether the warning could be of one rank's extra call, for which all the others are listed.

    Their own operation is in Horovod's cache, and shows only in a later warning, or never if they
    have joined. A long list, like a step's gradients, is no stray call.
    """
    row = stall.absences[0]
    return len(stall.absences) == 1 and not row.truncated and len(row.operations) <= NAMES_IN_A_ROW


def _sides(stall: Stall, groups: list[_Group], operations: list[str]) -> Iterator[Wait]:
    """Every listed rank has submitted something, so the groups wait for each other."""
    listed = RankSet(stall.missing_ranks)
    groups = sorted(groups, key=lambda group: -len(group.ranks))
    if rest := [rank for group in groups[MAX_SIDES:] for rank in group.ranks]:
        groups[MAX_SIDES:] = [replace(groups[MAX_SIDES], ranks=rest)]
    for group in groups:
        ranks = RankSet(group.ranks)
        submitted = list(filter(group.has_submitted, operations))
        yield replace(
            _wait(stall, ranks),
            awaited=listed - ranks,
            operations=tuple(submitted or sorted(set(operations) - group.lacks)),
            confidence="likely" if len(groups) == 2 else "possible",
        )
    if unlisted := _unlisted(stall):
        yield replace(_wait(stall, unlisted), awaited=listed)


def _across_sets(warnings: list[Stall]) -> Iterator[Wait]:
    """A rank that one process set misses may be waiting in another."""
    missing = [RankSet(stall.missing_ranks) for stall in warnings]
    # A coordinator belongs to its set, so if it is not missing there, it waits there.
    waiting = [
        RankSet([stall.coordinator_rank] * stall.HasField("coordinator_rank")) - absent
        for stall, absent in zip(warnings, missing)
    ]
    # Other members are not shown, so of several suspects, one may still wait for another.
    suspects = RankSet.union(missing) - RankSet.union(waiting)
    for number, (stall, ranks, absent) in enumerate(zip(warnings, waiting, missing)):
        yield replace(
            _wait(stall, ranks),
            awaited=absent if len(suspects) <= 1 else NOBODY,
            unsure=absent if len(suspects) > 1 else NOBODY,
            members=ranks | absent,
            group=str(number),
            confidence="likely" if len(suspects) == 1 else "possible",
        )
