"""The warnings and time-outs in the job's output. A rank that prints one waits, and is not late."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from hvd_debug_proto.output_pb2 import LoggedWork, OutputEvidence, Stall
from hvd_debug_proto.report_pb2 import COLLECTIVE, STARTUP

from ...ranks import RankSet
from ..ledger import Entry, Ledger, Order, Row
from ..ranks.states import State, ThreadStates
from ..timeline import current_warnings, main_stall
from .nccl import reported_ledger

NAMES_IN_A_ROW = 6
MAX_SIDES = 64  # the smallest sides beyond these are left unknown
# Unlisted ranks are inferred from the highest number in a warning, up to this many.
MAX_INFERRED_RANKS = 1 << 15

_START_UP_BARRIERS = ("Connect", "WaitForAllTasks", "Init", "Register")
_DEFAULT_GROUP = "0"
# These are numbered apart from the collectives, and differently on each rank.
_POINT_TO_POINT = ("SEND", "RECV", "COALESCED")
_SAME_SIZE_ON_ALL = ("ALLREDUCE", "BROADCAST", "REDUCE", "_ALLGATHER_BASE", "_REDUCE_SCATTER_BASE")


def ledgers(states: ThreadStates, explained: RankSet) -> Sequence[Ledger]:
    evidence, output = states.evidence, states.evidence.snapshot.output
    stall = main_stall(output)
    if stall is None or explained & evidence.reported:
        return []
    if warnings := current_warnings(output):
        found = list(_warning_ledgers(warnings))
    elif stall.source == Stall.NCCL_RAS:
        found = [reported_ledger(stall)]
    elif stall.source == Stall.NCCL_WATCHDOG and not stall.missing_ranks:
        found = _watchdog_ledgers(output, stall)
    else:
        found = [_timeout_ledger(stall, RankSet(stall.waiting_ranks))]
    is_over = evidence.is_from_files or evidence.has_failed
    return found if is_over or _still_holds(states, stall, found) else []


def _still_holds(states: ThreadStates, stall: Stall, found: Sequence[Ledger]) -> bool:
    """Whether a running job bears the message out. It may be old, or even another job's."""
    evidence = states.evidence
    if evidence.progressing or evidence.where(
        lambda r: r.HasField("horovod") or r.recording.groups
    ):
        return False
    waiting = RankSet.union(ledger.waiting() for ledger in found) & evidence.with_stacks
    is_refuted = waiting & evidence.moving or states.among(waiting, State.WORKING)
    return bool(stall.missing_ranks) and not is_refuted


def _timeout_ledger(stall: Stall, waiting: RankSet) -> Ledger:
    late = RankSet(stall.missing_ranks)
    is_start_up = stall.source in (Stall.HOROVOD_RENDEZVOUS, Stall.TORCH_STORE) or (
        stall.source == Stall.COORDINATION_BARRIER
        and any(word in name for name in stall.operations for word in _START_UP_BARRIERS)
    )
    kind = STARTUP if is_start_up else COLLECTIVE
    entries = [Entry(name, stall.seconds, kind=kind) for name in stall.operations or [""]]
    rows = [Row(waiting - late, entries), Row(late)]
    ledger = Ledger("output", Order.BY_NAME, "", waiting | late, rows, is_whole=False, stall=stall)
    return replace(ledger, limit="likely" if late or is_start_up else "possible")


def _watchdog_ledgers(output: OutputEvidence, stall: Stall) -> list[Ledger]:
    """PyTorch's NCCL watchdog prints each rank's last enqueued and completed work in a group."""
    groups: dict[str, list[LoggedWork]] = {}
    for work in output.work:
        groups.setdefault(work.group, []).append(work)
    # Before PyTorch 2.3 no group is named. A rank with its global number is in the default one.
    unnamed = groups.pop("", [])
    if all(_rank(work) == work.group_rank for work in unnamed):
        groups.setdefault(_DEFAULT_GROUP, unnamed)
    is_tagged = all(work.HasField("rank") for work in output.work)
    found = []
    for name, works in groups.items():
        rows = list(_work_rows(works, stall)) if _can_compare(name, works) else []
        seen = RankSet.union(row.ranks for row in rows)
        is_default = name == _DEFAULT_GROUP and bool(seen)
        size = max((work.group_size for work in works), default=0) or output.world_size
        # Every rank below the highest that is seen exists, and there may be more.
        members = RankSet(range(max(size, max(seen) + 1))) if is_default else seen
        # A rank that is behind in one group may be waiting in another, whose state is not printed.
        is_sure = is_tagged and (len(groups) == 1 or all(row.entries for row in rows))
        ledger = Ledger("output", Order.BY_NUMBER, "", members, rows, name, stall=stall)
        is_whole = is_default and size > max(seen)
        if ledger.waiting():
            found.append(
                replace(ledger, limit="likely" if is_sure else "possible", is_whole=is_whole)
            )
    rest = RankSet(stall.waiting_ranks) - RankSet.union(ledger.waiting() for ledger in found)
    return [*found, _timeout_ledger(stall, rest)] if rest or not found else found


