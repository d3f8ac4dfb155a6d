"""Decides from a rank's own threads whether it is waiting, working, or neither for sure.

A rank can wait below Python, in a GPU sync or in a library's MPI call. So it counts as working
only on a positive sign, and never because we do not recognise its call. Only a working rank may
be accused with more than `possible` confidence.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from enum import Enum
from functools import cached_property
from typing import NamedTuple

from hvd_debug_proto.device_sync import device_sync
from hvd_debug_proto.frames import below_own_code, innermost_own, source_line
from hvd_debug_proto.native_calls import NativeCall, native_call
from hvd_debug_proto.report_pb2 import STARTUP, Frame, RankReport, StackCall, Thread

from ...ranks import RankSet
from ..evidence import Evidence
from ..thresholds import GPU_BUSY_PERCENT
from .calls import DDP_BACKWARD, may_be_polling
from .threads import SLEEPS, ThreadView, calling_thread, explaining_thread, is_in_horovod

GPU = "cuda"  # the library of a wait for the GPU, which is no operation between ranks
_PYTHON_WAIT = re.compile(r"/(threading|queue|selectors|subprocess|socket)\.py$|/multiprocessing/")
_LOCK_LINE = re.compile(r"^with\b|\.(acquire|get|put|join)\(")
_NOT_A_FILE = ("/dev/nvidia", "/dev/kfd", "/dev/infiniband")
_AUTOGRAD = "pt_autograd"
_POLLS_MPI = re.compile(r"\bmpi_(test|im?probe)", re.I)
_HAVE_NAMESAKES = ("gather", "scatter", "reduce", "scan", "send", "recv", "wait", "probe")
_NAMES_MPI = re.compile(r"(?i)(?<![a-z])(comm|mpi|world)(?![a-z])[\w\[\]]*\.")
_NO_WAIT = (StackCall.COMPUTING, StackCall.LOADING, StackCall.DEVICE_SYNC)


class State(Enum):
    WAITING = "waiting"
    WORKING = "working"  # or blocked on something of its own
    UNKNOWN = "unknown"


class Reading(NamedTuple):
    """What a rank's threads show."""

    state: State
    call: StackCall | None = None  # what a waiting rank is in
    doubt: str = ""  # why the state is unknown; completes "It may be waiting too: ..."


WORKING = Reading(State.WORKING)


