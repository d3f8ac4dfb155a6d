"""The stacks of all ranks, merged into one tree in which alike ranks share a branch."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from hvd_debug_proto.frames import below_own_code, innermost_own
from hvd_debug_proto.report_pb2 import Ending, Frame, RankReport
from hvd_debug_proto.snapshot_pb2 import Snapshot

from ..ranks import RankSet
from ..verdict import Location, Verdict
from ..wording import signal_name
from .plain import cut

_PACKAGE = re.compile(r"/(?:site|dist)-packages/([^/.]+)|([^/]+)\.py$")
# The file of a made-up last frame, whose function says how the rank ended.
ENDING = "<ending>"


@dataclass
class Branch:
    """A run of frames that the same ranks share, and the branches into which they part."""

    ranks: RankSet
    frames: list[Frame]
    children: list[Branch] = field(default_factory=list)


def merged_stacks(verdict: Verdict, snapshot: Snapshot, *, brief: bool) -> list[Branch]:
    """One stack for each rank. `brief` keeps the user's frames and the innermost library frame."""
    stacks: _Stacks = []
    for ranks, frames, ending in _alike_stacks(verdict, snapshot):
        last = [Frame(file=ENDING, function=ending)] if ending else []
        stacks.append((ranks, [*(_brief(frames) if brief else frames), *last]))
    roots: list[Branch] = []
    todo = [(roots, stacks, 0)]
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


def describe_ending(ending: Ending, *, whole: bool = False) -> str:
    """`raised ValueError`, with its message if `whole`; or how else the rank ended."""
    if ending.exception:
        message = f": {cut(ending.message, 2000)}" if whole and ending.message else ""
        return f"raised {ending.exception}{message}"
    if ending.HasField("signal"):
        return f"ended by {signal_name(ending.signal)}"
    status = f" with status {ending.exit_code}" if ending.HasField("exit_code") else ""
    return ("ended" if ending.gone else "exiting") + status


def frames_of(snapshot: Snapshot, key: str) -> list[Frame]:
    return list(snapshot.parts.stacks[key].frames) if key in snapshot.parts.stacks else []


def library_of(frame: Frame) -> str:
    """`horovod` for a frame in that package, `queue` for one in Python's queue.py."""
    found = _PACKAGE.search(frame.file)
    return (found[1] or found[2]) if found else ""


def _alike_stacks(verdict: Verdict, snapshot: Snapshot) -> list[tuple[RankSet, list[Frame], str]]:
    """Each distinct stack with its ranks and how they ended. A traceback replaces the stack."""
    reported = {report.identity.rank for report in snapshot.reports}
    lines = {r: each.location for each in verdict.rank_states for r in each.ranks if r in reported}
    alike: dict[tuple[object, str], tuple[list[int], list[Frame]]] = {}
    for report in snapshot.reports:
        rank, traceback = report.identity.rank, report.ending.frames
        stack = _stack_at(lines.get(rank), report, snapshot)
        ending = describe_ending(report.ending) if report.HasField("ending") else ""
        key = (tuple((f.file, f.line, f.function) for f in traceback) or stack, ending)
        if key not in alike:
            alike[key] = ([], list(traceback) or frames_of(snapshot, stack))
        alike[key][0].append(rank)
    return [(RankSet(ranks), frames, ending) for (_, ending), (ranks, frames) in alike.items()]


def _stack_at(line: Location | None, report: RankReport, snapshot: Snapshot) -> str:
    """The main thread's stack, unless the rank's line is on another thread, as under Ray."""
    keys = [thread.stack for thread in report.process.threads]
    for key in keys if line and len(keys) > 1 else ():
        frame = innermost_own(frames_of(snapshot, key))
        if line and frame and (frame.file, frame.line) == (line.file, line.line):
            return key
    return keys[0] if keys else ""


_Stacks = list[tuple[RankSet, list[Frame]]]


def _split(stacks: _Stacks, depth: int) -> list[_Stacks]:
    parts: dict[tuple[str, int, str], _Stacks] = {}
    for ranks, frames in stacks:
        if depth < len(frames):
            frame = frames[depth]
            parts.setdefault((frame.file, frame.line, frame.function), []).append((ranks, frames))
    return list(parts.values())


def _brief(frames: Sequence[Frame]) -> Sequence[Frame]:
    return [frame for frame in frames if frame.own] + list(below_own_code(frames)[-1:])