def _work_rows(works: list[LoggedWork], stall: Stall) -> Iterator[Row]:
    alike: dict[tuple[str, int, int | None, int | None], list[int]] = {}
    for work in works:
        is_stuck = work.operation or work.enqueued > work.completed
        number = (work.sequence or work.completed + 1) if is_stuck else 0
        has_size = work.operation in _SAME_SIZE_ON_ALL and work.HasField("input_elements")
        elements = work.input_elements if has_size else None
        enqueued = work.enqueued if work.HasField("enqueued") else None
        alike.setdefault((work.operation, number, elements, enqueued), []).append(_rank(work))
    for (name, number, elements, enqueued), ranks in alike.items():
        arguments = {} if elements is None else {"elements": str(elements)}
        entries = [Entry(name, stall.seconds, number=number, arguments=arguments)] if number else []
        yield Row(RankSet(ranks), entries, enqueued is not None, max(enqueued or 0, number))


def _rank(work: LoggedWork) -> int:
    return work.rank if work.HasField("rank") else work.group_rank


def _can_compare(name: str, works: list[LoggedWork]) -> bool:
    """Whether their counts compare. Two with one group rank show that groups share the name."""
    return (
        len({work.group_rank for work in works}) == len(works)
        and (name == _DEFAULT_GROUP or all(work.HasField("rank") for work in works))
        and not any(work.operation in _POINT_TO_POINT for work in works)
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

    def submitted(self, operations: list[str]) -> list[str]:
        """Those that they are seen to have submitted, or else those that they may have."""
        seen = list(filter(self.has_submitted, operations))
        return seen or [name for name in operations if name not in self.lacks]


def _warning_ledgers(warnings: list[Stall]) -> Iterator[Ledger]:
    """Horovod's warnings, one for each process set, list the ranks that lack an operation.

    That includes ranks that wait in another one, and ranks in `hvd.join()`, which are not late.
    """
    if len(warnings) == 1:
        yield _of_one_set(warnings[0])
        return
    missing = [RankSet(stall.missing_ranks) for stall in warnings]
    # A coordinator belongs to its set, so if it is not missing there, it waits there.
    waiting = [
        RankSet([stall.coordinator_rank] if stall.HasField("coordinator_rank") else []) - absent
        for stall, absent in zip(warnings, missing)
    ]
    # Other members are not shown, so of several suspects, one may still wait for another.
    suspects = len(RankSet.union(missing) - RankSet.union(waiting))
    for number, (stall, ranks, absent) in enumerate(zip(warnings, waiting, missing)):
        rows = [_waiting(stall, ranks, stall.operations), Row(absent, is_complete=suspects <= 1)]
        yield replace(_warning_ledger(stall, rows, is_sure=suspects == 1), group=str(number))


def _of_one_set(stall: Stall) -> Ledger:
    groups, listed, unlisted = _groups(stall), RankSet(stall.missing_ranks), _unlisted(stall)
    if not groups:
        return _warning_ledger(
            stall, [_waiting(stall, RankSet(stall.waiting_ranks), stall.operations)]
        )
    operations = sorted({name for group in groups for name in group.lacks})
    idle = [group for group in groups if not any(map(group.has_submitted, operations))]
    if len(groups) > 1 and len(idle) == 1 and idle[0].listed_up_to and not unlisted:
        # Somebody has submitted each operation. If all the others lack one, it is these ranks.
        others = [group.lacks for group in groups if group is not idle[0]]
        if frozenset.intersection(*others) - idle[0].lacks:
            idle = []
    if not idle:  # every listed rank has submitted something, so they wait for each other
        rows = [
            _waiting(stall, RankSet(group.ranks), group.submitted(operations))
            for group in sorted(groups, key=lambda group: -len(group.ranks))[:MAX_SIDES]
        ]
        rows += [_waiting(stall, unlisted, operations)] if unlisted else []
        return _warning_ledger(stall, rows, is_sure=len(groups) == 2)
    late = RankSet(rank for group in idle for rank in group.ranks)
    waiting = (unlisted | listed) - late
    if _is_one_short_list(stall) and len(late) > max(len(unlisted), 1):
        return _warning_ledger(
            stall, [_waiting(stall, waiting, stall.operations), Row(late, (), False)]
        )
    is_ambiguous = len(groups) - len(idle) > 1 or len(late) > max(len(waiting), 1)
    is_weak = stall.count == 1 and len(stall.operations) < 3 and len(waiting) < 2
    rows = [_waiting(stall, waiting, stall.operations), Row(late)]
    return _warning_ledger(stall, rows, is_sure=not (is_ambiguous or is_weak))


def _waiting(stall: Stall, ranks: RankSet, submitted: Iterable[str]) -> Row:
    return Row(ranks, [Entry(name, stall.seconds * stall.count) for name in submitted or [""]])


def _warning_ledger(stall: Stall, rows: list[Row], is_sure: bool = False) -> Ledger:
    members = RankSet.union(row.ranks for row in rows)
    ledger = Ledger("output", Order.BY_NAME, "horovod", members, rows, "0", is_whole=False)
    return replace(ledger, limit="likely" if is_sure else "possible", stall=stall)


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
