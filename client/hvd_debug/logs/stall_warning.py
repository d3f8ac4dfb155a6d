"""Horovod's stall warning, in its five forms.

    up to 0.13.5    Stalled ops: a [ready ranks: 0, 2], b [ready ranks: 0, 2]
    to 0.15         Stalled ops:, then a line `a [missing ranks: 1]` for each operation
    0.16.0, 0.16.1  the same, with each line as a log record of its own
    to 0.20.0       Stalled ranks:, then a row `1: [a, b ...]` for each rank
    since           Missing ranks:, then the same rows

The list has no closing line, and other output may stand between its lines.
"""

from __future__ import annotations

import re
from collections.abc import Hashable

from hvd_debug_proto.output_pb2 import Stall

from .journal import Journal
from .lines import Line, as_rank, ranks_in, times_in
from .stalls import CUT, MAX_OPERATIONS

# A terminal may wrap the header anywhere, so it has three cues.
WARNING_CUES = (
    "One or more tensors",
    "remainder of ranks",
    "cause deadlock",
    "issing ranks:",
    "Stalled ranks:",
    "ready ranks:",
)
MAX_STRAY_LINES = 60
MAX_WRAPS = 64
MAX_ENTRY = 1 << 20
MAX_NAME = 1000
MAX_SIZE = 16 << 20  # about the bytes of one warning; a row for each of 200,000 ranks fits
MAX_GAP = 1024  # among the ready ranks, a wider one is taken for a damaged number

# Each branch begins with a plain character, which lets `re` skip ahead.
_LANDMARK = re.compile(
    r"One or more (?P<header>tensors)(?: were|$)"
    r"|ranks for more than (?P<seconds>\d{1,9}) seconds|which will cause deadlock\.?"
    r"|Missing ranks:|Stalled ranks:|\[(?P<listed>missing|ready) ranks:"
    r"|is stalled for (?P<shutdown>longer than)"
)
_ROW = re.compile(
    r"\s*(?P<rank>\d{1,30})(?P<shutdown>!?): "
    r"\[(?P<names>[^\[\]]*(?:\[[^\[\]]{0,40}\][^\[\]]*)*)(?P<end>\]|$)"
)
_WRAPPED_NAMES = re.compile(r"[^\s,]*(?:, ?[^\s,]*)*(?: \.{1,3}\]?)?")
_LETTER = re.compile(r"[^\W\d]")
_NAME_BEFORE = re.compile(r"(?:Stalled ops:|\] ?,)")


