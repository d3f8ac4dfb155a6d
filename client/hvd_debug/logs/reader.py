"""Turns a stream of output into evidence, and decodes only the lines that can matter."""

from __future__ import annotations

from bisect import bisect_left
from copy import deepcopy

from hvd_debug_proto.output_pb2 import OutputEvidence

from . import exits, frameworks, nccl_ras, nccl_watchdog, network, progress
from .journal import Journal
from .lines import Line, split_line
from .messages import Message, OpenMatches
from .stall_warning import WARNING_CUES, StallWarnings
from .tracebacks import TRACEBACK_CUES, Tracebacks
from .unknown import UNKNOWN_CUES, UnknownLines
from .word_search import WordSearch

# A longer line is read in pieces.
MAX_LINE = 256 << 10
# This many bytes before each cue, and before a file's end, are read too.
TAIL = 8 << 10

_MODULES = (frameworks, nccl_watchdog, nccl_ras, network, exits)
MESSAGES = [one for module in _MODULES for one in vars(module).values() if isinstance(one, Message)]
CUES = sorted({*WARNING_CUES, *TRACEBACK_CUES, *(cue for kind in MESSAGES for cue in kind.cues)})
_CUE_SEARCH = WordSearch(CUES)
# Healthy jobs may print these on every line, so their lines are read within an allowance.
_COMMON_CUES = (*UNKNOWN_CUES, *nccl_watchdog.SIZE_CUES)
_COMMON_SEARCH = {False: WordSearch(_COMMON_CUES), True: WordSearch(_COMMON_CUES + progress.CUES)}


class _Allowance:
    """Allows something `burst` times at once, and then once for each `cost` bytes of output."""

    def __init__(self, burst: int, cost: int) -> None:
        self._burst, self._cost = burst, cost
        self.next_offset = -burst * cost

    def take(self, offset: int, times: int = 1) -> bool:
        if offset < self.next_offset:
            return False
        self.next_offset = max(self.next_offset, offset - self._burst * self._cost)
        self.next_offset += times * self._cost
        return True


