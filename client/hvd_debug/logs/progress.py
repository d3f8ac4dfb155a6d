"""Tells whether a job went on after a warning or an error."""

from __future__ import annotations

import math
import re
from collections import deque
from collections.abc import Hashable, Iterator, Set
from dataclasses import dataclass, field
from itertools import islice
from typing import TypeVar

from hvd_debug_proto.output_pb2 import LoggedFailure, Stall

from .lines import Line

# A line of progress holds one of these, in either case of its first letter.
CUES = (
    *("oss", "tep", "poch", "Iter", "iter", "atch", "ycle", "it/s", "s/it", "/sec", "STEP"),
    "ime =",
)
MAX_WATCHES = 16
MAX_PROCESSES = 4096
LONGEST_PROGRESS_LINE = 400
# How many different steps count as progress. Stuck ranks may still print their step or the next.
SIGNS_NEEDED = 3
# More steps than this do not fit in the 8 KiB that Python holds back from a pipe.
MAX_BUFFERED = 500

_COUNTER = re.compile(
    r"(?:step|epoch|iter|iteration|batch|cycle)(?:_num)?[\s:=#\[\"']{0,8}\d{1,12}"
    r"|(?<![\d/])\d{1,9}/\d{1,9}(?![\d/])"
)
# A counter in a log without line ends. The separator tells it from an operation's name.
_SPACED_COUNTER = re.compile(r"(?:step|iter|iteration|batch)[ :=#]{1,8}\d{1,12}")
_TRAINING = re.compile(r"loss|step|epoch|iter|batch|cycle|it/s|s/it|/sec")
# A solver prints its simulated time, or a table with the step in its first column.
_SOLVER_STEP = re.compile(
    r"(?: *\d{1,7}:)? *(time = +\d[\d.e+-]{0,20}|\d{1,12}(?=(?: +-?\d+\.\d[\de+-]*){3}))"
)
_LEADING_NUMBER = re.compile(r"\s*\d{1,12}\s")
# One rank often does these while the rest wait.
_EVALUATION = re.compile(r"eval|valid|\bval\b|\btest|predict")
_SIDE_WORK = re.compile(rf"{_EVALUATION.pattern}|load|sav(?:e|ing)|checkpoint")
_FRACTION = re.compile(r"(?<![\d/])(\d{1,9}) ?/ ?(\d{1,9})(?![\d/])")
_DONE = re.compile(r"\b(?:training|run|job|simulation) (?:is |has )?(?:complete|finished|done)")

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")
_Signs = dict[Hashable, int]  # the latest different signs of life, each with its offset


def remember(table: dict[_Key, _Value], key: _Key, value: _Value, most: int) -> None:
    """Make this the table's last entry, and forget its first if it then has too many."""
    table.pop(key, None)
    table[key] = value
    if len(table) > most:
        del table[next(iter(table))]


def gist_of(text: str) -> str:
    """What the copies of a message have in common."""
    return re.sub(r"\d+", "0", text[:300])


def _follow(signs: _Signs, offset: int, count: int) -> bool:
    """Whether at least `count` of the signs come after this offset."""
    return next(islice(reversed(signs.values()), count - 1, None), 0) > offset


@dataclass
class _Watch:
    stall: Stall
    offset: int
    time: float
    missing: Set[int]
    is_ending: bool = False
    steps: set[tuple[str, ...]] = field(default_factory=set)
    late_lines: set[int] = field(default_factory=set)

    def read(self, line: Line, step: tuple[str, ...]) -> None:
        stall = self.stall
        # A late rank may be busy and say so; it is the waiting ranks' progress that counts.
        if step and line.printer not in self.missing:
            self.steps.add(step)
        if self.is_ending or (stall.fatal and stall.source != Stall.OTHER):
            stall.passed |= len(self.steps) > MAX_BUFFERED
            return
        # Horovod repeats its warning once in each check time for as long as the stall lasts.
        timed = self.missing and stall.seconds and self.time
        if timed and line.time - self.time > 3 * stall.seconds + 10:
            self.late_lines.add(hash(line.lead))
        stall.passed |= max(len(self.steps), len(self.late_lines)) >= SIGNS_NEEDED


