"""Tells whether a job went on after a warning or an error."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator, Set
from dataclasses import dataclass, field

from hvd_debug_proto.output_pb2 import LoggedFailure, Stall

from .lines import Line

# How many lines are read for progress after a warning or an error. Reading them all is slow.
LINES_WATCHED = 300
MAX_WATCHES = 16
LONGEST_PROGRESS_LINE = 400
# How many different steps count as progress. Stuck ranks may still print their step or the next.
SIGNS_NEEDED = 3
# More steps than this do not fit in the 8 KiB that Python holds back from a pipe.
MAX_BUFFERED = 500

_COUNTER = re.compile(
    r"(?:step|epoch|iter|iteration|batch)[\s:=#\[]{0,8}\d{1,12}|(?<![\d/])\d{1,9}/\d{1,9}(?![\d/])"
)
# A counter in a log without line ends. The separator tells it from an operation's name.
_SPACED_COUNTER = re.compile(r"(?:step|iter|iteration|batch)[ :=#]{1,8}\d{1,12}")
_TRAINING = re.compile(r"loss|step|epoch|iter|batch|it/s|s/it|/sec")
_LEADING_NUMBER = re.compile(r"\s*\d{1,12}\s")
# One rank often does these while the rest wait.
_SIDE_WORK = re.compile(r"eval|valid|\bval\b|\btest|predict|load|sav(?:e|ing)|checkpoint")


@dataclass
class _Watch:
    subject: Stall | LoggedFailure
    offset: int
    time: float
    missing: Set[int]
    steps: set[tuple[str, ...]] = field(default_factory=set)
    own_steps: set[tuple[str, ...]] = field(default_factory=set)
    late_lines: set[int] = field(default_factory=set)


class Progress:
    """Marks a stall as passed, or a failure as survived, once the output shows it."""

    def __init__(self) -> None:
        self._watches: list[_Watch] = []
        self._lines_left = 0

    @property
    def watching(self) -> bool:
        return bool(self._watches)

    @property
    def listening(self) -> bool:
        return self._lines_left > 0 and self.watching

    def watch(
        self, subject: Stall | LoggedFailure, line: Line, missing: Set[int] = frozenset()
    ) -> None:
        self.forget(subject)
        watch = _Watch(subject, line.offset, line.time, missing)
        self._watches = [*self._watches[1 - MAX_WATCHES :], watch]
        self._lines_left = LINES_WATCHED

    def forget(self, subject: Stall | LoggedFailure) -> None:
        self._watches = [watch for watch in self._watches if watch.subject is not subject]

    def stop(self, stalls_only: bool = False) -> None:
        """Stop watching, as the job is ending. Later progress lines come from flushed buffers."""
        self._watches = [
            watch for watch in self._watches if stalls_only and not isinstance(watch.subject, Stall)
        ]

    def read(self, line: Line) -> None:
        if not self._watches:
            return
        self._lines_left -= line.weight
        for offset, step in _steps(line):
            self._watches = [
                watch
                for watch in self._watches
                if offset <= watch.offset or not _update_watch(watch, line, step)
            ]


def _update_watch(watch: _Watch, line: Line, step: tuple[str, ...]) -> bool:
    """Notes what the line shows, and returns whether the question is now closed."""
    subject = watch.subject
    if isinstance(subject, Stall):
        if subject.fatal:
            return True
        # A late rank may be busy and say so; it is the waiting ranks' progress that counts.
        if step and line.printer not in watch.missing:
            watch.steps.add(step)
        # Horovod repeats its warning once in each check time for as long as the stall lasts.
        timed = watch.missing and subject.seconds and watch.time
        if timed and line.time - watch.time > 3 * subject.seconds + 10:
            watch.late_lines.add(line.offset)
        subject.passed |= max(len(watch.steps), len(watch.late_lines)) >= SIGNS_NEEDED
        return subject.passed
    if step:
        watch.steps.add(step)
        if line.printer in subject.ranks:
            watch.own_steps.add(step)
    subject.progress_followed = len(watch.steps) >= SIGNS_NEEDED
    subject.survived = len(watch.own_steps) >= SIGNS_NEEDED or len(watch.steps) > MAX_BUFFERED
    return subject.survived


def _steps(line: Line) -> Iterator[tuple[int, tuple[str, ...]]]:
    """The line's step; or each step in it, if it may be a log that has lost its line ends."""
    text = line.text.lower()
    if len(text) <= LONGEST_PROGRESS_LINE:
        yield line.offset, step_in(text)
        return
    yield line.offset, ()
    last_counters = deque(_SPACED_COUNTER.finditer(text), maxlen=LINES_WATCHED)
    for counter in last_counters:
        around = text[max(counter.start() - 20, 0) : counter.end() + 20]
        yield line.offset + counter.start(), step_in(around) and (counter[0],)


def step_in(text: str) -> tuple[str, ...]:
    """The counters in a line of training progress; empty for any other line."""
    if not _TRAINING.search(text) or (_SIDE_WORK.search(text) and "train" not in text):
        return ()
    return tuple(_COUNTER.findall(text) or _LEADING_NUMBER.findall(text[:14]))