class LogReader:
    """Reads a job's output, in chunks of any size and in bounded memory."""

    def __init__(self) -> None:
        self.journal = Journal()
        self._matches = OpenMatches(self.journal)
        self._warnings = StallWarnings(self.journal)
        self._tracebacks = Tracebacks(self.journal)
        self._unknown = UnknownLines(self.journal)
        self._common_lines = _Allowance(5000, 128 << 10)
        self._looks_back = _Allowance(30, 64 << 20)
        self._looks_for_tables = _Allowance(10, 64 << 20)
        self._file_rank: int | None = None
        self._pending = bytearray()  # the line whose end has not come yet
        self._offset = 0  # of the pending line
        self._tail = b""  # the output just before the pending line
        self._read_until = 0  # the offset after the last line that was decoded

    @property
    def alarms(self) -> int:
        """How many stall warnings and time-outs have been seen, with their repeats."""
        return self.journal.alarms

    def feed(self, data: bytes) -> None:
        for start in range(0, len(data), MAX_LINE):
            block = data[start : start + MAX_LINE]
            first_end = block.find(b"\n") + 1
            self._pending += block[:first_end] if first_end else block
            while len(self._pending) > MAX_LINE:
                self._scan(self._take_piece())
            if first_end:
                last_end = block.rfind(b"\n") + 1
                self._scan(bytes(self._pending))
                self._scan(block[first_end:last_end])
                self._pending = bytearray(block[last_end:])

    def begin_file(self, rank: int | None = None, name: str = "") -> None:
        """Start another file. Its untagged lines are taken as those of `rank`."""
        self._finish_file()
        self.journal.file += 1
        self.journal.log_name = name
        self._file_rank = rank

    def evidence(self) -> OutputEvidence:
        """What the output says if it ends here. Feeding may go on afterwards."""
        ended = deepcopy(self)
        ended._finish_file()
        return ended.journal.evidence()

    def _take_piece(self) -> bytes:
        """The start of an overlong line, up to where a lost line end is likeliest."""
        cuts = (self._pending.rfind(mark, MAX_LINE // 2, MAX_LINE) for mark in (b"\r", b" [", b" "))
        end = next((cut + 1 for cut in cuts if cut > 0), MAX_LINE)
        piece = bytes(self._pending[:end])
        del self._pending[:end]
        return piece

    def _scan(self, lines: bytes, unfinished: bool = False) -> None:
        if b"\xc2" in lines:  # a page that was copied from a browser has no-break spaces
            lines = lines.replace(b"\xc2\xa0", b" ")
        cued = [*_CUE_SEARCH.offsets(lines), len(lines)]
        start = 0
        while start < len(lines):
            if not (self._warnings.open or self._matches.open or self._tracebacks.listening):
                start = self._skip(lines, start, cued[bisect_left(cued, start)])
                if start == len(lines):
                    break
            end = lines.find(b"\n", start) + 1 or len(lines)
            raw = lines[start:end]
            for line in split_line(raw, self._offset + start, self._file_rank, unfinished):
                self._read(line)
            start = end
            self._read_until = self._offset + end
        self._offset += len(lines)
        self._tail = (self._tail + lines[-TAIL:])[-TAIL:]

    def _skip(self, lines: bytes, start: int, cue: int) -> int:
        """Where the next line to read begins: that of the `cue`, or one with a common cue."""
        end = cue if cue == len(lines) else max(start, lines.rfind(b"\n", start, cue) + 1)
        allowed = self._common_lines.next_offset - self._offset
        at = start if allowed <= start else lines.find(b"\n", allowed - 1) + 1 or end
        if not self._unknown.waiting:
            at = _COMMON_SEARCH[self.journal.progress.watching].first(lines, at, end)
        if at < end:
            at = max(start, lines.rfind(b"\n", start, at) + 1)
            has_skipped = self.journal.progress.watching and self._offset + at > self._read_until
            if has_skipped and self._looks_for_tables.take(self._offset + at):
                self._look_back(lines, at)  # a table of steps has no cue
            # A long line may hold many, as a progress bar's does.
            length = (lines.find(b"\n", at) + 1 or end) - at
            self._common_lines.take(self._offset + at, 1 + length // 200)
            return at
        if cue < len(lines):
            self._look_back(lines, end)
        return end

    def _read(self, line: Line) -> None:
        cues, entries = _CUE_SEARCH.words_in(line.text), self.journal.entries
        is_warning = not cues.isdisjoint(WARNING_CUES)
        is_known = self._matches.extend(line) or is_warning
        self._warnings.read(line, is_warning)
        is_known |= self._tracebacks.read(line, not cues.isdisjoint(TRACEBACK_CUES))
        for kind in MESSAGES if cues.difference(WARNING_CUES) else ():
            is_known |= not cues.isdisjoint(kind.cues) and self._matches.begin(kind, line)
        self._read_rest(line, is_known or entries != self.journal.entries, bool(cues))

    def _read_rest(self, line: Line, is_known: bool = False, is_cued: bool = False) -> None:
        nccl_watchdog.read_size(line, self.journal)
        is_ordinary = not is_known and self._unknown.read(line)
        self.journal.progress.read(line, is_ordinary and not is_cued)
        self._unknown.settle()

    def _look_back(self, lines: bytes, end: int) -> None:
        """Read the last of the lines that were skipped."""
        offset = self._offset + end
        skipped = min(offset - self._read_until, TAIL)
        is_needed = self.journal.progress.watching or self._unknown.waiting
        if not skipped or not (is_needed or self._looks_back.take(offset)):
            return
        recent = (self._tail + lines[max(end - TAIL, 0) : end])[-skipped:]
        offset -= skipped
        for index, raw in enumerate(recent.split(b"\n")[:-1]):
            if index or skipped < TAIL:  # otherwise it has lost its start
                for line in split_line(raw, offset, self._file_rank):
                    self._read_rest(line)
            offset += len(raw) + 1

    def _finish_file(self) -> None:
        self._scan(bytes(self._pending), unfinished=True)
        self._matches.finish()
        self._look_back(b"", 0)
        self._warnings.finish()
        self._tracebacks = Tracebacks(self.journal)
        self._unknown.finish()
        self.journal.end_file()
        self._pending.clear()
        self._read_until = self._offset
