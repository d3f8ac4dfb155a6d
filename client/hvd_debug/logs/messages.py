"""Declares the messages that programs print, and joins the lines of one that has several.

Most are a `failure` or a `stall`, whose patterns name their fields. One that needs more thought is
a function under `@message`.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from hvd_debug_proto.output_pb2 import LoggedFailure, Stall

from .journal import Journal
from .lines import Line, as_rank, ranks_in

MAX_MATCH = 32_768
MAX_OPEN_MATCHES = 32


@dataclass(frozen=True)
class Message:
    record: Callable[[LogMatch], None]
    cues: Sequence[str]  # words that healthy jobs do not print; only lines with one are searched
    opening: str
    fields: Sequence[str]  # patterns for what may follow, even where a terminal has wrapped it
    defaults: Mapping[str, str] = field(default_factory=dict)  # of fields that are not found
    more_lines: int = 0
    until: str = ""  # ends it before that many lines
    says: str = "{opening}"  # how it is quoted, unless it has the field `sentence`
    needs: str = ""  # a field without which it is some other message
    is_alarm: bool = False


@dataclass
class LogMatch:
    """A message as it was printed, from its opening on, without other ranks' lines."""

    message: Message
    journal: Journal
    opening: re.Match[str]
    line: Line
    text: str
    lines_left: int
    unfinished: bool

    @property
    def before(self) -> str:
        """What stands before the message on its line, as far as a prefix can reach."""
        start = self.opening.start()
        return self.line.text[max(start - 400, 0) : start]

    @cached_property
    def fields(self) -> defaultdict[str, str]:
        """The patterns' named groups, `opening`, `line` and `sentence`. Any other is empty."""
        fields = defaultdict(str, self.message.defaults, opening=self.opening[0])
        fields["line"] = self.text.partition("\n")[0]
        later = (re.search(one, self.text.replace("\n", "")) for one in self.message.fields)
        for found in filter(None, (self.opening, *later)):
            fields.update((name, text) for name, text in found.groupdict().items() if text)
        fields["sentence"] = fields["sentence"] or self.message.says.format_map(fields)
        return fields

    def fail(self, kind: LoggedFailure.Kind.ValueType, sentence: str = "", **details: Any) -> None:
        self.journal.fail(kind, self.line, sentence or self.fields["sentence"], **details)

    def record(self) -> None:
        if needed := self.message.needs:
            if not self.fields[needed]:
                return
            self.journal.alarms += 1 if self.message.is_alarm else 0
        self.message.record(self)


def message(
    cues: Sequence[str], opening: str, *fields: str, **form: Any
) -> Callable[[Callable[[LogMatch], None]], Message]:
    """Turns the function that records a message into the message's description."""
    return lambda record: Message(record, cues, opening, fields, **form)


def failure(kind: LoggedFailure.Kind.ValueType, *form: Any, **more: Any) -> Message:
    """A failure of the rank that prints it, unless `ranks` are given."""
    ranks = more.pop("ranks", None)
    return message(*form, **more)(lambda match: match.fail(kind, ranks=ranks))


def stall(source: Stall.Source.ValueType, *form: Any, **more: Any) -> Message:
    """A time-out of the rank that prints it. `record_stall` lists the fields."""
    return message(*form, is_alarm=True, **more)(lambda match: record_stall(match, source))


def record_stall(match: LogMatch, source: Stall.Source.ValueType, **details: Any) -> None:
    """Records these fields, if the message has them:

    operation           what it waits in
    seconds, ms         how long it has waited
    warning             words which show that it has not given up
    waiter              the rank that waits, if that is not the printer
    told                words which show that late ranks print it too
    arrived, expected   a barrier's count
    missing             the late ranks, by their numbers in a group
    own                 the printer's number in that group, if not 0
    """
    fields, rank = match.fields, match.line.rank
    if fields["missing"] and rank in (None, int(fields["own"] or 0)):  # or else it is a subgroup
        details["missing_ranks"] = ranks_in(fields["missing"])
    if fields["arrived"]:
        details.update(arrived=int(fields["arrived"]), expected=int(fields["expected"] or 0))
    if fields["waiter"] or fields["told"]:
        rank = as_rank(fields["waiter"])
    match.journal.wait(
        source,
        replace(match.line, rank=rank),
        fields["sentence"],
        operations=[fields["operation"]] if fields["operation"] else [],
        fatal=not fields["warning"],
        seconds=int(fields["seconds"] or 0) or int(fields["ms"] or 0) / 1000,
        **details,
    )


def recovery(source: Stall.Source.ValueType, *form: Any) -> Message:
    """Says that this source's warnings are over; with the field `operation`, those about it."""
    return message(*form)(lambda one: one.journal.stalls.end(source, one.fields["operation"]))


class OpenMatches:
    """The messages that are still being printed."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.open: list[LogMatch] = []

    def begin(self, kind: Message, line: Line) -> bool:
        """Returns whether the line begins a message of several lines."""
        openings = list(re.finditer(kind.opening, line.text))
        ends = [opening.start() for opening in openings[1:]] + [len(line.text)]
        for opening, end in zip(openings, ends):
            if (
                kind.is_alarm and not kind.needs
            ):  # at once, as its other lines may be long in coming
                self._journal.alarms += 1
            text = line.text[opening.start() : min(end, opening.start() + MAX_MATCH)]
            rest = (kind.more_lines, line.unfinished) if end == len(line.text) else (0, False)
            at = line.at(opening.start())
            self._keep(LogMatch(kind, self._journal, opening, at, text, *rest))
        return bool(openings and kind.more_lines)

    def extend(self, line: Line) -> bool:
        """Returns whether the line may be a part of an open message."""
        waiting, self.open = self.open, []
        for match in waiting:
            match.lines_left -= 1
            if line.printer in (None, match.line.printer) and line.source == match.line.source:
                if match.opening.re.search(line.body):
                    match.lines_left = 0
                else:
                    match.text += "\n" + line.body[:MAX_MATCH]
                    match.unfinished = line.unfinished
            self._keep(match)
        return bool(waiting)

    def finish(self, keep: int = 0) -> None:
        while len(self.open) > keep:
            self.open.pop(0).record()

    def _keep(self, match: LogMatch) -> None:
        is_full, until = match.lines_left <= 0 or len(match.text) >= MAX_MATCH, match.message.until
        if is_full or (until and re.search(until, match.text)):
            match.record()
        else:
            self.open.append(match)
            self.finish(keep=MAX_OPEN_MATCHES)
