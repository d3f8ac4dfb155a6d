"""Puts the dumps of all files together as one snapshot."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from hvd_debug_proto.frames import below_own_code
from hvd_debug_proto.native_calls import native_call
from hvd_debug_proto.parts import add_stack
from hvd_debug_proto.report_pb2 import Frame, Gap, Identity, RankReport
from hvd_debug_proto.snapshot_pb2 import Absence, Snapshot

from . import flight_recorder
from .stacks import DumpedProcess, DumpedThread

# More absent ranks than this are taken for a damaged number.
MAX_ABSENT = 1 << 15

# Launchers and data workers, which `py-spy dump` over all Python processes includes.
_NO_RANK = re.compile(
    r"/torch/distributed/(?:run|launch)\.py|/horovod/runner/launch|/torch/utils/data/_utils/worker"
    r"|/multiprocessing/resource_tracker|/deepspeed/launcher/|/torch/_inductor/compile_worker"
)
_NO_DUMP = Gap(what="a dump", why="none was given for this rank", remedy="Add its file.")
_NUMBERED = Gap(
    what="rank numbers",
    why="the stacks do not give them, so they are numbered in order",
    remedy="Put a line such as `rank 3:` before each.",
)


class Dumps:
    def __init__(self) -> None:
        self._snapshot = Snapshot()
        self._reports: dict[int, RankReport] = {}
        self._processes: list[DumpedProcess] = []
        self._size = 0

    def add_flight_recorder(self, dump: Mapping[str, Any], rank: int, size: int) -> None:
        """`size` is the least that the files' names imply. A rank has a dump for each backend."""
        recording, size = flight_recorder.read_dump(dump, size, self._snapshot.parts)
        self._report(rank).flight_recorder.MergeFrom(recording)
        self._size = max(self._size, size)

    def add_stacks(self, processes: list[DumpedProcess]) -> None:
        self._processes += [
            process
            for process in processes
            if not any(_NO_RANK.search(frame.file) for frame in process.threads[0].python)
        ]

    def snapshot(self) -> Snapshot:
        """All the dumps as one snapshot. If a rank has several stacks, the last one is used."""
        ranked = {one.rank: one for one in self._processes if one.rank is not None}
        if not ranked and not self._reports:
            latest = {one.pid or -index: one for index, one in enumerate(self._processes)}
            ranked = dict(enumerate(latest.values()))
        for rank, process in ranked.items():
            self._add_process(self._report(rank), process)
        snapshot = self._snapshot
        size = max(self._size, max(self._reports, default=-1) + 1)
        if size - len(self._reports) <= MAX_ABSENT:
            snapshot.reports.extend(self._reports.values())
            for rank in set(range(size)) - set(self._reports):
                snapshot.absences.add(rank=rank, cause=Absence.ELSEWHERE, gap=_NO_DUMP)
        else:
            snapshot.output.gaps.append(f"The dumps are of too few of {size:,} ranks to be used.")
        return snapshot

    def _report(self, rank: int) -> RankReport:
        return self._reports.setdefault(rank, RankReport(identity=Identity(rank=rank)))

    def _add_process(self, report: RankReport, process: DumpedProcess) -> None:
        parts, main = self._snapshot.parts, process.threads[0]
        report.process.pid = process.pid
        report.gaps.extend([_NUMBERED] * (process.rank is None))
        for thread in process.threads:
            frames = thread.python[::-1] or _native_frames(thread)
            report.process.threads.add(name=thread.name, stack=add_stack(parts, frames))
        if main.native:
            report.native_threads.add(tid=process.pid, stack=add_stack(parts, _native_frames(main)))
        _recognise(report, main.python[::-1])


def _native_frames(thread: DumpedThread) -> list[Frame]:
    """Outermost first. From a call into MPI on, frames are the library's, even with a source."""
    frames, inside = [], False
    for frame in reversed(thread.native):
        inside = inside or bool(native_call([Frame(function=frame.function)]))
        own = frame.own and not inside
        frames.append(Frame(file=frame.file, line=frame.line, function=frame.function, own=own))
    return frames


def _recognise(report: RankReport, frames: list[Frame]) -> None:
    """Find a call of Horovod or PyTorch. Other libraries' calls show only in source lines."""
    from hvd_debug_daemon.frameworks import Site, horovod, torch_distributed

    site = Site("", below_own_code(frames))
    if call := horovod.recognise(site) or torch_distributed.recognise(site):
        report.stack_call.CopyFrom(call)
