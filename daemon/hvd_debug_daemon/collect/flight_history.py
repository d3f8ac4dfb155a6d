"""Follows a rank's Flight Recorders: whether its groups complete operations, and what they hold."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache

from hvd_debug_proto import flight
from hvd_debug_proto.frames import innermost_own
from hvd_debug_proto.report_pb2 import Frame, Identity, Parts, RankReport

from ..probes import cpython, flight_recorder, flight_support, process, python_code, source
from ..probes.errors import Unreadable
from ..probes.flight_recorder import Ring
from ..probes.flight_search import Recorder, Search, libraries_among
from ..probes.memory import Invalid, Memory
from ..probes.recording import add_source_lines

_ATTEMPTS = 4
_MIN_WAIT_S = 1.0
_REREAD_S = 15.0


@dataclass
class _Group:
    status: flight.Status
    completed_at: float = 0.0  # when it was last seen to complete an operation
    open_since: float | None = None
    is_known_idle: bool = False  # the ring has shown nothing open, and `status` is as it was then


class FlightHistory:
    def __init__(
        self, pid: int, identity: Identity, on_completion: Callable[[float, float], None]
    ) -> None:
        self._pid, self._identity, self._on_completion = pid, identity, on_completion
        self._files: Mapping[str, int] = {}
        self._release = (0, 0)
        self._search = Search({})
        self._looked_at = self._read_at = 0.0
        self._groups: dict[tuple[Recorder, int], _Group] = {}
        self._report: RankReport | None = None
        self._is_unused = False  # it has made a group for NCCL, and no call has been recorded

    def waiting_s(self) -> float:
        """The longest that a group has had unfinished work and completed none."""
        groups = self._groups.values()
        starts = (max(g.open_since, g.completed_at) for g in groups if g.open_since is not None)
        return max(self._looked_at - min(starts, default=self._looked_at), 0.0)

    @property
    def completed(self) -> int:
        """Grows with each operation that a group completes."""
        return sum(max(group.status.completed, 0) for group in self._groups.values())

    @property
    def recorders(self) -> list[Recorder]:
        return list(self._search.found.values())

    def read(self, mapped_files: Mapping[str, int], *, calls: bool) -> None:
        """Reads the groups' counts, and the calls too if `calls` is set or a wait lasts.

        The calls of a wait are kept because they are the evidence that is left if the job ends.
        """
        if mapped_files is not self._files:
            self._note_libraries(mapped_files)
        if self._search.libraries:
            with Memory(self._pid) as memory:
                self._search.run(memory, at_once=calls)
                if self.recorders:
                    self._read_consistently(memory, calls)
                elif calls:
                    flight_support.explain_absence(self._pid, self._release)
            if calls and not self._groups:
                self._is_unused = flight_support.NCCL_THREAD in process.thread_names(self._pid)

    def add_to(self, report: RankReport) -> None:
        if self._is_unused and not self._groups:
            report.flight_recorder.started.append(flight.LIBRARY)
        if self._report is None:
            return
        report.MergeFrom(self._report)
        recording = report.flight_recorder
        for call in (*recording.open, *recording.recent):  # aged to the last read of the counts
            call.age_s += max(self._looked_at - self._read_at, 0.0)
        if any(group.omitted for group in recording.groups):
            report.gaps.add(
                what="some of Flight Recorder's calls",
                why="the rank has more unfinished calls than are kept",
                remedy="The verdict rests on the counts, and on the oldest calls that are left.",
            )

    def _note_libraries(self, files: Mapping[str, int]) -> None:
        self._release, self._files = flight_support.release(self._pid, files), files
        libraries = libraries_among(files) if self._release >= flight_support.OLDEST else {}
        if libraries != self._search.libraries:  # it has imported PyTorch, or run exec
            self._search, self._groups, self._report = Search(libraries), {}, None

    def _read_consistently(self, memory: Memory, calls: bool) -> None:
        """Retries, since a read can fail while operations flow. An unknown layout always fails."""
        began = time.monotonic()
        for attempt in range(_ATTEMPTS):
            try:
                self._read_counts(memory)
                waiting_s = self.waiting_s()
                is_old = began - self._read_at > min(waiting_s, _REREAD_S)
                if calls or (waiting_s > _MIN_WAIT_S and is_old):
                    self._read_calls(memory)
                return
            except Invalid:
                time.sleep(0.005 * attempt)  # the writer may have lost its CPU in mid-change
        self._report = None
        if all(group.completed_at < began for group in self._groups.values()):
            for group in self._groups.values():
                group.open_since = None
            or_else = ", or the rank was paused while writing to it"  # the two look alike
            raise flight_support.unknown_layout(self._release, or_else)

    def _read_counts(self, memory: Memory) -> None:
        """Reads each group's counts, and the ring only if a group is stalled with work left."""
        before, now = self._looked_at, time.monotonic()
        self._looked_at = now
        for recorder in self.recorders:
            stalled = {}
            for number, status in flight_recorder.statuses(memory, recorder).items():
                group = self._groups.setdefault((recorder, number), _Group(status))
                if status.completed != group.status.completed:
                    group.completed_at, group.open_since, self._report = now, None, None
                    self._on_completion(now, now - before)
                if status != group.status:
                    group.is_known_idle = False
                group.status = status
                if group.completed_at < now and not group.is_known_idle:
                    stalled[number] = group
            batches = flight.batches(Ring(memory, recorder).entries() if stalled else ())
            for number, group in stalled.items():
                waiting = flight.unfinished(batches.get(number, []), group.status)
                group.open_since = now - waiting[0][0].age_s if waiting else None
                # Gloo writes the status just before the entry, which may thus be about to come.
                is_level = group.status.enqueued == group.status.completed
                group.is_known_idle = is_level and not waiting

    def _read_calls(self, memory: Memory) -> None:
        site = self._site_reader(memory)
        traces = [
            flight.Trace(
                recorder.backend,
                Ring(memory, recorder).entries(site),
                flight_recorder.members(memory, recorder),
                flight_recorder.statuses(memory, recorder),
            )
            for recorder in self.recorders
        ]
        parts = Parts()
        recording = flight.recording(traces, self._identity.world_size, parts)
        self._check_numbers(traces)
        add_source_lines(self._pid, recording)
        self._report = RankReport(flight_recorder=recording, parts=parts)
        self._read_at = time.monotonic()

    def _check_numbers(self, traces: list[flight.Trace]) -> None:
        rank, size = self._identity.rank, self._identity.world_size
        # Gloo notes its members, numbered from 0, under no name. Each new_group() overwrites that
        # entry, so with subgroups it need not hold this rank. It still cannot exceed the job.
        for name, members in (group for trace in traces for group in trace.members.items()):
            if not members:
                continue
            is_left_out = rank not in members and (name or self._has_one_gloo_group())
            if is_left_out or 0 < size <= max(members):
                self._report = None
                raise Unreadable(
                    "PyTorch numbers the ranks in another way than the launcher does",
                    "Give init_process_group() the launcher's rank and world size.",
                )

    def _has_one_gloo_group(self) -> bool:
        """A group that is never used leaves no entry, but each has a thread for its sockets."""
        names = [process.thread_name(self._pid, tid) for tid in process.thread_list(self._pid)]
        return names.count("gloo_tcp_loop") == 1

    def _site_reader(self, memory: Memory) -> flight_recorder.SiteReader | None:
        try:
            code = python_code.CodeReader(memory, cpython.find(memory, self._files).layout)
        except cpython.UnknownPython:
            return None
        folder = process.link(self._pid, "cwd")

        @cache
        def site(traceback: tuple[tuple[int, int], ...]) -> Frame | None:
            stack = source.frames([code.frame(*pair) for pair in traceback], folder, is_main=True)
            return innermost_own(stack)

        return site