class Progress:
    """Follows one file's steps, and each process's last signs of life."""

    def __init__(self) -> None:
        self.last_step = -1  # its offset
        self.is_done = False  # since the last step, the job has said that its work is done
        self.is_finished = False  # that, or the last step's counters have reached their totals
        self._watches: list[_Watch] = []
        self._steps: _Signs = {}
        self._new_steps = 0
        self._lives: dict[int | str, _Signs] = {}
        # By an error's gist: how often it came again after a new step, and the steps until then.
        self.recurrences: dict[str, tuple[int, int]] = {}
        self._doubt: int | None = None  # the offset of the latest failure, until it is outlived
        self._evicted_at = math.inf  # the offset at which a scheduler first ended the job

    @property
    def watching(self) -> bool:
        return bool(self._watches) or self._doubt is not None

    def watch(self, stall: Stall, line: Line, missing: Set[int] = frozenset()) -> None:
        """Mark the stall as passed once the output shows that."""
        self.forget(stall)
        watch = _Watch(stall, line.offset, line.time, missing)
        self._watches = [*self._watches[1 - MAX_WATCHES :], watch]

    def forget(self, stall: Stall) -> None:
        self._watches = [watch for watch in self._watches if watch.stall is not stall]

    def note_failure(self, failure: LoggedFailure, is_error: bool) -> None:
        """Any failure but an error may be the job's end."""
        self._doubt, gist = failure.place.offset, gist_of(failure.message)
        if failure.kind == failure.EVICTED:
            self._evicted_at = min(self._evicted_at, self._doubt)
        if is_error:
            count, steps_then = self.recurrences.get(gist, (0, self._new_steps))
            count += 1 if self._new_steps > steps_then else 0
            remember(self.recurrences, gist, (count, self._new_steps), MAX_PROCESSES)
        else:
            self.note_ending(self._doubt)

    def note_ending(self, offset: int) -> None:
        """Once a job is ending, a few more steps may only come from flushed buffers."""
        self._doubt = offset
        for watch in self._watches:
            watch.is_ending = True

    def is_routine(self, text: str) -> bool:
        """Whether the job has met this error and gone on, twice."""
        return self.recurrences.get(gist_of(text), (0, 0))[0] >= 2

    def judge(self, failure: LoggedFailure, steps_needed: int) -> None:
        """Note what has followed the failure so far."""
        offset = failure.place.offset
        # A job that a scheduler has ended cannot finish its work, so a later run has.
        was_rerun = self.is_done and offset >= self._evicted_at
        proof = SIGNS_NEEDED if was_rerun else MAX_BUFFERED + 1
        failure.survived |= _follow(self._steps, offset, proof)
        if steps_needed <= SIGNS_NEEDED:
            process = failure.ranks[0] if failure.ranks else failure.log_name
            failure.survived |= _follow(self._lives.get(process, {}), offset, SIGNS_NEEDED)
            failure.progress_followed |= _follow(self._steps, offset, steps_needed)
            failure.progress_followed |= self.is_routine(failure.message)
        failure.progress_followed |= failure.survived

    def read(self, line: Line, is_ordinary: bool) -> None:
        """An ordinary line shows by its time stamp that its process lives. An error does not."""
        text = line.text.lower()
        for offset, step in _steps(text, line.offset):
            if step:
                self._note_step(step, offset)
                self.is_done = False
                self.is_finished = {a == b for a, b in _FRACTION.findall(text[:400])} == {True}
            elif self._doubt is not None and line.printer is None:
                self._note_evaluation(text, offset)
            if sign := step or (is_ordinary and line.time // 300):
                self._note_life(line, sign, offset)
            for watch in self._watches:
                if offset > watch.offset:
                    watch.read(line, step)
        if _DONE.search(text):
            self.is_done = self.is_finished = True
        self._watches = [watch for watch in self._watches if not watch.stall.passed]

    def _note_step(self, step: tuple[str, ...], offset: int) -> None:
        self._new_steps += step not in self._steps
        self.last_step = offset
        remember(self._steps, step, offset, MAX_BUFFERED + 1)
        is_full = len(self._steps) > MAX_BUFFERED
        if self._doubt is not None and is_full and next(iter(self._steps.values())) > self._doubt:
            self._doubt = None

    def _note_evaluation(self, text: str, offset: int) -> None:
        """With no rank on it, it may come from the very process that printed the error."""
        if counters := step_in(_EVALUATION.sub("", text[:LONGEST_PROGRESS_LINE])):
            remember(self._steps, counters, offset, MAX_BUFFERED + 1)

    def _note_life(self, line: Line, sign: Hashable, offset: int) -> None:
        # A pod may hold many processes, and is started again under the same name.
        process = line.source if line.printer is None and "pid=" in line.source else line.printer
        if process is not None and (process in self._lives or len(self._lives) < MAX_PROCESSES):
            remember(self._lives.setdefault(process, {}), sign, offset, SIGNS_NEEDED)


def _steps(text: str, offset: int) -> Iterator[tuple[int, tuple[str, ...]]]:
    """The line's step; or each step in it, if it may be a log that has lost its line ends."""
    if len(text) <= LONGEST_PROGRESS_LINE:
        yield offset, step_in(text)
        return
    yield offset, ()
    for counter in deque(_SPACED_COUNTER.finditer(text), maxlen=MAX_BUFFERED + 1):
        around = text[max(counter.start() - 20, 0) : counter.end() + 20]
        yield offset + counter.start(), step_in(around) and (counter[0],)


def step_in(text: str) -> tuple[str, ...]:
    """The counters in a line of training progress; empty for any other line."""
    if solver := _SOLVER_STEP.match(text):
        return solver.groups()
    if not _TRAINING.search(text) or (_SIDE_WORK.search(text) and "train" not in text):
        return ()
    return tuple(_COUNTER.findall(text) or _LEADING_NUMBER.findall(text[:14]))
