"""Who is at fault, by Horovod's stall warning.

The warning lists the ranks that have not submitted an operation. That takes in ranks that wait in
another one, and ranks in `hvd.join()`, so being listed is not enough to be named.
"""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass

from hvd_debug_proto.output_pb2 import Stall

from ...ranks import named, verb
from ...verdict import Confidence, Finding, Side
from .words import LOOK_LIVE, SAME_PATH, capital, some_of, times

HOROVOD_WARNINGS = (Stall.HOROVOD_BY_RANK, Stall.HOROVOD_BY_OPERATION, Stall.HOROVOD_READY_RANKS)
NAMES_IN_A_ROW = 6
MAX_SIDES_SHOWN = 6

_UNNAMED = re.compile(r"(\w+)\.noname\.\d+")
_NAME_THEM = (
    "Give each operation an explicit name=: an unnamed one is numbered by a counter on each rank, "
    "and one extra call puts the counters out of step for good."
)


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


def from_different_coordinators(one: Stall, other: Stall) -> bool:
    both_known = one.HasField("coordinator_rank") and other.HasField("coordinator_rank")
    return both_known and one.coordinator_rank != other.coordinator_rank


def from_different_sets(one: Stall, other: Stall) -> bool:
    """A process set has one coordinator, which warns once in each check time."""
    if from_different_coordinators(one, other):
        return True
    if not (one.last.time and other.last.time):
        return False
    together = abs(one.last.time - other.last.time) < 0.9 * other.seconds
    return together and set(one.operations).isdisjoint(other.operations)


def explain_warnings(stalls: list[Stall]) -> Finding:
    """`stalls` last at the same time, one for each process set."""
    stall = stalls[-1]
    if len(stalls) > 1:
        return _across_sets(stalls)
    groups = _groups(stall)
    if not groups:
        return _nobody_listed(stall)
    operations = sorted({name for group in groups for name in group.lacks})
    idle = [group for group in groups if not any(map(group.has_submitted, operations))]
    if len(groups) > 1 and len(idle) == 1 and idle[0].listed_up_to and not _unlisted(stall):
        # Somebody has submitted each operation. If all the others lack one, it is these ranks.
        others = [group.lacks for group in groups if group is not idle[0]]
        if frozenset.intersection(*others) - idle[0].lacks:
            idle = []
    if not idle:
        return _split(stall, groups, operations)
    late = sorted(rank for group in idle for rank in group.ranks)
    if _may_be_innocent(stall, late):
        return _one_side_or_the_other(stall, late)
    return _lagging(stall, late, tangled=len(groups) - len(idle) > 1)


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


def _unlisted(stall: Stall) -> list[int]:
    """Ranks that must exist, and are not missing. A process set may leave some of them out."""
    highest = max([*stall.missing_ranks, *stall.waiting_ranks, stall.coordinator_rank])
    listed = set(stall.missing_ranks)
    return [rank for rank in range(highest + 1) if rank not in listed]


def _may_be_innocent(stall: Stall, late: list[int]) -> bool:
    """When one rank makes an extra call, all the others are listed for it.

    Their own operation is in Horovod's cache, and shows only in a later warning, or never if they
    have joined. A long list, like a step's gradients, is no stray call.
    """
    row = stall.absences[0]
    if len(stall.absences) > 1 or row.truncated or len(row.operations) > NAMES_IN_A_ROW:
        return False
    return len(late) > max(len(_unlisted(stall)), 1)


def _warned(stall: Stall) -> list[str]:
    lasted = f" of a wait of more than {stall.seconds:g} s" if stall.seconds else " of a stall"
    lines = [f"Horovod warned {times(stall.count)}{lasted}."]
    for absence in stall.absences[:MAX_SIDES_SHOWN]:
        has = verb(absence.ranks, "has", "have")
        lacks = some_of(absence.operations) + (", at least" if absence.truncated else "")
        lines.append(f"{capital(named(absence.ranks))} {has} not submitted {lacks}.")
    if stall.fatal:
        lines.append("The job did not get past it.")
    return lines


def _nobody_listed(stall: Stall) -> Finding:
    waiting = list(stall.waiting_ranks)
    why = (
        f"This form of the warning lists only the ranks that are ready: {named(waiting)}."
        if waiting
        else "The warning is cut off before its list of ranks."
    )
    return Finding(
        kind="lagging",
        ranks=[],
        waiting_ranks=waiting,
        operations=list(stall.operations),
        confidence="possible",
        summary=f"some ranks have not submitted {some_of(stall.operations)}, "
        "and the output does not say which",
        evidence=[*_warned(stall), why],
        advice=[
            "Look at the ranks that are not ready."
            if waiting
            else "Include the lines after the warning.",
            LOOK_LIVE,
        ],
    )


