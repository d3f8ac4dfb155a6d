"""One of Horovod's stall warnings, and how it folds into those before it."""

from __future__ import annotations

import re

from hvd_debug_proto.output_pb2 import Stall

from ..diagnosis.timeline import HOROVOD_WARNINGS, from_different_coordinators, from_different_sets
from .journal import Journal
from .lines import Line, ranks_in

MAX_NAME = 1000
# About the bytes that one warning may take. A row for each of 200,000 ranks fits.
MAX_SIZE = 16 << 20
MAX_NAMES = 20_000
# Among the ready ranks, a wider gap than this is taken for a damaged number.
MAX_GAP = 1024
CUT = "…"

_LETTER = re.compile(r"[^\W\d]")


class StallWarning:
    """A warning that is being read."""

    def __init__(self, journal: Journal, line: Line, time: float) -> None:
        place = journal.place(line)
        place.time = time
        self.stall = Stall(
            source=Stall.HOROVOD_BY_RANK,
            count=1,
            first=place,
            last=place,
            coordinator_rank=line.printer,
        )
        self._journal = journal
        self._ranks_by_row: dict[tuple[tuple[str, ...], bool], list[int]] = {}
        self._names_by_ranks: dict[tuple[int, ...], list[str]] = {}
        self._names: dict[str, None] = {}
        self._missing: set[int] = set()
        self._ready: set[int] = set()
        self._last_row = -1
        self._size = 0
        journal.alarms += 1
        journal.libraries.add("horovod")
        journal.progress.watch(self.stall, line, self._missing)

    @property
    def listed(self) -> bool:
        return bool(self._names or self._missing)

    def is_over_at(self, name: str) -> bool:
        """Whether `name` begins the next warning. Without headers, only a repeat shows that."""
        return name in self._names or self._last_row >= 0 or self.stall.passed

    def add_row(self, rank: int | None, listing: str, cut: bool = False) -> bool:
        """Add a row. False if it cannot be Horovod's, whose rows rise by rank and hold names."""
        listing = listing.strip()
        shortened = listing.endswith("...")
        names = [name.strip()[:MAX_NAME] for name in listing.removesuffix("...").split(",", 64)]
        if cut and not shortened:
            names[-1] = names[-1].rstrip("$>") + CUT
        names = [name for name in names if name not in ("", CUT)]
        if rank is None:
            self.stall.truncated = True
            return True
        if rank <= self._last_row or not all(map(_LETTER.search, names)) or not (names or cut):
            return False
        row = (tuple(names), shortened or cut)
        self._last_row = rank
        if self._has_room(64 + (0 if row in self._ranks_by_row else 300 + sum(map(len, names)))):
            self._ranks_by_row.setdefault(row, []).append(rank)
            self._note(names, [rank], shortened or cut)
        return True

    def add_operation(self, name: str, ranks: list[int], ready: bool) -> None:
        if not self._has_room(64 + len(name)):
            return
        if ready:
            self._ready.update(ranks)
            # The job's size is not given, but every rank below the highest exists.
            highest = max(ranks, default=0)
            plausible = highest - len(ranks) <= MAX_GAP
            ranks = sorted(set(range(highest)) - set(ranks)) if plausible else []
        key = tuple(ranks)
        if self._has_room(len(key) * (1 if key in self._names_by_ranks else 8)):
            self._names_by_ranks.setdefault(key, []).append(name)
            self._note([name], ranks, False)

    def add_cut_operation(self, name: str, numbers: str, ready: bool) -> None:
        """Add a cut-off list, without its last number. A partial list of ready ranks is ignored."""
        whole = [] if ready else ranks_in(numbers.rpartition(",")[0])
        self.add_operation(name, whole, ready=False)
        self.stall.truncated = True

    def record(self) -> None:
        stall, journal = self.stall, self._journal
        for (names, shortened), ranks in self._ranks_by_row.items():
            stall.absences.add(ranks=ranks, operations=names, truncated=shortened)
        for absent, operations in self._names_by_ranks.items():
            if absent:
                stall.absences.add(ranks=absent, operations=operations)
        stall.operations.extend(self._names)
        stall.missing_ranks.extend(sorted(self._missing))
        stall.waiting_ranks.extend(sorted(self._ready))
        stall.truncated |= not self.listed
        index = _earlier_report(journal.stalls, stall)
        if index is None:
            journal.add_stall(stall)
        else:
            journal.progress.forget(journal.stalls[index])
            _merge_earlier(journal.stalls[index], stall)
            journal.stalls[index] = stall

    def _note(self, names: list[str], ranks: list[int], truncated: bool) -> None:
        self._names.update(dict.fromkeys(names))
        self._missing.update(ranks)
        self.stall.truncated |= truncated

    def _has_room(self, size: int) -> bool:
        self._size += size
        if self._size > MAX_SIZE or len(self._names) >= MAX_NAMES:
            self.stall.truncated = True
            self._journal.note_gap("A stall warning is too long to keep: its end is left out.")
            return False
        return True


