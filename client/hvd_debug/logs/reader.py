"""Turns a stream of output into evidence, and decodes only the lines that can matter."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from hvd_debug_proto.output_pb2 import OutputEvidence

from . import (
    coordination,
    gpus,
    horovod,
    launchers,
    nccl_ras,
    nccl_watchdog,
    network,
    pytorch,
    schedulers,
    serving,
    stall_inspector,
    torchrun,
    tracebacks,
)
from .journal import Journal, quote
from .lines import Line, split_line
from .messages import OpenMatches, messages_of
from .unread import FirstErrorLine
from .word_search import WordSearch

# A longer line is read in pieces.
MAX_LINE = 256 << 10
# This many bytes before each cue, and before a file's end, are searched for signs of progress.
TAIL = 8 << 10

MESSAGES = messages_of(
    *(horovod, pytorch, nccl_watchdog, nccl_ras, coordination, serving),
    *(network, gpus, launchers, torchrun, schedulers),
)
CUES = sorted(
    {*stall_inspector.CUES, *tracebacks.CUES, *(cue for kind in MESSAGES for cue in kind.cues)}
)
_CUE_SEARCH = WordSearch(CUES)
_MESSAGES_OF_CUE = {
    cue: [index for index, kind in enumerate(MESSAGES) if cue in kind.cues] for cue in CUES
}


class LogReader:
    """Reads a job's output, in chunks of any size and in bounded memory."""

    def __init__(self) -> None:
        self._journal = Journal()
        self._matches = OpenMatches(self._journal)
        self._warnings = stall_inspector.StallInspector(self._journal)
        self._tracebacks = tracebacks.Tracebacks(self._journal)
        self._first_error = FirstErrorLine()
        self._file_rank: int | None = None
        self._pending = bytearray()  # the line whose end has not come yet
        self._offset = 0  # of the pending line
        self._tail = b""  # the output just before the pending line
        self._read_until = 0  # the offset after the last line that was decoded

    @property
    def alarms(self) -> int:
        """How many stall warnings and time-outs have been seen, with their repeats."""
        return self._journal.alarms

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
        self._journal.file += 1
        self._journal.log_name = name
        self._file_rank = rank

    def read_ras_report(self, report: Mapping[str, Any]) -> None:
        nccl_ras.read_json(report, self._journal)

    def note_gap(self, sentence: str) -> None:
        """Say that a part of the output could not be read."""
        self._journal.note_gap(sentence)

    def evidence(self) -> OutputEvidence:
        """What the output says if it ends here. Feeding may go on afterwards."""
        ended = deepcopy(self)
        ended._finish_file()
        evidence = ended._journal.evidence()
        evidence.unread_error = quote(ended._first_error.text)
        return evidence

    @property
    def _listening(self) -> bool:
        """Whether the next line matters even without a cue."""
        return (
            self._warnings.listening
            or self._matches.listening
            or self._tracebacks.listening
            or self._journal.progress.listening
        )

    def _take_piece(self) -> bytes:
        """The start of an overlong line, up to where a lost line end is likeliest."""
        cuts = (self._pending.rfind(mark, MAX_LINE // 2, MAX_LINE) for mark in (b"\r", b" [", b" "))
        end = next((cut + 1 for cut in cuts if cut > 0), MAX_LINE)
        piece = bytes(self._pending[:end])
        del self._pending[:end]
        return piece

    def _scan(self, lines: bytes, unfinished: bool = False) -> None:
        self._first_error.read(lines)
        cued = _CUE_SEARCH.offsets(lines)
        start = 0
        while start < len(lines):
            if not self._listening:
                index = bisect_left(cued, start)
                if index == len(cued):
                    break
                start = max(start, lines.rfind(b"\n", start, cued[index]) + 1)
                self._look_back(lines, start)
            end = lines.find(b"\n", start) + 1 or len(lines)
            for line in split_line(
                lines[start:end], self._offset + start, self._file_rank, unfinished
            ):
                self._read(line)
            start = end
            self._read_until = self._offset + end
        self._offset += len(lines)
        self._tail = (self._tail + lines[-TAIL:])[-TAIL:]

    def _read(self, line: Line) -> None:
        cues = _CUE_SEARCH.words_in(line.text)
        if self._matches.listening:
            self._matches.extend(line)
        self._warnings.read(line, not cues.isdisjoint(stall_inspector.CUES))
        self._tracebacks.read(line, not cues.isdisjoint(tracebacks.CUES))
        for index in sorted({index for cue in cues for index in _MESSAGES_OF_CUE[cue]}):
            self._matches.begin(MESSAGES[index], line)
        self._journal.progress.read(line)

    def _look_back(self, lines: bytes, end: int) -> None:
        """Look for progress in the last of the lines that were skipped."""
        skipped = min(self._offset + end - self._read_until, TAIL)
        if not skipped or not self._journal.progress.watching:
            return
        recent = (self._tail + lines[max(end - TAIL, 0) : end])[-skipped:]
        for raw in recent.split(b"\n")[skipped == TAIL : -1]:
            for line in split_line(raw, self._offset + end, self._file_rank, unfinished=False):
                self._journal.progress.read(line)

    def _finish_file(self) -> None:
        self._scan(bytes(self._pending), unfinished=True)
        self._matches.finish()
        self._look_back(b"", 0)
        self._warnings.finish()
        self._tracebacks.finish()
        self._journal.progress.stop()
        self._pending.clear()
        self._read_until = self._offset
