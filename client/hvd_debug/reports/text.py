"""The verdict for a terminal: the answer first, and one screen at any size."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import IO

import click

from hvd_debug_proto.frames import innermost_own, source_line
from hvd_debug_proto.report_pb2 import Frame
from hvd_debug_proto.snapshot_pb2 import Snapshot

from ..ranks import RankSet, named, ranges
from ..verdict import Finding, Location, Side, Verdict
from ..wording import describe_difference, some
from .plain import accept_any_text, printable
from .stack_tree import Branch, library_of, merged_stacks

_FULL_FINDINGS = 2
_BRIEF_FINDINGS = 4
_ROWS = 4  # of sides, differences and gaps
_TREE_ROWS = 10
_TREE_BRANCHES = 4
_TREE_FRAMES = 4
_LONGEST = 300
COLOURS = {"hung": "red", "failed": "red", "progressing": "green", "unknown": "yellow"}


def print_verdict(verdict: Verdict, snapshot: Snapshot | None, file: IO[str]) -> None:
    accept_any_text(file)
    colour = file.isatty() and not os.environ.get("NO_COLOR")
    click.echo("\n".join(_lines(verdict, snapshot)), file, color=colour)


def render(verdict: Verdict, snapshot: Snapshot | None) -> str:
    return click.unstyle("\n".join(_lines(verdict, snapshot))) + "\n"


def _lines(verdict: Verdict, snapshot: Snapshot | None) -> Iterator[str]:
    status = verdict.status.upper()
    if verdict.hung_seconds is not None:
        status += f" for {verdict.hung_seconds:.0f} s"
    status = click.style(f"{status}:", fg=COLOURS[verdict.status], bold=True)
    yield f"{status} {click.style(_safe(verdict.summary), bold=True)}"
    for index, finding in enumerate(verdict.findings[:_FULL_FINDINGS]):
        if index:
            yield from ("", click.style(f"Also: {_safe(finding.summary)}", bold=True))
        yield ""
        yield from _finding(finding, verdict)
    rest = verdict.findings[_FULL_FINDINGS:]
    blocks = [
        _block("Also", [f.summary + _at(f.location) for f in rest], _BRIEF_FINDINGS),
        _block("Stacks", _tree(snapshot), _TREE_ROWS) if verdict.status != "progressing" else [],
        _block("Not seen", _unseen(verdict), _ROWS),
    ]
    for block in filter(None, blocks):
        yield from ("", *block)


def _finding(finding: Finding, verdict: Verdict) -> Iterator[str]:
    if finding.sides:
        yield from _block("Waiting on", _sides(finding.sides), 2 * _ROWS)
    elif finding.operations:
        yield from _block("Waiting on", [some(finding.operations) + _submitted(finding, verdict)])
    state = [finding.doing] if finding.doing else []
    if finding.location and not finding.sides:
        state.append(_place(finding.location))
    subject = f"Rank {finding.ranks[0]} is" if len(finding.ranks) == 1 else "They are"
    yield from _block(subject if finding.doing else "Where", state)
    # Evidence that no other row shows. A finding from a log has nothing else.
    is_told = finding.doing or finding.sides or finding.clues or finding.differences
    yield from _block("Evidence", finding.clues if is_told else finding.evidence, _ROWS)
    differences = [describe_difference(difference) for difference in finding.differences]
    yield from _block(
        "It differs" if len(finding.ranks) == 1 else "They differ", differences, _ROWS
    )
    if finding.confidence != "certain":
        yield from _block("Confidence", [finding.confidence])
    yield from _block("Try", finding.advice, _ROWS)


def _submitted(finding: Finding, verdict: Verdict) -> str:
    ranks = {
        r for wait in verdict.waits if finding.operations[0] in wait.operations for r in wait.ranks
    }
    if not ranks:
        return ""
    done = "reached" if finding.kind == "never_joined" else "submitted"
    return f"     {done} by {len(ranks)} of {verdict.world_size} ranks"


def _sides(sides: list[Side]) -> list[str]:
    width = max(len(ranges(side.ranks)) for side in sides[:_ROWS])
    rows = []
    for side in sides:
        arguments = "".join(f"  {name} {value}" for name, value in side.arguments.items())
        rows.append(f"{ranges(side.ranks):{width}}  {some(side.operations)}{arguments}")
        if side.location:
            rows.append(f"{'':{width}}  {_place(side.location)}")
    return rows


def _place(location: Location) -> str:
    place = f"{os.path.basename(location.file)}:{location.line} in {location.function}"
    return f"{place}      {location.source}".rstrip()


def _at(location: Location | None) -> str:
    return f" ({os.path.basename(location.file)}:{location.line})" if location else ""


def _unseen(verdict: Verdict) -> list[str]:
    alike: dict[tuple[str, str, str], list[str]] = {}
    for gap in verdict.unseen:
        alike.setdefault(
            (f" of {named(gap.ranks)}" if gap.ranks else "", gap.why, gap.remedy), []
        ).append(gap.what)
    return [
        f"{', '.join(what)}{ranks}: {why}. {remedy}".rstrip()
        for (ranks, why, remedy), what in alike.items()
    ]


def _tree(snapshot: Snapshot | None) -> list[str]:
    roots = merged_stacks(snapshot, brief=True) if snapshot else []
    entries = {(root.frames[0].file, root.frames[0].function) for root in roots}
    if len(roots) > 1 and len(entries) == 1:  # they part in the outermost frame, at different lines
        ((file, function),) = entries
        ranks = RankSet.union(root.ranks for root in roots)
        return [
            f"{ranges(ranks)}  {os.path.basename(file)} {function}",
            *_branches(roots, "", file),
        ]
    return list(_branches(roots, "", None, is_top=len(roots) == 1))


def _branches(
    branches: list[Branch], indent: str, file: str | None, *, is_top: bool = False
) -> Iterator[str]:
    """Past the limit, the most usual branch stays and so do the rarest, where culprits are."""
    hidden = max(len(branches) - _TREE_BRANCHES, 0)
    shown = branches[:1] + branches[1 + hidden :]
    width = max((len(ranges(branch.ranks)) for branch in shown), default=0)
    for branch in shown:
        is_last = branch is shown[-1] and not hidden
        joint, below = ("", "") if is_top else ("└─ ", "   ") if is_last else ("├─ ", "│  ")
        yield f"{indent}{joint}{ranges(branch.ranks):{width}}  {_frames(branch, file)}"
        if len(indent) < 3 * _TREE_ROWS:
            yield from _branches(branch.children, indent + below, branch.frames[-1].file)
    if hidden:
        yield f"{indent}└─ … {hidden} more"


def _frames(branch: Branch, file: str | None) -> str:
    frames = branch.frames[-_TREE_FRAMES:]
    words = ["…"] if len(frames) < len(branch.frames) else []
    last_own = innermost_own(frames)
    for frame in frames:
        words.append(_frame(frame, file, with_source=frame is last_own and not branch.children))
        file = frame.file
    return " → ".join(words)


def _frame(frame: Frame, file_before: str | None, *, with_source: bool) -> str:
    if not frame.own:
        return f"{library_of(frame)} {frame.function}".strip()
    name = frame.function if frame.file == file_before else os.path.basename(frame.file)
    name = name.replace("<module>", "")
    source = source_line(frame) if with_source else ""
    return f"{name}:{frame.line} {source if len(source) <= 48 else source[:47] + '…'}".rstrip()


def _block(label: str, rows: list[str], most: int | None = None) -> list[str]:
    if most is not None and len(rows) > most:
        rows = [*rows[:most], "… more with --json or --html"]
    labels = [click.style(f"{label:12}", dim=True)] + [" " * 12] * len(rows)
    return [f"  {left} {_safe(row)}" for left, row in zip(labels, rows)]


def _safe(text: str) -> str:
    return printable(text if len(text) <= _LONGEST else text[: _LONGEST - 1] + "…")
