"""The merged stack tree as the page shows it: library frames folded, and the causes first."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby

from hvd_debug_proto.frames import source_line
from hvd_debug_proto.report_pb2 import Frame

from ..ranks import RankSet
from .rank_map import Roles
from .stack_tree import ENDING, Branch, library_of

_MAX_BRANCHES = 12  # at each fork
_MAX_DEPTH = 16
_MAX_FRAMES = 100


@dataclass(frozen=True)
class FrameRun:
    """One frame of the user's code with its source, or consecutive frames of libraries."""

    frames: list[Frame]
    source: str = ""
    libraries: str = ""

    @property
    def is_ending(self) -> bool:
        return self.frames[0].file == ENDING


@dataclass(frozen=True)
class Fork:
    ranks: RankSet
    role: str  # empty when its ranks have different ones
    runs: list[FrameRun]
    frames_left_out: int
    children: list[Fork]


def stack_forks(branches: list[Branch], roles: Roles, depth: int = 0) -> list[Fork]:
    ordered = sorted(branches, key=lambda branch: not branch.ranks & roles.blamed)
    shown = ordered[: _MAX_BRANCHES if depth < _MAX_DEPTH else 0]
    forks = [
        Fork(
            branch.ranks,
            roles.shared_by(branch.ranks),
            _runs(branch.frames[-_MAX_FRAMES:]),
            max(len(branch.frames) - _MAX_FRAMES, 0),
            stack_forks(branch.children, roles, depth + 1),
        )
        for branch in shown
    ]
    if rest := RankSet.union(branch.ranks for branch in ordered[len(shown) :]):
        forks.append(Fork(rest, "", [], 0, []))
    return forks


def _runs(frames: list[Frame]) -> list[FrameRun]:
    runs = []
    for own, group in groupby(frames, key=lambda frame: frame.own or frame.file == ENDING):
        alike = list(group)
        if own:
            runs += [FrameRun([frame], source_line(frame)) for frame in alike]
        else:
            libraries = dict.fromkeys(filter(None, map(library_of, alike)))
            runs.append(FrameRun(alike, libraries=", ".join(list(libraries)[:4])))
    return runs
