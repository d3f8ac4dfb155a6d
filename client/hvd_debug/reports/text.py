"""The verdict for a terminal: the answer first, and about one screen for a job of any size."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import IO, Optional

import click

from hvd_debug_proto.snapshot_pb2 import Snapshot

from ..ranks import named, ranges
from ..verdict import Finding, Location, Verdict
from ..wording import describe_step_time, duration, file_and_line
from .finding_facts import Aside, Fact, describe, describe_straggler, heading
from .grouping import alike
from .job_facts import inferred_numbers
from .plain import Terminal, accept_any_text, cut, encodable, printable, terminal_of
from .short_names import ShortNames
from .stack_text import stack_lines
from .stack_tree import merged_stacks

COLOURS = {"hung": "red", "failed": "red", "progressing": "green"}
COLOURS |= dict.fromkeys(("delayed", "unknown"), "yellow")
_FULL_FINDINGS = 2
_ROWS = 4  # of most blocks
_TREE_ROWS = 10
_LONGEST_ROW = 500
_LABEL_WIDTH = 15
# What a row's further lines are indented by: a tree's lines, and a column of ranks.
_ROW_START = re.compile(r"[ │├└─]*(?:[\d,-]+  +)?")

_Row = tuple[Optional[str], str]  # a label and its text. A headline has no column of labels
_BLANK = (None, "")


def print_verdict(verdict: Verdict, snapshot: Snapshot | None, file: IO[str]) -> None:
    accept_any_text(file)
    click.echo(for_terminal(verdict, snapshot, terminal_of(file)), file, color=True)


def render(verdict: Verdict, snapshot: Snapshot | None) -> str:
    return for_terminal(verdict, snapshot, Terminal()) + "\n"


def for_terminal(verdict: Verdict, snapshot: Snapshot | None, terminal: Terminal) -> str:
    text = "\n".join(_lines(verdict, snapshot, terminal.width, terminal.encoding))
    return text if terminal.has_colour else click.unstyle(text)


def _lines(
    verdict: Verdict, snapshot: Snapshot | None, width: int | None, encoding: str
) -> Iterator[str]:
    names = ShortNames(verdict)
    for index, (label, text) in enumerate(_rows(verdict, snapshot or Snapshot())):
        text = printable(cut(names.within(text[: 10 * _LONGEST_ROW]), _LONGEST_ROW))
        hanging = "" if label is None else _hanging_indent(text)
        text, hanging = encodable(text, encoding), encodable(hanging, encoding)
        room = width and width - (0 if label is None else _LABEL_WIDTH)
        for number, line in enumerate(_wrapped(text, room, hanging)):
            if label is not None:
                yield f"  {click.style(('' if number else label).ljust(12), dim=True)} {line}"
            elif index == number == 0:
                status, colon, rest = line.partition(":")
                status = click.style(status + colon, fg=COLOURS[heading(verdict)], bold=True)
                yield status + click.style(rest, bold=True)
            else:
                yield line and click.style(line, bold=True)


def _hanging_indent(text: str) -> str:
    start = _ROW_START.match(text)
    return re.sub("[^│]", " ", start[0].replace("├", "│")) if start else ""


def _wrapped(text: str, width: int | None, hanging: str) -> list[str]:
    if not width or len(text) * (1 if text.isascii() else 2) <= width:
        return [text]
    # rich knows which characters are two columns wide. It is slow to load, so only now.
    from rich.console import Console
    from rich.text import Text

    indent = min(len(hanging), width // 2)
    pieces = Text(text[indent:]).wrap(Console(), width - indent, overflow="fold")
    starts = [text[:indent]] + [hanging[:indent]] * len(pieces)
    return [(start + piece.plain).rstrip() for start, piece in zip(starts, pieces)]


def _rows(verdict: Verdict, snapshot: Snapshot) -> Iterator[_Row]:
    lasted = "" if verdict.hung_seconds is None else f" for {duration(verdict.hung_seconds)}"
    yield None, f"{heading(verdict).upper()}{lasted}: {verdict.summary}"
    for index, finding in enumerate(verdict.findings[:_FULL_FINDINGS]):
        if index:
            yield from (_BLANK, (None, f"Also: {finding.summary}"))
        yield _BLANK
        yield from _facts(describe(finding, verdict))
    for straggler in verdict.stragglers[:_FULL_FINDINGS]:
        yield from (_BLANK, (None, f"Straggler: {straggler.summary}"), _BLANK)
        yield from _facts(describe_straggler(straggler))
    tree = merged_stacks(verdict, snapshot, brief=True) if verdict.status != "progressing" else []
    blocks = [
        _block("Also", list(map(_in_brief, verdict.findings[_FULL_FINDINGS:]))),
        _block("Also slow", [each.summary for each in verdict.stragglers[_FULL_FINDINGS:]]),
        _block("Trend", [trend.summary for trend in verdict.trends]),
        _block("Step time", _step_times(verdict), _TREE_ROWS),
        _block("Stacks", stack_lines(tree), _TREE_ROWS),
        _block("Note", inferred_numbers(snapshot)),
        _block("Not seen", _unseen(verdict)),
    ]
    for block in filter(None, blocks):
        yield from (_BLANK, *block)


def _step_times(verdict: Verdict) -> list[str]:
    """Only if ranks were sampled, which the user or a straggler has asked for."""
    if all(one.input is None for one in verdict.step_times):
        return []
    return [f"{named(one.ranks)}: {describe_step_time(one)}" for one in verdict.step_times]


def _facts(facts: list[Fact]) -> Iterator[_Row]:
    for fact in facts:
        columns = [ranges(line.ranks) if line.ranks else "" for line in fact.lines[: fact.rows + 1]]
        width = max(map(len, columns[: fact.rows]))
        texts = [
            (f"{ranks:{width}}  " if width else "") + "  ".join(map(_word, line.words))
            for ranks, line in zip(columns, fact.lines)
        ]
        yield from _block(fact.label, texts, fact.rows)


def _word(word: str | Location) -> str:
    if isinstance(word, Location):
        return f"{file_and_line(word)} in {word.function}      {word.source}".rstrip()
    return f"   {word}" if isinstance(word, Aside) else word


def _in_brief(finding: Finding) -> str:
    return finding.summary + (f" ({file_and_line(finding.location)})" if finding.location else "")


def _unseen(verdict: Verdict) -> list[str]:
    gaps = alike(((tuple(gap.ranks), gap.why, gap.remedy), gap.what) for gap in verdict.unseen)
    return [
        f"{', '.join(what)}{f' of {named(ranks)}' if ranks else ''}: {why}. {remedy}".rstrip()
        for (ranks, why, remedy), what in gaps.items()
    ]


def _block(label: str, texts: list[str], most: int = _ROWS) -> list[_Row]:
    if len(texts) > most:
        texts = [*texts[:most], "… more with --json or --html"]
    return [("" if index else label, text) for index, text in enumerate(texts)]