def _earlier_report(stalls: list[Stall], stall: Stall) -> int | None:
    """The index of the stall that this warning repeats. Process sets take turns to warn."""
    for index in reversed(range(max(len(stalls) - 8, 0), len(stalls))):
        before = stalls[index]
        if before.source not in HOROVOD_WARNINGS or from_different_coordinators(before, stall):
            continue
        if _repeats(before, stall):
            return index
        if not from_different_sets(before, stall):
            return None
    return None


def _repeats(before: Stall, stall: Stall) -> bool:
    gap = stall.last.time - before.last.time if stall.last.time and before.last.time else None
    if gap is not None and 0 <= gap < 1.5 * stall.seconds:
        unbroken = True  # whatever was printed in between
    elif before.passed:
        return False
    else:
        unbroken = gap is None or not stall.seconds
    if not before.operations or _is_beginning_of(before, stall):
        return True
    # With no header, the earlier one is only the end of a list.
    shared = not before.seconds or not set(before.operations).isdisjoint(stall.operations)
    return unbroken and shared and before.missing_ranks == stall.missing_ranks


def _is_beginning_of(whole: Stall, part: Stall) -> bool:
    """Whether `part` is the same warning, cut off."""
    if not part.operations and not part.missing_ranks:
        return True
    cut_name = any(name.endswith(CUT) for name in part.operations)
    cut_list = part.truncated and part.source != Stall.HOROVOD_BY_RANK
    cut_row = any(row.truncated and len(row.operations) < 6 for row in part.absences)
    # One late rank of several may arrive, but ranks that wait for each other do not.
    rows = len(part.missing_ranks)
    first_rows = len(whole.absences) > 1 and whole.missing_ranks[:rows] == part.missing_ranks[:]
    rows_lost = first_rows and rows < len(whole.missing_ranks) and part.source == whole.source
    known = set(whole.operations)
    return (
        (cut_name or cut_list or cut_row or (rows_lost and _same_rows(whole, part)))
        and set(part.missing_ranks) <= set(whole.missing_ranks)
        and all(name in known or name.endswith(CUT) for name in part.operations)
    )


def _same_rows(whole: Stall, part: Stall) -> bool:
    rows = zip(whole.absences, part.absences)
    return all(ours.operations == theirs.operations for ours, theirs in rows)


def _merge_earlier(before: Stall, stall: Stall) -> None:
    """Merge the earlier report of the same stall into `stall`."""
    if _is_beginning_of(before, stall):
        stall.source, stall.truncated = before.source, True
        del stall.operations[:], stall.absences[:]
        stall.absences.extend(before.absences)
        stall.missing_ranks[:] = before.missing_ranks
        stall.waiting_ranks[:] = before.waiting_ranks
    stall.operations[:] = list(dict.fromkeys([*before.operations, *stall.operations]))[:MAX_NAMES]
    stall.first.CopyFrom(before.first)
    stall.count += before.count
    stall.seconds = stall.seconds or before.seconds
    stall.truncated |= before.truncated
    stall.fatal |= before.fatal
