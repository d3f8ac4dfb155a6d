"""How a family describes its messages, and the gathering of those that span lines."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass

from .journal import Journal
from .lines import Line

MAX_PASSAGE = 32_768
MAX_OPEN_PASSAGES = 32


@dataclass(frozen=True)
class Message:
    """One kind of message. Only a line that holds one of `cues` is searched for `opening`."""

    cues: tuple[str, ...]
    opening: re.Pattern[str]
    record: Callable[[LogMatch, Journal], None]
    more_lines: int
    until: re.Pattern[str] | None
    alarm: bool


@dataclass
class LogMatch:
    """A message as it was printed, from its opening on, without other ranks' lines."""

    message: Message
    opening: re.Match[str]
    line: Line
    text: str
    lines_left: int
    unfinished: bool

    @property
    def first_line(self) -> str:
        return self.text.partition("\n")[0]

    def find(self, pattern: str) -> str | None:
        """The pattern's first group, even if a terminal has wrapped the message."""
        found = re.search(pattern, self.text.replace("\n", ""))
        return found[1] if found else None

    @property
    def complete(self) -> bool:
        until = self.message.until
        return (
            self.lines_left <= 0
            or len(self.text) >= MAX_PASSAGE
            or bool(until and until.search(self.text))
        )


Recorder = Callable[[LogMatch, Journal], None]


def message(
    *cues: str, opening: str, more_lines: int = 0, until: str = "", alarm: bool = False
) -> Callable[[Recorder], Message]:
    """Turns the function that records a message into the message's description."""

    def describe(record: Recorder) -> Message:
        end = re.compile(until) if until else None
        return Message(cues, re.compile(opening), record, more_lines, end, alarm)

    return describe


def messages_of(*modules: object) -> list[Message]:
    return [m for module in modules for m in vars(module).values() if isinstance(m, Message)]


class Passages:
    """The messages that are still being printed."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._open: list[LogMatch] = []

    @property
    def listening(self) -> bool:
        return bool(self._open)

    def begin(self, kind: Message, line: Line) -> None:
        openings = list(kind.opening.finditer(line.text))
        ends = [opening.start() for opening in openings[1:]] + [len(line.text)]
        for opening, end in zip(openings, ends):
            self._journal.alarms += kind.alarm
            text = line.text[opening.start() : min(end, opening.start() + MAX_PASSAGE)]
            at = line.at(opening.start())
            last = end == len(line.text)
            more_lines = kind.more_lines if last else 0
            self._keep(LogMatch(kind, opening, at, text, more_lines, last and line.unfinished))

    def extend(self, line: Line) -> None:
        waiting, self._open = self._open, []
        for passage in waiting:
            passage.lines_left -= 1
            if line.printer in (None, passage.line.printer):
                text = line.text[len(line.label) :]
                if passage.message.opening.search(text):
                    passage.lines_left = 0
                else:
                    passage.text += "\n" + text[:MAX_PASSAGE]
                    passage.unfinished = line.unfinished
            self._keep(passage)

    def finish(self) -> None:
        while self._open:
            self._record(self._open.pop(0))

    def _keep(self, passage: LogMatch) -> None:
        if passage.complete:
            self._record(passage)
            return
        self._open.append(passage)
        if len(self._open) > MAX_OPEN_PASSAGES:
            self._record(self._open.pop(0))

    def _record(self, passage: LogMatch) -> None:
        passage.message.record(passage, self._journal)