class ThreadStates:
    """The reading of each rank, made when it is first asked for."""

    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self._readings: dict[int, Reading] = {}

    def of(self, rank: int) -> Reading:
        if rank not in self._readings:
            self._readings[rank] = self._read(rank)
        return self._readings[rank]

    def among(self, ranks: RankSet, state: State) -> RankSet:
        return RankSet(rank for rank in ranks if self.of(rank).state is state)

    def stack_call(self, rank: int) -> StackCall | None:
        """The call that the rank's stacks show it waiting in, unless better evidence objects."""
        report = self.evidence.reports[rank]
        if report.ending.gone and self.evidence.may_have_succeeded:
            return None  # its last stack is older than its end, and the call may have returned
        call, stack = report.stack_call, calling_thread(report).stack
        is_refuted = (
            # The recorder would have seen such a call.
            (call.library in report.recording.started and report.recording.groups)
            # On a GPU the main thread sleeps in every backward pass, while another runs it.
            or (call.name == DDP_BACKWARD and uses_a_gpu(report))
            or (self._is_from_source(report) and stack in self._below and not self._below[stack])
        )
        is_believed = call.library and call.step not in _NO_WAIT and not is_refuted
        return call if is_believed else self.of(rank).call

    def is_guessed(self, rank: int) -> bool:
        """Whether its call may be a namesake, like `logits.gather(…)`, that nothing confirms."""
        report = self.evidence.reports[rank]
        if not (report.stack_call.name in _HAVE_NAMESAKES and self._is_from_source(report)):
            return False
        stack = calling_thread(report).stack
        line = source_line(self.evidence.stack(stack)[-1])
        return not _NAMES_MPI.search(line) and stack not in self._below

    def _is_from_source(self, report: RankReport) -> bool:
        """mpi4py's calls have no Python frame. A loop that polls is mostly outside MPI."""
        call = report.stack_call
        if call.library != "mpi4py" or call.kind == STARTUP or report.recording.groups:
            return False
        frames = self.evidence.stack(calling_thread(report).stack)
        return bool(frames) and frames[-1].own and not any(frame.polls for frame in frames)

    def _native_stacks(self, report: RankReport, thread: Thread) -> list[Sequence[Frame]]:
        """This thread's and autograd's only. Horovod's own thread is always in MPI or Gloo."""
        tid = thread.tid or report.process.pid
        own = (t for t in report.native_threads if t.tid == tid or t.name.startswith(_AUTOGRAD))
        return [self.evidence.stack(native.stack) for native in own]

    @cached_property
    def _below(self) -> dict[str, NativeCall | None]:
        """What native stacks show below each Python stack, on any rank; None if it is no wait."""
        found: dict[str, NativeCall | None] = {}
        for rank in self.evidence.having("native_threads"):
            report = self.evidence.reports[rank]
            for thread in (thread for thread in report.process.threads if thread.stack):
                stacks = self._native_stacks(report, thread)
                if call := _first_call(stacks):
                    found[thread.stack] = call
                # A stack that was not unwound as far as the interpreter refutes nothing.
                elif any("Py" in frame.function for frames in stacks for frame in frames):
                    found.setdefault(thread.stack, None)
        return found

    def gpu_is_busy(self, report: RankReport) -> bool | None:
        """Whether the rank has unfinished work on a GPU; None if we cannot tell."""
        own = [
            gpu.busy_percent >= GPU_BUSY_PERCENT
            for gpu in report.surroundings.gpus
            if gpu.HasField("busy_percent") and gpu.uuid not in self._shared_gpus
        ]
        return any(own) if own else None

    def _read(self, rank: int) -> Reading:
        report, thread = self.evidence.reports.get(rank), explaining_thread(self.evidence, rank)
        if report is None:
            return Reading(State.UNKNOWN, doubt="it gave no report")
        if report.stack_call.step in (StackCall.COMPUTING, StackCall.LOADING):
            return WORKING
        if thread and (thread.is_child or thread.own_activity == "moving" or _is_on_a_file(thread)):
            return WORKING
        call = self._native_call(report, thread) or self._device_sync(report, thread)
        if call is None and thread and is_in_horovod(thread.frames):
            call = NativeCall("Horovod", thread.frames[-1].function)
        if call is None:
            # Its other threads or its children may move data while it waits, so this comes second.
            doubt = "" if thread and thread.activity == "moving" else self._doubt(report, thread)
            return Reading(State.UNKNOWN, doubt=doubt) if doubt else WORKING
        is_measured = report.native_threads or (thread and thread.activity)
        if self.evidence.has_moved(report) and not (is_measured or report.stack_call.frozen):
            doubt = f"it is in {call.name}, but was elsewhere a moment ago"
            return Reading(State.UNKNOWN, doubt=doubt)
        return Reading(State.WAITING, _as_stack_call(report, call))

    def _native_call(self, report: RankReport, thread: ThreadView | None) -> NativeCall | None:
        """Return its native call, or if that was not read, that of a rank with the same stack."""
        if thread and (call := native_call(below_own_code(thread.frames))):
            return call  # a compiled program's own stack
        own = thread.thread if thread else Thread()
        if report.native_threads:
            return _first_call(self._native_stacks(report, own))
        return self._below.get(own.stack)

    def _device_sync(self, report: RankReport, thread: ThreadView | None) -> NativeCall | None:
        """Recognise a wait for the GPU by its line, or by a busy GPU below a motionless thread."""
        is_busy = self.gpu_is_busy(report)
        if report.stack_call.step == StackCall.DEVICE_SYNC:
            name = report.stack_call.name
        elif uses_a_gpu(report):
            stacks = (self.evidence.stack(each.stack) for each in report.process.threads)
            name = next(filter(None, map(device_sync, stacks)), "")
        else:
            return None
        is_in_one_call = thread and thread.frames and thread.thread.burst.stacks <= 1
        if not name and is_busy and thread and is_in_one_call and not _sleeps_on_its_own(thread):
            name = "a wait for the GPU"
        return NativeCall("CUDA", name) if name and is_busy is not False else None

    def _doubt(self, report: RankReport, thread: ThreadView | None) -> str:
        """Say why a rank in no recognised wait may be waiting all the same; "" if it cannot be."""
        is_busy = self.gpu_is_busy(report)
        if is_busy or report.flight_recorder.open:
            return "it has work that is not finished" + (" on its GPU" if is_busy else "")
        is_asleep = thread is not None and thread.thread.state != "R"
        if is_asleep and is_busy is None and uses_a_gpu(report) and not follows_nccl(report):
            return "we cannot see whether its GPU has unfinished work"
        if may_be_polling(self.evidence, report):
            return "it keeps testing a request, and sleeps in between"
        if thread and thread.thread.burst.wakeups and _polls_mpi(thread):
            return "its loop may be testing a request"
        if thread and thread.frames and "/torch/distributed/" in thread.frames[-1].file:
            return "it is inside torch.distributed"
        if report.native_threads or (thread and _sleeps_on_its_own(thread)):
            return ""
        if thread is None or not thread.frames:
            if self.evidence.is_from_files and report.flight_recorder.groups:
                return "" if _follows_all(report) else "Gloo does not record a send or receive"
            return "its stacks could not be read"
        # A thread that spins beside an idle GPU is not waiting for that GPU.
        is_running = thread.activity == "spinning" or thread.thread.state == "R"
        if is_running and is_busy is False and not device_sync(thread.frames):
            return ""
        return "it is in compiled code, and its native stack was not read"

    @cached_property
    def _shared_gpus(self) -> set[str]:
        reports = self.evidence.reports.values()
        users = Counter(gpu.uuid for report in reports for gpu in report.surroundings.gpus)
        return {uuid for uuid, count in users.items() if uuid and count > 1}


