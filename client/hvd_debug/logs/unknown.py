"""Reads the lines that no message's rule knows: do they speak of waiting, or look like errors?

Healthy jobs print such words too, so they count only by what follows them.
"""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field

from hvd_debug_proto.output_pb2 import Error, LoggedFailure, Stall

from ..diagnosis.error_kinds import OUTSIDE_THE_JOB, PEER, TIME_OUT, classify
from .journal import Journal
from .lines import Line
from .progress import gist_of

UNKNOWN_CUES = (
    *("ERROR", "FATAL", "CRITICAL", "rror", "atal ", "ailed", " fault", "severe", "ssertion"),
    *("Abort", "panic", "annot ", "nable to", "of memory"),
    *("imeout", "imed out", "imes out", "ime-out", "TIMEOUT", "aiting", "peer", "remote"),
)
REPEATS_NEEDED = 3
MAX_LINES_AFTER = 30  # ordinary ones, after which a time-out is taken as outlived
MAX_WAITERS = 1 << 15

_ERROR = re.compile(
    r"(?<![A-Za-z=./-])(?:ERROR|FATAL|CRITICAL)(?![\w=])|(?:^|\[)[EF]\d{3,4} \d\d:|\[[EF] "
    r"|\b(?:[Ee]rror\]?: +(?![-+]?\d|nan|inf|tensor\()\S|Error in |[Ff]atal (?:error|signal))"
    r"|\bfailed with |Assertion .{0,300}failed|\bAborted\b|\bpanic(?::|ked)|(?<!page) fault\b"
    r"|\bsevere \("
)
_TROUBLE = re.compile(
    r"(?i)\b(?:error(?!s?[ :=]*[-+]?\d*\.\d)|failed|cannot|unable to|abort\w*|out of memory)\b"
)
_HARMLESS = re.compile(
    r"(?<!NCCL )\bWARN(?:ING)?\b|\bINFO\b|\bDEBUG\b|(?:^|\[)[IW]\d{3,4} |Warning: |[Rr]etrying"
)
_WAITING = re.compile(r"(?i)\b(?:still waiting|waiting (?:for|on|in|at|to))\b")
# A setting, such as `timeout: 600` or `--timeout 600`, or a line of a script.
_SETTING = re.compile(
    r"(?i)time-?out\S{0,12} ?(?:[:=.]+|is|(?:set )?to|of)? *(?:[\d:]+|none|true|false)"
    r"|[-_]time-?out|^\s*[#+].*"
)


@dataclass
class _Waiting:
    """A run of lines that speak of waiting."""

    first: Line
    last: Line
    has_timed_out: bool = False
    is_error: bool = False
    repeats: Counter[tuple[int | None, str]] = field(default_factory=Counter)
    lines_after: int = 0


class UnknownLines:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.waiting: _Waiting | None = None

    def read(self, line: Line) -> bool:
        """Returns whether it is an ordinary line."""
        text = line.body
        is_harmless = _HARMLESS.search(text)
        is_error = not is_harmless and bool(line.is_error or _ERROR.search(text))
        if is_error or (not is_harmless and _TROUBLE.search(text)):
            self._journal.note_error_line(line, is_error)
        has_timed_out = bool(TIME_OUT.search(text) and TIME_OUT.search(_SETTING.sub("", text)))
        is_final = is_error or (not is_harmless and "imed out" in text)
        if has_timed_out and is_final and classify(text[:2000]) == Error.TIMED_OUT:
            self._journal.give_up(line, text)
            return False
        gave_up = has_timed_out or (is_error and bool(PEER.search(text)))
        if (gave_up or _WAITING.search(text)) and not OUTSIDE_THE_JOB.search(text):
            self._note_wait(line, text, gave_up, is_error)
            return False
        is_ordinary = bool(text[:2].strip()) and not is_error
        if (waiting := self.waiting) and is_ordinary:
            waiting.lines_after += 1
            if not waiting.has_timed_out or waiting.lines_after > MAX_LINES_AFTER:
                self.waiting = None
        return is_ordinary

    def settle(self) -> None:
        """Decide on the waiting, if a step or a failure has come after it."""
        waiting, failure = self.waiting, self._journal.last_failure
        if waiting is None:
            return
        if failure and failure.place.offset > waiting.last.offset:
            self._end(waiting, _explains(waiting, failure))
        elif self._journal.progress.last_step > waiting.last.offset + len(waiting.last.text):
            self.waiting = None

    def finish(self) -> None:
        """With no ending shown, it is a stall only if it is just about the file's last word."""
        self.settle()
        if waiting := self.waiting:
            is_last = 4 * waiting.lines_after < sum(waiting.repeats.values())
            self._end(waiting, is_last and not self._journal.progress.is_finished)

    def _note_wait(self, line: Line, text: str, has_timed_out: bool, is_error: bool) -> None:
        waiting = self.waiting = self.waiting or _Waiting(line, line)
        if has_timed_out and not waiting.has_timed_out:
            waiting.first = line
        waiting.has_timed_out |= has_timed_out
        waiting.is_error |= has_timed_out and is_error
        waiting.last, waiting.lines_after = line, 0
        if len(waiting.repeats) < MAX_WAITERS:
            waiting.repeats[line.printer, gist_of(text)] += 1

    def _end(self, waiting: _Waiting, has_lasted: bool) -> None:
        self.waiting, counts = None, waiting.repeats.values()
        is_repeated = (sum(counts) if waiting.has_timed_out else max(counts)) >= REPEATS_NEEDED
        if has_lasted and (is_repeated or waiting.is_error):
            stall = self._journal.wait(Stall.OTHER, waiting.first, waiting.first.text)
            stall.count += sum(counts) - 1
            stall.waiting_ranks.extend({rank for rank, _ in waiting.repeats if rank is not None})


def _explains(waiting: _Waiting, failure: LoggedFailure) -> bool:
    """Whether the failure can be how the wait ended, as opposed to what it waited for."""
    if failure.kind not in (failure.RAISED, failure.KILLED, failure.EXITED):
        return True
    waiters = {rank for rank, _ in waiting.repeats}
    is_a_waiter = None in waiters or waiters >= set(failure.ranks)
    # A kernel that gives up traps, and the next call on its GPU fails.
    is_native = failure.kind != failure.RAISED or re.search("Runtime|CUDA|HIP", failure.message)
    return waiting.has_timed_out and is_a_waiter and bool(is_native) and not failure.error_kind