class StallWarnings:
    """Follows the warning that each coordinator is printing. Each process set has its own."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.open: dict[int | None, _Warning] = {}

    def read(self, line: Line, cued: bool) -> None:
        # A terminal that wraps a line puts no tag on the rest of it.
        owner = line.rank
        if owner is None and self.open and None not in self.open:
            owner = next(reversed(self.open))
        if cued and owner not in self.open:
            has_lost_its_tag = None in self.open and self.open[None].awaits_list
            self.open[owner] = self.open.pop(None) if has_lost_its_tag else _Warning(self._journal)
        is_used = owner in self.open and self._read(line, owner)
        for rank, warning in list(self.open.items()):
            is_stray = rank != owner or not is_used
            warning.stray_lines = warning.stray_lines + line.weight if is_stray else 0
            if warning.stray_lines > MAX_STRAY_LINES or warning.stall.passed:
                self.open.pop(rank).record()

    def finish(self) -> None:
        for warning in self.open.values():
            warning.record()
        self.open.clear()

    def _read(self, line: Line, owner: int | None) -> bool:
        """Whether the line was part of a warning."""
        warning = self.open[owner]
        text, word_before = warning.rejoined(line.text), warning.last_word
        marks = list(_LANDMARK.finditer(text))
        starts = [mark.start() for mark in marks] + [len(text)]
        is_used, position = warning.read_rows(text[: starts[0]], after_heading=False), 0
        for mark, end in zip(marks, starts[1:]):
            before, after = text[position : mark.start()], text[mark.end() : end]
            position, is_heading = mark.end(), mark[0].endswith("ranks:") and not mark["listed"]
            # A terminal may have wrapped the line after an operation's name.
            name = mark["listed"] and (_last_word(_NAME_BEFORE.split(before)[-1]) or word_before)
            if warning.is_over_at(mark, name):
                warning.record()
                warning = self.open[owner] = _Warning(self._journal)
                at = line.at(min(mark.start(), len(line.text)))
                warning.begin(at, "" if is_heading else before)
            if mark["seconds"]:
                warning.stall.seconds = int(mark["seconds"])
            elif mark["shutdown"]:
                warning.stall.fatal = True
            elif mark["listed"]:
                warning.read_operation(name, mark["listed"], after)
            elif is_heading:
                warning.prefix, warning.label = _prefix_pattern(before), line.label
                warning.read_rows(after, after_heading=True)
        warning.last_word = _last_word(text) or word_before
        return is_used or bool(marks)


class _Warning:
    """What has been read of one warning. Until it begins, only a cue has been seen."""

    def __init__(self, journal: Journal) -> None:
        self.stall = Stall()
        self.stray_lines = 0
        self.prefix: re.Pattern[str] | None = None
        self.label = self.last_word = ""
        self._journal = journal
        self._absences: dict[Hashable, Stall.Absence] = {}  # alike rows or lists share one
        self._names: dict[str, None] = {}
        self._missing: set[int] = set()
        self._ready: set[int] = set()
        self._open_entry = ""  # a row or a list of ranks whose `]` has not come yet
        self._last_row = -1
        self._wraps = self._size = 0

    @property
    def awaits_list(self) -> bool:
        return bool(self.stall.count) and not self._absences

    def is_over_at(self, mark: re.Match[str], name: str) -> bool:
        """Any part begins a new warning if those before it were lost; a list does if it repeats."""
        if mark["listed"]:
            return not self.stall.count or name in self._names or self._last_row >= 0
        return not mark["shutdown"] and bool(mark["header"] or not self.awaits_list)

    def begin(self, line: Line, before: str) -> None:
        place = self._journal.place(line)
        place.time = next(reversed(times_in(before[-400:])), 0)
        self.stall = Stall(first=place, last=place, count=1, coordinator_rank=line.printer)
        self.stall.source = Stall.HOROVOD_BY_RANK
        self._journal.alarms += 1
        self._journal.libraries.add("horovod")
        self._journal.progress.watch(self.stall, line, self._missing)

    def record(self) -> None:
        self._abandon_entry()
        stall = self.stall
        stall.absences.extend(absence for absence in self._absences.values() if absence.ranks)
        stall.operations.extend(self._names)
        stall.missing_ranks.extend(sorted(self._missing))
        stall.waiting_ranks.extend(sorted(self._ready))
        stall.truncated |= not self._absences
        if stall.count and (repeated := self._journal.stalls.add_warning(stall)):
            self._journal.progress.forget(repeated)

    def rejoined(self, text: str) -> str:
        """The line, joined to the unfinished entry before it if it continues that entry."""
        self._wraps = self._wraps + 1 if self._open_entry else 0
        if not self._open_entry or not text.strip():
            return text
        prefix = self.prefix and self.prefix.match(text)
        rest = text[prefix.end() :] if prefix else text
        if self._open_entry.endswith(("$", ">")) or _ROW.match(rest):
            continues = None  # an editor has cut the line, or the next row begins
        elif " ranks:" in self._open_entry:
            continues = re.match(r"[\d, ]*(?:\]|$)", rest)
        else:
            continues = _WRAPPED_NAMES.fullmatch(rest.strip())
        if not continues or self._wraps > MAX_WRAPS or len(self._open_entry) > MAX_ENTRY:
            self._abandon_entry()
            return text
        entry, self._open_entry = self._open_entry, ""
        return self.label + entry + rest

    def read_rows(self, text: str, after_heading: bool) -> bool:
        # Under `srun --label` another task's `3: [INFO]` looks like a row.
        is_ours = after_heading or text.startswith(self.label)
        position = 0
        while is_ours and self.stall.source == Stall.HOROVOD_BY_RANK:
            prefix = self.prefix and self.prefix.match(text, position)
            row = prefix and _ROW.match(text, prefix.end())
            row = row or (None if self.label else _ROW.match(text, position))
            if not row:
                break
            if not row["end"]:
                self._open_entry = row[0]
                return True
            # After other output, a row must be all of its line.
            is_a_part = self.stray_lines and not after_heading and text[row.end() :].strip()
            if is_a_part or not self._add_row(row):
                break
            position = row.end()
        return position > 0

    def read_operation(self, name: str, listed: str, after: str) -> None:
        is_ready = listed == "ready"
        self.stall.source = Stall.HOROVOD_READY_RANKS if is_ready else Stall.HOROVOD_BY_OPERATION
        if rest := after.lstrip("0123456789, "):
            self._add_operation(name, after.removesuffix(rest), is_cut=rest[0] != "]")
        else:
            self._open_entry = f"{name} [{listed} ranks:{after}"

    def _abandon_entry(self) -> None:
        entry, self._open_entry = self._open_entry, ""
        if row := _ROW.match(entry):
            self._add_row(row)
        elif entry:
            name, _, numbers = entry.rpartition(" [")
            self._add_operation(name, numbers, is_cut=True)

    def _add_row(self, row: re.Match[str]) -> bool:
        """False if it cannot be Horovod's, whose rows rise by rank and hold names."""
        rank, listing, is_cut = as_rank(row["rank"]), row["names"].strip(), not row["end"]
        names = [name.strip()[:MAX_NAME] for name in listing.removesuffix("...").split(",", 64)]
        if is_cut and not listing.endswith("..."):
            names[-1] = names[-1].rstrip("$>") + CUT
        names = [name for name in names if name not in ("", CUT)]
        if rank is None:
            self.stall.truncated = True
            return True
        if rank <= self._last_row or not all(map(_LETTER.search, names)) or not (names or is_cut):
            return False
        self._last_row, is_short = rank, is_cut or listing.endswith("...")
        self.stall.fatal |= bool(row["shutdown"])
        if alike := self._add((*names, is_short), [rank], names, is_short):
            alike.ranks.append(rank)
        return True

    def _add_operation(self, name: str, numbers: str, is_cut: bool) -> None:
        """A list that is cut off loses its last number, or all of them if it is of ready ranks."""
        ranks = ranks_in(numbers.rpartition(",")[0] if is_cut else numbers)
        if self.stall.source == Stall.HOROVOD_READY_RANKS:
            ready = set() if is_cut else set(ranks)
            self._ready |= ready
            # The job's size is not given, but every rank below the highest exists.
            highest = max(ready, default=0)
            ranks = sorted(set(range(highest)) - ready) if highest - len(ready) <= MAX_GAP else []
        self.stall.truncated |= is_cut
        if alike := self._add(tuple(ranks), ranks, [name], False):
            alike.operations.append(name)

    def _add(
        self, key: Hashable, ranks: list[int], names: list[str], is_short: bool
    ) -> Stall.Absence | None:
        """Adds an absence, unless there is an alike one, which it returns to be extended."""
        alike = self._absences.get(key)
        self._size += 64 + len(ranks) if alike else 300 + 8 * len(ranks) + sum(map(len, names))
        if self._size > MAX_SIZE or len(self._names) >= MAX_OPERATIONS:
            self.stall.truncated = True
            self._journal.note_gap("A stall warning is too long to keep: its end is left out.")
            return None
        self._names.update(dict.fromkeys(names))
        self._missing.update(ranks)
        self.stall.truncated |= is_short
        if alike is None:
            self._absences[key] = Stall.Absence(ranks=ranks, operations=names, truncated=is_short)
        return alike


def _last_word(text: str) -> str:
    return text[-MAX_NAME:].expandtabs().rstrip().rpartition(" ")[2]


def _prefix_pattern(prefix: str) -> re.Pattern[str] | None:
    """A pattern for the rows' prefix, which is the heading's with another time in it."""
    prefix = prefix.strip()
    if not prefix or len(prefix) > 200:
        return None
    if re.fullmatch(r"\d+:|\[\d+\]", prefix):
        return re.compile(rf"\s*{re.escape(prefix)} ")
    return re.compile(r"\s*" + r"\d{1,20}".join(map(re.escape, re.split(r"\d+", prefix))))
