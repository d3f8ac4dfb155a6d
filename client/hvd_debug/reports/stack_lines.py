"""The merged stack tree as lines of text."""

from __future__ import annotations

from collections.abc import Iterator
from posixpath import basename

from hvd_debug_proto.frames import innermost_own, source_line
from hvd_debug_proto.report_pb2 import Frame

from ..ranks import RankSet, ranges
from .plain import cut
from .stack_tree import Branch, library_of

_MAX_DEPTH = 10
_MAX_BRANCHES = 4
_MAX_FRAMES = 4


def stack_lines(roots: list[Branch]) -> list[str]:
    entries = {(root.frames[0].file, root.frames[0].function) for root in roots}
    if len(roots) > 1 and len(entries) == 1:  # they part in the outermost frame, at different lines
        ((file, function),) = entries
        ranks = RankSet.union(root.ranks for root in roots)
        return [f"{ranges(ranks)}  {basename(file)} {function}", *_branches(roots, "", file)]
    return list(_branches(roots, "", None, is_top=len(roots) == 1))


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
        yield f"{indent}{joint}{ranges(branch.ranks):{width}}  {_frames(branch, file)}"
        if len(indent) < 3 * _MAX_DEPTH:
            yield from _branches(branch.children, indent + below, branch.frames[-1].file)
    if hidden:
        yield f"{indent}└─ … {hidden} more"


def _frames(branch: Branch, file: str | None) -> str:
    frames = branch.frames[-_MAX_FRAMES:]
    words = ["…"] if len(frames) < len(branch.frames) else []
    last_own = innermost_own(frames)
    for frame in frames:
        words.append(_frame(frame, file, with_source=frame is last_own and not branch.children))
        file = frame.file
    return " → ".join(words)


def _frame(frame: Frame, file_before: str | None, *, with_source: bool) -> str:
    if not frame.own:
        return f"{library_of(frame)} {frame.function}".strip()
    if not frame.line:  # a program that was built without -g
        return frame.function
    name = frame.function if frame.file == file_before else basename(frame.file)
    name = name.replace("<module>", "")
    source = source_line(frame) if with_source else ""
    return f"{name}:{frame.line} {cut(source, 48)}".rstrip()
