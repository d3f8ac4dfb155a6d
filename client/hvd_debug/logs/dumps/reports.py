"""Puts the dumps of all files together as one snapshot."""

from __future__ import annotations

import json
import re
from typing import Any

from hvd_debug_proto import flight
from hvd_debug_proto.frames import below_own_code
from hvd_debug_proto.native_calls import native_call
from hvd_debug_proto.parts import add_stack
from hvd_debug_proto.report_pb2 import Frame, Gap, Identity, RankReport
from hvd_debug_proto.snapshot_pb2 import Absence, Snapshot

from ...ranks import MAX_RANKS
from .. import nccl_ras
from ..journal import Journal
from ..lines import plain
from . import plain_pickle
from .stacks import DumpedProcess, DumpedThread, python_frame

MAX_DUMP_BYTES = 16 << 20
MAX_ENTRIES = 100_000
MAX_GROUPS = 4096
# More absent ranks than this are taken for a damaged number.
MAX_ABSENT = 1 << 15

_PICKLED_DICT = re.compile(rb"\x80[\x02-\x05](?:\x95.{8})?\}", re.DOTALL)
# How Flight Recorder's JSON or NCCL's RAS report begins, perhaps after a prompt or a code fence.
_JSON_DUMP = re.compile(
    r"\s*(?:[^{\n]{0,99}[$#>] [^{\n]{1,200}\n)?(?:```\w*\s*)?\{\s*"
    r'(?:"(?:comm_lib_)?version": ?"[^"]*",\s*){0,2}'
    r'"(?:entries|pg_config|pg_status|nccl_comm_state|nccl_version)"'
)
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


def is_dump(start: bytes) -> bool:
    return bool(_PICKLED_DICT.match(start) or _JSON_DUMP.match(_text(start[:999])))


class Dumps:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._snapshot = Snapshot()
        self._reports: dict[int, RankReport] = {}
        self._processes: list[DumpedProcess] = []
        self._size = 0

    def add_file(self, data: bytes, rank: int | None, size: int) -> None:
        """Add a RAS report or a Flight Recorder dump. `size` is the least that files' names imply.

        Raises LookupError, TypeError, ValueError or AttributeError if it is malformed.
        """
        if _PICKLED_DICT.match(data):
            dump = plain_pickle.load(data)
        else:
            text = _text(data)
            dump = json.loads(text[text.index("{") : text.rfind("}") + 1])
        if "communicators" in dump:
            nccl_ras.read_json(dump, self._journal)
            return
        if not {"entries", "pg_config"} & dump.keys():
            raise ValueError("it is not from Flight Recorder")
        if rank is None:
            raise ValueError("its name does not end in its rank, as `trace_3` does")
        entries = dump.get("entries", [])
        if len(entries) > MAX_ENTRIES or len(dump.get("pg_config", ())) > MAX_GROUPS:
            raise ValueError(f"it has more than {MAX_ENTRIES:,} entries or {MAX_GROUPS:,} groups")
        # A dump does not say when it was written, so ages count from its last entry.
        now_ns = max((entry["time_created_ns"] for entry in entries), default=0)
        trace = flight.from_dump(dump, now_ns, _site)
        ranks = {rank for members in trace.members.values() for rank in members}
        if not all(isinstance(rank, int) and 0 <= rank < MAX_RANKS for rank in ranks):
            raise ValueError(f"a rank is not between 0 and {MAX_RANKS - 1:,}")
        size = max(max(ranks, default=-1) + 1, size)
        recording = flight.recording([trace], size, self._snapshot.parts)
        self._report(rank).flight_recorder.MergeFrom(recording)  # it has a dump for each backend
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
        from hvd_debug_daemon.frameworks import Site, horovod, torch_distributed

        parts, main = self._snapshot.parts, process.threads[0]
        report.process.pid = process.pid
        report.gaps.extend([_NUMBERED] * (process.rank is None))
        for thread in process.threads:
            frames = thread.python[::-1] or _native_frames(thread)
            report.process.threads.add(name=thread.name, stack=add_stack(parts, frames))
        if main.native:
            report.native_threads.add(tid=process.pid, stack=add_stack(parts, _native_frames(main)))
        # Only calls of Horovod and PyTorch show without source lines.
        site = Site("", below_own_code(main.python[::-1]))
        if call := horovod.recognise(site) or torch_distributed.recognise(site):
            report.stack_call.CopyFrom(call)


def _native_frames(thread: DumpedThread) -> list[Frame]:
    """Outermost first. From a call into MPI on, frames are the library's, even with a source."""
    frames, inside = [], False
    for frame in reversed(thread.native):
        inside = inside or bool(native_call([Frame(function=frame.function)]))
        own = frame.own and not inside
        frames.append(Frame(file=frame.file, line=frame.line, function=frame.function, own=own))
    return frames


def _site(frames: list[dict[str, Any]]) -> Frame | None:
    found = (python_frame(frame["filename"], frame["line"], frame["name"]) for frame in frames)
    return next((frame for frame in found if frame.own and frame.file.endswith(".py")), None)


def _text(data: bytes) -> str:
    return plain(data.decode(errors="replace"))