def _lagging(stall: Stall, late: list[int], tangled: bool) -> Finding:
    evidence, advice = _warned(stall), []
    confidence: Confidence = "likely"
    waiting = sorted({*_unlisted(stall), *stall.missing_ranks} - set(late))
    if stall.source == Stall.HOROVOD_READY_RANKS:
        evidence.append("The warning lists the ready ranks; any rank above those is late too.")
    if tangled or len(late) > max(len(waiting), 1):
        confidence = "possible"
        evidence.append("Horovod lists ranks in hvd.join() too, and those that have finished.")
    elif stall.count == 1 and len(stall.operations) < 3 and len(waiting) < 2:
        confidence = "possible"
        evidence.append("One warning looks the same if a waiting rank has made an extra call.")
    if any(_UNNAMED.fullmatch(name) for name in stall.operations) and len(stall.absences) > 1:
        advice.append(_NAME_THEM)
    if stall.count == 1 and not stall.fatal:
        evidence.insert(1, "If the job still runs, the stall may yet pass.")
    advice.append(f"Read the last output of {named(late)}: look for an error or a blocked read.")
    if late == [0]:
        advice.append(
            "If rank 0 alone evaluates or saves, share that work or raise "
            "HOROVOD_STALL_CHECK_TIME_SECONDS."
        )
    else:
        advice.append("If ranks take unequal numbers of steps, even the shards or use hvd.join().")
    lacked = list(dict.fromkeys(name for row in stall.absences for name in row.operations))
    return Finding(
        kind="lagging",
        ranks=late,
        waiting_ranks=waiting,
        operations=list(stall.operations),
        confidence=confidence,
        summary=f"{named(late)} {verb(late, 'has', 'have')} not submitted {some_of(lacked)}",
        evidence=evidence,
        advice=[*advice, LOOK_LIVE],
    )


def _one_side_or_the_other(stall: Stall, listed: list[int]) -> Finding:
    others = _unlisted(stall)
    submitter = named(others) if others else "the rank that submitted it"
    return Finding(
        kind="lagging",
        ranks=[],
        waiting_ranks=others,
        operations=list(stall.operations),
        confidence="possible",
        summary=f"{named(listed)} have not submitted {some_of(stall.operations)}: "
        f"either some of them are late, or {submitter} made an extra call",
        evidence=[
            *_warned(stall),
            "Horovod also lists ranks that wait in a cached operation or in hvd.join(), "
            "so none is named.",
        ],
        advice=[
            f"Check that every rank calls {some_of(stall.operations)}, and not just {submitter}.",
            LOOK_LIVE,
        ],
    )


def _split(stall: Stall, groups: list[_Group], operations: list[str]) -> Finding:
    """Every listed rank waits for something, so the sides wait for each other."""
    by_size = sorted(groups, key=lambda group: -len(group.ranks))
    tie = len(by_size) > 1 and len(by_size[0].ranks) == len(by_size[1].ranks)
    odd = sorted(rank for group in by_size[0 if tie else 1 :] for rank in group.ranks)
    counters = [_UNNAMED.fullmatch(name) for name in operations]
    renumbered = all(counters) and len({found[1] for found in counters if found}) == 1
    advice = [SAME_PATH + " Look for rank-only branches, skipped steps and unequal shards."]
    if any(counters):
        advice.insert(0 if renumbered else 1, _NAME_THEM)
    if tie:
        summary = f"{named(odd)} wait for each other in different operations"
    else:
        waits = verb(odd, "waits", "wait")
        summary = f"{named(odd)} {waits} in another operation than {named(by_size[0].ranks)}"
    return Finding(
        kind="mismatch" if renumbered else "diverged",
        ranks=odd,
        waiting_ranks=sorted({*_unlisted(stall), *stall.missing_ranks} - set(odd)),
        operations=list(stall.operations),
        confidence="likely" if len(groups) == 2 else "possible",
        summary=summary,
        evidence=_warned(stall),
        advice=[*advice, LOOK_LIVE],
        sides=[_side(group, operations) for group in by_size[:MAX_SIDES_SHOWN]],
    )


def _side(group: _Group, operations: list[str]) -> Side:
    submitted = list(filter(group.has_submitted, operations))
    return Side(group.ranks, submitted or [name for name in operations if name not in group.lacks])


def _across_sets(stalls: list[Stall]) -> Finding:
    """A rank that one process set misses may be waiting in another."""
    missing = {rank for stall in stalls for rank in stall.missing_ranks}
    # A coordinator belongs to its set, so if it is not missing there, it waits there.
    waiting = {
        stall.coordinator_rank
        for stall in stalls
        if stall.HasField("coordinator_rank") and stall.coordinator_rank not in stall.missing_ranks
    }
    # Other members are not shown, so of several suspects, one may still wait for another.
    suspects = sorted(missing - waiting)
    late = suspects if len(suspects) == 1 else []
    operations = list(dict.fromkeys(name for stall in stalls for name in stall.operations))
    if late:
        lacks = [name for s in stalls if late[0] in s.missing_ranks for name in s.operations]
        summary = f"{named(late)} has not submitted {some_of(lacks)}"
    else:
        summary = f"{len(stalls)} process sets are stalled, and the output does not show why"
    return Finding(
        kind="deadlock" if missing and not suspects else "lagging",
        ranks=late,
        waiting_ranks=sorted(waiting),
        operations=operations,
        confidence="likely" if late else "possible",
        summary=summary,
        evidence=[line for stall in stalls for line in _warned(stall)],
        advice=[
            f"Read the last output of {named(suspects)}."
            if suspects
            else "Call the operations of overlapping process sets in one order.",
            LOOK_LIVE,
        ],
    )
