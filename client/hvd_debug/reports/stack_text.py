"""Stacks as lines of text: the merged tree in brief, and every thread in full."""

from __future__ import annotations

from collections.abc import Iterator
from posixpath import basename

from hvd_debug_proto.frames import innermost_own, source_line
from hvd_debug_proto.report_pb2 import RankReport
from hvd_debug_proto.snapshot_pb2 import Snapshot

from ..ranks import RankSet, named, ranges
from .grouping import alike
from .plain import cut, printable
from .stack_tree import Branch, frames_of, library_of

_MAX_BRANCHES = 4
_MAX_FRAMES = 4


def stack_lines(roots: list[Branch]) -> list[str]:
    entries = {(root.frames[0].file, root.frames[0].function) for root in roots}
    if len(roots) > 1 and len(entries) == 1:  # they part in the outermost frame, at different lines
        ((file, function),) = entries
        ranks = RankSet.union(root.ranks for root in roots)
        return [f"{ranges(ranks)}  {basename(file)} {function}", *_branches(roots, "", file)]
    return list(_branches(roots, "", None, is_top=len(roots) == 1))


def render_stacks(snapshot: Snapshot) -> str:
    """Every thread of every rank and of its children. Alike threads are printed once."""
    reports = sorted(snapshot.reports, key=lambda report: report.identity.rank)
    threads = alike((thread, r.identity.rank) for r in reports for thread in _threads(r))
    lines = []
    for (title, stack), ranks in threads.items():
        lines += ["", f"{named(ranks)}, {title} (most recent call last):"] if stack else []
        for frame in frames_of(snapshot, stack):
            place = f"{frame.file}:{frame.line}" if frame.line else frame.file
            lines.append(f"  {place} in {frame.function}")
            if source := source_line(frame):
                lines.append(f"      {source}")
    return "\n".join(map(printable, lines or ["", "No stack was read."]))


def _threads(report: RankReport) -> Iterator[tuple[str, str]]:
    for thread in report.process.threads:
        name = "MainThread" if thread.tid == report.process.pid else thread.name or thread.tid
        yield f"thread {name}", thread.stack
    for native in report.native_threads:
        yield f"native thread {native.name or native.tid}", native.stack
    for child in report.children:
        for thread in child.threads:
            yield f"child {child.pid}, thread {thread.name or thread.tid}", thread.stack


def _branches(
    branches: list[Branch], indent: str, file: str | None, *, is_top: bool = False
) -> Iterator[str]:
    """Over the limit, keep the commonest branch and the rarest ones, where culprits are."""
    hidden = max(len(branches) - _MAX_BRANCHES, 0)
    shown = branches[:1] + branches[1 + hidden :]
    width = max((len(ranges(branch.ranks)) for branch in shown), default=0)
    for branch in shown:
        is_last = branch is shown[-1] and not hidden
        joint, below = ("", "") if is_top else ("└─ ", "   ") if is_last else ("├─ ", "│  ")
        yield f"{indent}{joint}{ranges(branch.ranks):{width}}  {' → '.join(_frames(branch, file))}"
        yield from _branches(branch.children, indent + below, branch.frames[-1].file)
    if hidden:
        yield f"{indent}└─ … {hidden} more"


def _frames(branch: Branch, file_before: str | None) -> Iterator[str]:
    """A frame in the same file as the one before is named by its function."""
    frames = branch.frames[-_MAX_FRAMES:]
    if len(frames) < len(branch.frames):
        yield "…"
    quoted = None if branch.children else innermost_own(frames)
    for frame in frames:
        if not frame.own:
            yield f"{library_of(frame)} {frame.function}".strip()
        elif not frame.line:  # a program that was built without -g
            yield frame.function
        else:
            name = frame.function if frame.file == file_before else basename(frame.file)
            source = cut(source_line(frame), 48) if frame is quoted else ""
            yield f"{name.replace('<module>', '')}:{frame.line} {source}".rstrip()
        file_before = frame.file
