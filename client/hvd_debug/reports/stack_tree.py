"""The stacks of all ranks, merged into one tree in which alike ranks share a branch."""

from __future__ import annotations

import re
from collections.abc import Iterable
from os.path import commonprefix
from typing import NamedTuple

from hvd_debug_proto.frames import below_own_code, innermost_own
from hvd_debug_proto.report_pb2 import Ending, Frame, RankReport
from hvd_debug_proto.snapshot_pb2 import Snapshot

from ..ranks import RankSet
from ..verdict import Location, Verdict
from ..wording import signal_name
from .grouping import alike
from .plain import cut

_PACKAGE = re.compile(r"/(?:site|dist)-packages/([^/.]+)|([^/]+)\.py$")
# The file of a made-up last frame, whose function says how the rank ended.
ENDING = "<ending>"
_MAX_FORKS = 16  # one below the other
_ELSEWHERE = Frame(file=ENDING, function="in further places")


class Branch(NamedTuple):
    """A run of frames that the same ranks share, and the branches into which they part."""

    ranks: RankSet
    frames: list[Frame]
    children: list[Branch]


def merged_stacks(verdict: Verdict, snapshot: Snapshot, *, brief: bool) -> list[Branch]:
    """One stack for each rank. `brief` keeps the user's frames and the innermost library frame."""
    lines = {rank: state.location for state in verdict.rank_states for rank in state.ranks}

    def stack_of(report: RankReport) -> tuple[tuple[tuple[str, int, str], ...], str, str]:
        """A traceback replaces the stack."""
        if traceback := report.ending.frames:
            return _places(traceback), "", describe_ending(report.ending)
        key = _stack_at(lines.get(report.identity.rank), report, snapshot)
        return (), key, describe_ending(report.ending) if report.HasField("ending") else ""

    stacks = []
    for (_, key, ending), reports in alike((stack_of(r), r) for r in snapshot.reports).items():
        frames = list(reports[0].ending.frames) or frames_of(snapshot, key)
        if brief:
            frames = [*(frame for frame in frames if frame.own), *below_own_code(frames)[-1:]]
        if ending:
            frames.append(Frame(file=ENDING, function=ending))
        stacks.append(Branch(RankSet(report.identity.rank for report in reports), frames, []))
    return _merged(stacks, _MAX_FORKS)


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


def _merged(stacks: list[Branch], forks_left: int) -> list[Branch]:
    """The branch with the most ranks comes first."""
    branches = []
    for members in alike((_places(one.frames[:1]), one) for one in stacks if one.frames).values():
        shared = len(commonprefix([_places(one.frames) for one in members]))  # noqa: RUF071
        rests = [Branch(one.ranks, one.frames[shared:], []) for one in members]
        if forks_left <= 0:
            rests = [one._replace(frames=[_ELSEWHERE]) for one in rests if one.frames]
        ranks = RankSet.union(one.ranks for one in members)
        branches.append(Branch(ranks, members[0].frames[:shared], _merged(rests, forks_left - 1)))
    return sorted(branches, key=lambda branch: (-len(branch.ranks), branch.ranks.first))


def _places(frames: Iterable[Frame]) -> tuple[tuple[str, int, str], ...]:
    return tuple((frame.file, frame.line, frame.function) for frame in frames)


def _stack_at(line: Location | None, report: RankReport, snapshot: Snapshot) -> str:
    """The main thread's stack, unless the rank's line is on another thread, as under Ray."""
    keys = [thread.stack for thread in report.process.threads]
    if line and len(keys) > 1:
        for key in keys:
            frame = innermost_own(frames_of(snapshot, key))
            if frame and (frame.file, frame.line) == (line.file, line.line):
                return key
    return keys[0] if keys else ""
