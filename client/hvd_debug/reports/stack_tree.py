"""The stacks of all ranks, merged into one tree in which alike ranks share a branch."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from hvd_debug_proto.frames import below_own_code
from hvd_debug_proto.report_pb2 import Frame
from hvd_debug_proto.snapshot_pb2 import Snapshot

from ..ranks import RankSet

_PACKAGE = re.compile(r"/(?:site|dist)-packages/([^/.]+)|([^/]+)\.py$")


@dataclass
class Branch:
    """A run of frames that the same ranks share, and the branches into which they part."""

    ranks: RankSet
    frames: list[Frame]
    children: list[Branch] = field(default_factory=list)


def merged_stacks(snapshot: Snapshot, *, brief: bool) -> list[Branch]:
    """The main threads. `brief` keeps the user's frames and the innermost one of a library."""
    alike: dict[str, list[int]] = {}
    for report in snapshot.reports:
        if threads := report.process.threads:
            alike.setdefault(threads[0].stack, []).append(report.identity.rank)
    stacks = [(RankSet(ranks), frames_of(snapshot, key)) for key, ranks in alike.items() if key]
    roots: list[Branch] = []
    todo = [(roots, [(ranks, _brief(frames) if brief else frames) for ranks, frames in stacks], 0)]
    while todo:
        branches, members, depth = todo.pop()
        for alike_stacks in _split(members, depth):
            end = depth + 1
            while [len(part) for part in _split(alike_stacks, end)] == [len(alike_stacks)]:
                end += 1
            ranks = RankSet.union(ranks for ranks, _ in alike_stacks)
            branches.append(Branch(ranks, list(alike_stacks[0][1][depth:end])))
            todo.append((branches[-1].children, alike_stacks, end))
        branches.sort(key=lambda branch: (-len(branch.ranks), branch.ranks.first))
    return roots


def frames_of(snapshot: Snapshot, key: str) -> list[Frame]:
    return list(snapshot.parts.stacks[key].frames) if key in snapshot.parts.stacks else []


def library_of(frame: Frame) -> str:
    """`horovod` for a frame in that package, `queue` for one in Python's queue.py."""
    found = _PACKAGE.search(frame.file)
    return (found[1] or found[2]) if found else ""


_Stacks = list[tuple[RankSet, Sequence[Frame]]]


def _split(stacks: _Stacks, depth: int) -> list[_Stacks]:
    parts: dict[tuple[str, int, str], _Stacks] = {}
    for ranks, frames in stacks:
        if depth < len(frames):
            frame = frames[depth]
            parts.setdefault((frame.file, frame.line, frame.function), []).append((ranks, frames))
    return list(parts.values())


def _brief(frames: Sequence[Frame]) -> Sequence[Frame]:
    return [frame for frame in frames if frame.own] + list(below_own_code(frames)[-1:])
