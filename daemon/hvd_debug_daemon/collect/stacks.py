"""Reads a rank's stacks again and again: Python's where they can be had, and else native ones."""

from __future__ import annotations

import math
from collections.abc import Mapping
from types import ModuleType

from hvd_debug_proto.parts import add_stack
from hvd_debug_proto.report_pb2 import Gap, RankReport

from ..clock import Clock
from ..frameworks import mpi
from ..probes import compiled, cpython, interpreter, native, threads
from ..probes.errors import Unreadable
from ..probes.native_protocol import NEEDS_A_PAUSE
from ..probes.threads import Sample
from .counters import Counters
from .probing import SLOW_S, Probing
from .progress import ProgressHistory
from .rank_process import is_python
from .stack_history import StackHistory


class Stacks:
    def __init__(
        self, probe: Probing, counters: Counters, progress: ProgressHistory, clock: Clock
    ) -> None:
        self._pid, self._probe, self._clock = probe.pid, probe, clock
        self._counters, self._progress = counters, progress
        self.history = StackHistory(probe.pid)
        self.threads: list[Sample] = []  # the main one first
        self.is_compiled = self._lacks_threads = False
        self._lost_at = -math.inf
        self._native: list[Sample] = []
        self._native_instead: list[Sample] = []  # of Python's stacks, at the last read
        self._native_at = 0.0

    def read(self, *, is_asked: bool) -> None:
        probe, gaps = self._probe, self._probe.gaps
        had_stacks = self.history.read_at is not None and "stacks" not in gaps
        self._native_instead = []
        for what in ("MPI call", "threads"):  # these two are read only now and then
            gaps.pop(what, None)
        probe("stacks", lambda: self._read_threads(is_asked), SLOW_S)
        if "stacks" in gaps:
            if had_stacks:
                self._lost_at = self._clock.monotonic()
            probe("threads", self._read_without_python, SLOW_S)

    def read_native(self) -> None:
        """Reads every thread's native stack, once after each operation."""
        if self._native_at <= self._progress.completed_at:
            self._native = self._probe("native stacks", self._read_all_native, SLOW_S) or []

    def add_to(self, report: RankReport) -> None:
        parts, gaps, now = report.parts, self._probe.gaps, self._clock.monotonic()
        report.process.threads.extend(thread.message(parts) for thread in self.threads)
        self.history.add_to(report, now)
        if self._probe.needs_a_pause:  # the last call is kept only to compare with the next
            report.ClearField("stack_call")
        samples = self._native
        if self._native_at <= self._progress.completed_at:
            samples = self._native_instead
            gaps.pop("native stacks", None)
        for one in (one for one in samples if one.frames):
            report.native_threads.add(
                tid=one.tid, name=one.name, stack=add_stack(parts, one.frames)
            )
        if self._lacks_threads or not all(one.frames for one in samples):
            report.gaps.append(native.unread_thread().gap("some threads' stacks"))

    def explain_loss(self, report: RankReport) -> None:
        """Python has no stacks once it has shut down, as in a hang in MPI_Finalize."""
        if "stacks" not in self._probe.gaps:
            return
        files = self._counters.files
        if not report.HasField("ending") and interpreter.is_finalizing(self._pid, files):
            # If its stacks were readable before, it did not end when it became idle, but later.
            age_s = self._clock.monotonic() - self._lost_at
            report.ending.orderly, report.ending.age_s = True, min(report.progress.idle_s, age_s)
        if report.HasField("ending"):
            self._probe.gaps["stacks"] = Gap(what="stacks", why="its interpreter has shut down")

    def _read_all_native(self) -> list[Sample]:
        self._native_at = self._clock.monotonic()  # first, so that a failure is not repeated
        return native.read(self._pid)

    def _read_threads(self, is_asked: bool) -> None:
        pid, loaded, files = self._pid, self._counters.frameworks, self._counters.files
        main, *others = _threads_of(pid, files)
        samples = [main, *(sample for sample in others if sample.frames)]
        self.is_compiled = not main.pthread
        self._lacks_threads = not all(sample.frames for sample in (main, *others))
        self._probe("source", lambda: threads.add_lines(pid, samples))
        now = self._clock.monotonic()
        threads.date_sleep(self.threads, samples, now)
        self.threads = samples
        if self.is_compiled:
            loaded = [mpi]  # even if it is linked statically, and so is not seen to be loaded
        elif self.history.may_be_in_compiled_mpi(main, loaded, files, now) and (
            # A native stack takes a process of its own, which is too much for a rank that works.
            is_asked or not self.history.has_worked(samples, interpreter.digest(pid, files), now)
        ):
            self._probe("MPI call", lambda: compiled.add_mpi_call(pid, main), SLOW_S)
            if "MPI call" in self._probe.gaps and self.history.is_in_compiled_call:
                return  # a failed read does not show that the call has returned
        self._note(samples, loaded, now)

    def _read_without_python(self) -> None:
        """Reads native stacks instead, as in an exit handler that runs after Python has ended."""
        main = threads.from_kernel(self._pid, self._pid)
        self.threads = [main]
        if self._probe.needs_a_pause:
            return
        try:
            self._native_instead = native.read(self._pid)
            compiled.add_mpi_call(self._pid, main)
        except Unreadable as error:
            if error.why == NEEDS_A_PAUSE:  # any other failure adds nothing to the gap in stacks
                raise
        # A rank in MPI_Finalize is reported as having ended, and not as waiting for its peers.
        if main.frames and not main.frames[-1].function.endswith("MPI_Finalize"):
            self._note([main], [mpi], self._clock.monotonic())
        else:
            self.history.forget_call()

    def _note(self, samples: list[Sample], loaded: list[ModuleType], now: float) -> None:
        files = self._counters.files
        digest = (compiled.digest if self.is_compiled else interpreter.digest)(self._pid, files)
        completed = self.history.update(samples, loaded, files, digest, now)
        self.threads = [*samples, *filter(None, [self.history.step_thread])]
        self._probe.has_evidence = True
        # A readable queue is the better evidence: Horovod's calls also return when they fail.
        if completed and self._counters.queues.waiting_s() <= 1:
            self._progress.completed_at = now
            native.forbid_pauses(self._pid)


def _threads_of(pid: int, files: Mapping[str, int]) -> list[Sample]:
    """The main thread first. Raises `Unreadable` if the rank is Python's and shows no stack.

    A compiled program may link libpython, as LAMMPS does, and run no Python code.
    """
    if files and not cpython.interpreter_files(files):
        return compiled.read_threads(pid)
    try:
        if samples := threads.from_python(pid, files):
            return samples
        raise Unreadable("its interpreter runs no Python code", "It is starting or exiting.")
    except Unreadable:
        if not files or is_python(pid):
            raise
        samples = compiled.read_threads(pid)
        if any(cpython.INTERPRETER.search(frame.file) for frame in samples[0].frames):
            raise
        return samples
