"""The merged stack tree as the page shows it: library frames folded, and the causes never cut."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby

from hvd_debug_proto.report_pb2 import Frame

from ..diagnosis.evidence import Evidence, location_of
from ..ranks import RankSet
from .rank_map import ROLES
from .stack_tree import Branch, library_of, merged_stacks

_MOST_BRANCHES = 12  # at each fork
_MOST_DEPTH = 16
_MOST_FRAMES = 100


@dataclass(frozen=True)
class FrameRun:
    """One frame of the user's code with its source, or consecutive frames of libraries."""

    frames: list[Frame]
    source: str = ""
    libraries: str = ""


@dataclass(frozen=True)
class Fork:
    ranks: RankSet
    role: str  # empty when its ranks have different ones
    runs: list[FrameRun]
    frames_left_out: int
    children: list[Fork]


def stack_forks(evidence: Evidence, role_of: dict[int, str]) -> list[Fork]:
    holders = {role: RankSet(r for r, its in role_of.items() if its == role) for role in ROLES}
    return _forks(merged_stacks(evidence, brief=False), holders, 0)


def _forks(branches: list[Branch], holders: dict[str, RankSet], depth: int) -> list[Fork]:
    blamed = holders["cause"] | holders["suspect"]
    ordered = sorted(branches, key=lambda branch: not branch.ranks & blamed)
    shown = ordered[: _MOST_BRANCHES if depth < _MOST_DEPTH else 0]
    forks = [
        Fork(
            branch.ranks,
            next((role for role, ranks in holders.items() if branch.ranks <= ranks), ""),
            _runs(branch.frames[-_MOST_FRAMES:]),
            max(len(branch.frames) - _MOST_FRAMES, 0),
            _forks(branch.children, holders, depth + 1),
        )
        for branch in shown
    ]
    if rest := RankSet.union(branch.ranks for branch in ordered[len(shown) :]):
        forks.append(Fork(rest, "", [], 0, []))
    return forks


def _runs(frames: list[Frame]) -> list[FrameRun]:
    runs = []
    for own, group in groupby(frames, key=lambda frame: frame.own):
        alike = list(group)
        if own:
            places = [location_of([frame]) for frame in alike]
            runs += [FrameRun([f], place.source) for f, place in zip(alike, places) if place]
        else:
            libraries = dict.fromkeys(filter(None, map(library_of, alike)))
            runs.append(FrameRun(alike, libraries=", ".join(list(libraries)[:4])))
    return runs
