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

from hvd_debug_proto.output_pb2 import Stall

from .journal import Journal
from .lines import Line, as_rank, ranks_in, times_in
from .stall_warnings import MAX_NAME, StallWarning

# A terminal may wrap the header anywhere, so it has three cues.
CUES = (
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

# Each branch begins with a plain character, which lets `re` skip ahead, and its group names it.
_LANDMARK = re.compile(
    r"One or more tensors(?P<header> were|$)"
    r"|ranks for more than (?P<seconds>\d{1,9}) seconds"
    r"|which will cause deadlock(?P<header_end>\.?)"
    r"|Missing ranks(?P<rows>:)|Stalled ranks(?P<older_rows>:)"
    r"|\[(?P<listed>missing|ready) ranks:"
    r"|is stalled for (?P<shutdown>longer than)"
)
_ROW_START = re.compile(r"\s*(\d{1,30})(!?): \[")
_ROW_NAMES = re.compile(r"[^\[\]]*(?:\[[^\[\]]{0,40}\][^\[\]]*)*")
_WRAPPED_NAMES = re.compile(r"[^\s,]*(?:, ?[^\s,]*)*(?: \.{1,3}\]?)?")
_NAME_BEFORE = re.compile(r"(?:Stalled ops:|\] ?,)")


class StallInspector:
    """Follows the warning that each coordinator is printing. Each process set has its own."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._listings: dict[int | None, _Listing] = {}

    @property
    def listening(self) -> bool:
        return bool(self._listings)

    def read(self, line: Line, cued: bool) -> None:
        # A terminal that wraps a line puts no tag on the rest of it.
        owner = line.rank
        if owner is None and self._listings and None not in self._listings:
            owner = next(reversed(self._listings))
        if cued and owner not in self._listings:
            header = self._listings.pop(None) if self._untagged_header() else None
            self._listings[owner] = header or _Listing(self._journal)
        for rank, listing in list(self._listings.items()):
            if rank == owner and listing.read(line):
                listing.stray_lines = 0
            else:
                listing.stray_lines += line.weight
            if listing.stray_lines > MAX_STRAY_LINES or listing.passed:
                self._listings.pop(rank).finish()

    def finish(self) -> None:
        for listing in self._listings.values():
            listing.finish()
        self._listings.clear()

    def _untagged_header(self) -> bool:
        return None in self._listings and self._listings[None].awaits_list


class _Listing:
    """One coordinator's warnings, as they arrive."""

    def __init__(self, journal: Journal) -> None:
        self.stray_lines = 0
        self._journal = journal
        self._warning: StallWarning | None = None
        self._prefix: re.Pattern[str] | None = None
        self._label = ""
        self._open_entry = ""  # a row or a list of ranks whose `]` has not come yet
        self._wraps = 0
        self._word_before = ""

    @property
    def passed(self) -> bool:
        return self._warning is not None and self._warning.stall.passed

    @property
    def awaits_list(self) -> bool:
        return self._warning is not None and not self._warning.listed

    def read(self, line: Line) -> bool:
        """Whether the line was part of a warning."""
        text = self._rejoined(line.text)
        landmarks = list(_LANDMARK.finditer(text))
        starts = [landmark.start() for landmark in landmarks] + [len(text)]
        used = self._read_rows(text[: starts[0]], after_heading=False)
        position = 0
        for landmark, end in zip(landmarks, starts[1:]):
            at = line.at(min(landmark.start(), len(line.text)))
            before, after = text[position : landmark.start()], text[landmark.end() : end]
            self._read_landmark(landmark, before, after, at)
            position = landmark.end()
        if words := text[-MAX_NAME:].rsplit(maxsplit=1):
            self._word_before = words[-1]
        return used or bool(landmarks)

    def finish(self) -> None:
        if self._warning is not None:
            self._abandon_entry()
            self._warning.record()
        self._warning, self._prefix, self._label = None, None, ""

    def _read_landmark(self, mark: re.Match[str], before: str, after: str, line: Line) -> None:
        # Each part of a warning begins a new one if the parts before it were lost.
        warning = self._warning if self.awaits_list else None
        if mark.lastgroup == "header":
            self._begin(line, before)
        elif mark["seconds"]:
            (warning or self._begin(line, before)).stall.seconds = int(mark["seconds"])
        elif mark.lastgroup == "header_end":
            if not warning:
                self._begin(line, before)
        elif mark["rows"] or mark["older_rows"]:
            if not warning:
                self._begin(line, "")
            self._prefix, self._label = _prefix_pattern(before), line.label
            self._read_rows(after, after_heading=True)
        elif mark["listed"]:
            self._read_operation(mark["listed"], before, after, line)
        elif self._warning:
            self._warning.stall.fatal = True

    def _begin(self, line: Line, before: str) -> StallWarning:
        self.finish()
        times = times_in(before[-400:])
        self._warning = StallWarning(self._journal, line, times[-1] if times else 0)
        return self._warning

    def _rejoined(self, text: str) -> str:
        """The line, joined to the unfinished entry before it if it continues that entry."""
        if not self._open_entry:
            self._wraps = 0
        if not self._open_entry or not text.strip():
            return text
        rest = self._without_prefix(text)
        if self._open_entry.endswith(("$", ">")) or _ROW_START.match(rest):
            continues = False  # an editor has cut the line, or the next row begins
        elif " ranks:" in self._open_entry:
            continues = bool(re.match(r"[\d, ]*(?:\]|$)", rest))
        else:
            continues = bool(_WRAPPED_NAMES.fullmatch(rest.strip()))
        too_long = self._wraps >= MAX_WRAPS or len(self._open_entry) > MAX_ENTRY
        if not continues or too_long:
            self._abandon_entry()
            return text
        self._wraps += 1
        entry, self._open_entry = self._open_entry, ""
        return self._label + entry + rest

    def _without_prefix(self, text: str) -> str:
        found = self._prefix.match(text) if self._prefix else None
        return text[found.end() :] if found else text

    def _read_rows(self, text: str, after_heading: bool) -> bool:
        warning = self._warning
        if warning is None or warning.stall.source != Stall.HOROVOD_BY_RANK:
            return False
        # Under `srun --label` another task's `3: [INFO]` looks like a row.
        if not after_heading and not text.startswith(self._label):
            return False
        position, used = 0, False
        while True:
            prefix = self._prefix.match(text, position) if self._prefix else None
            row = prefix and _ROW_START.match(text, prefix.end())
            row = row or (None if self._label else _ROW_START.match(text, position))
            names = row and _ROW_NAMES.match(text, row.end())
            if not row or not names:
                return used
            position = names.end() + 1
            if names.end() == len(text):
                self._open_entry = text[row.start() :]
                return True
            # After other output, a row must be all of its line.
            if self.stray_lines and not after_heading and text[position:].strip():
                return used
            if text[names.end()] != "]" or not warning.add_row(as_rank(row[1]), names[0]):
                return used
            warning.stall.fatal |= bool(row[2])
            used = True

    def _read_operation(self, listed: str, before: str, after: str, line: Line) -> None:
        words = _NAME_BEFORE.split(before[-MAX_NAME:])[-1].split()
        name = words[-1] if words else self._word_before
        rest = after.lstrip("0123456789, ")
        numbers = after[: len(after) - len(rest)]
        warning = self._warning
        if warning is None or warning.is_over_at(name):
            warning = self._begin(line, before)
        ready = listed == "ready"
        warning.stall.source = Stall.HOROVOD_READY_RANKS if ready else Stall.HOROVOD_BY_OPERATION
        if not rest:
            self._open_entry = f"{name} [{listed} ranks:{after}"
        elif rest.startswith("]"):
            warning.add_operation(name, ranks_in(numbers), ready)
        else:
            warning.add_cut_operation(name, numbers, ready)

    def _abandon_entry(self) -> None:
        entry, self._open_entry = self._open_entry, ""
        if self._warning is None or not entry:
            return
        if row := _ROW_START.match(entry):
            self._warning.add_row(as_rank(row[1]), entry[row.end() :], cut=True)
        else:
            name, _, numbers = entry.rpartition(" [")
            self._warning.add_cut_operation(name, numbers, numbers.startswith("ready"))


def _prefix_pattern(prefix: str) -> re.Pattern[str] | None:
    """A pattern for the rows' prefix, which is the heading's with another time in it."""
    prefix = prefix.strip()
    if not prefix or len(prefix) > 200:
        return None
    if re.fullmatch(r"\d+:|\[\d+\]", prefix):
        return re.compile(rf"\s*{re.escape(prefix)} ")
    return re.compile(r"\s*" + r"\d{1,20}".join(map(re.escape, re.split(r"\d+", prefix))))