def uses_a_gpu(report: RankReport) -> bool:
    return (
        bool(report.surroundings.gpus)
        or any(group.backend.startswith("nccl") for group in report.flight_recorder.groups)
        or any(call.arguments.device == "cuda" for call in report.recording.recent[-1:])
    )


def follows_nccl(report: RankReport) -> bool:
    """Whether Flight Recorder tells which of its NCCL operations have completed."""
    groups = report.flight_recorder.groups
    return any(group.backend.startswith("nccl") and group.HasField("completed") for group in groups)


def _follows_all(report: RankReport) -> bool:
    """Whether Flight Recorder would show any call that the rank waits in."""
    groups = report.flight_recorder.groups
    return all(g.backend != "gloo" and g.HasField("completed") and not g.at_least for g in groups)


def _first_call(stacks: list[Sequence[Frame]]) -> NativeCall | None:
    return next(filter(None, map(native_call, stacks)), None)


def _polls_mpi(thread: ThreadView) -> bool:
    """Whether compiled code tests a request near this line, and so may be asleep between tests."""
    own = innermost_own(thread.frames)
    return own is not None and any(map(_POLLS_MPI.search, own.context))


def _as_stack_call(report: RankReport, call: NativeCall) -> StackCall:
    """Add the call's age. It is `frozen` unless Python code has run, as in a loop of calls."""
    progress, seen = report.progress, report.stack_call
    age_s = min(progress.idle_s, progress.moved_s if progress.HasField("moved_s") else 1e9)
    frozen = not progress.HasField("frozen_s") or progress.frozen_s >= age_s / 2
    if seen.step == StackCall.DEVICE_SYNC:
        age_s, frozen = seen.age_s, seen.frozen
    return StackCall(
        library=call.library.lower(),
        name=call.name,
        kind=call.kind,
        age_s=age_s,
        frozen=frozen,
        step=StackCall.DEVICE_SYNC if call.library == "CUDA" else StackCall.NO_STEP,
    )


def _is_on_a_file(thread: ThreadView) -> bool:
    call = thread.thread.system_call
    if call.target.startswith(_NOT_A_FILE):
        return False
    is_file = call.target.startswith("/") or call.name in ("fsync", "fdatasync")
    return is_file or (thread.thread.state == "D" and call.name != "ioctl")


def _sleeps_on_its_own(thread: ThreadView) -> bool:
    """Whether its Python code waits for a timer, a lock, a child, a pipe or a socket."""
    call = thread.thread.system_call
    # MPI and CUDA wait in poll() too.
    is_on_a_peer = call.target and not call.target.startswith("/") and "poll" not in call.name
    if is_on_a_peer or call.name in ("wait4", "waitid"):
        return True
    if not thread.frames:
        return False
    line = source_line(thread.frames[-1])
    if _PYTHON_WAIT.search(thread.frames[-1].file) or "sleep(" in line:
        return True
    # Libraries' frames come without their source.
    return (call.name in SLEEPS and not line) or bool(
        call.name == "futex" and _LOCK_LINE.search(line)
    )
