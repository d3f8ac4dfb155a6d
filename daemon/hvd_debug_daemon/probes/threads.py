"""The threads of one process: Python stack, kernel state and system call."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from hvd_debug_proto.parts import add_stack
from hvd_debug_proto.report_pb2 import Burst, Frame, Parts, SystemCall, Thread

from . import cpython, process, python_frames, source, syscalls
from .errors import Unreadable
from .memory import Invalid
from .process import Usage
from .python_code import RawStack

# PyTorch calls its operators through these files, so the line above them names the operator.
_DISPATCHER = re.compile(r"/torch/(_ops|_library/\w+|autograd/function)\.py$")


@dataclass
class Sample:
    tid: int
    usage: Usage | None = None
    system_call: SystemCall | None = None
    pthread: int = 0
    name: str = ""
    holds_gil: bool = False
    frames: list[Frame] = field(default_factory=list)
    burst: Burst | None = None
    inner_source: str = ""  # the innermost line that says what it calls, in whoever's code
    callers: int | None = None  # of a native stack: a checksum of its frames' variables
    asleep_since: float = math.inf  # since when it has been seen asleep without waking
    still_s: float = 0.0  # as in report.proto

    @property
    def call_name(self) -> str:
        return self.system_call.name if self.system_call else ""

    @property
    def is_sleeping(self) -> bool:
        """On a busy host a thread that has woken waits for the CPU, still on the same line."""
        return self.call_name in syscalls.SLEEPS or "sleep(" in self.inner_source

    def message(self, parts: Parts) -> Thread:
        return Thread(
            tid=self.tid,
            name=self.name,
            stack=add_stack(parts, self.frames) if self.frames else "",
            holds_gil=self.holds_gil,
            state=self.usage.state if self.usage else "",
            system_call=self.system_call,
            burst=self.burst,
            still_s=round(self.still_s, 1),
        )


def from_kernel(pid: int, tid: int) -> Sample:
    """Reads all that can be had from /proc alone."""
    return Sample(tid, process.thread_usage(pid, tid), syscalls.blocking_call(pid, tid))


def from_python(pid: int, files: Mapping[str, int] | None = None) -> list[Sample]:
    """Reads every thread that has a Python frame, the main one first. `files` are mapped ones."""
    try:
        with python_frames.attach(pid, files) as python:
            found = python.threads()
            tids = process.thread_ids(python.heap.memory, [thread.pthread for thread in found])
            samples = [_from_python(pid, tid, python, thread) for tid, thread in zip(tids, found)]
    except cpython.UnknownPython:
        raise Unreadable(
            "its Python is not a CPython from 3.7 to 3.15", "See whether `py-spy dump` reads it."
        ) from None
    except Invalid:
        raise Unreadable("its stacks kept changing under the read", "Try again.") from None
    samples = [sample for sample in samples if sample.frames]
    return sorted(samples, key=lambda sample: (sample.tid != pid, sample.tid))


def _from_python(
    pid: int, tid: int, python: python_frames.Python, thread: python_frames.Thread
) -> Sample:
    pthread, holds_gil = thread.pthread, python.holds_gil(thread)
    try:
        stack = since_fork(thread.stack())
    except Invalid:
        if process.thread_usage(pid, tid):
            raise
        stack = ()  # it has just ended
    sample = from_kernel(pid, tid)
    sample.pthread, sample.holds_gil = pthread, holds_gil
    sample.name = "MainThread" if tid == pid else thread.name()
    sample.frames = source.frames(stack, process.link(pid, "cwd"), is_main=tid == pid)
    return sample


def since_fork(stack: RawStack) -> RawStack:
    """Drops the frames that a forked worker still has from the parent that started it."""
    forks = [i for i, f in enumerate(stack) if f.file.endswith("/multiprocessing/popen_fork.py")]
    own = stack[forks[-1] + 1 :] if forks else ()
    return own or stack


def add_source(pid: int, frames: list[Frame]) -> None:
    own = [frame for frame in frames if frame.own]
    contexts = source.contexts(pid, {(frame.file, frame.line) for frame in own})
    for frame in own:
        frame.context_start, frame.context[:] = contexts[frame.file, frame.line]


def add_lines(pid: int, samples: list[Sample]) -> None:
    """Adds the source of the user's frames, and each thread's `inner_source`."""
    add_source(pid, [frame for sample in samples for frame in sample.frames])
    for sample in samples:
        if sample.tid == pid:
            source.mark_uncounted_loop(pid, sample.frames)
        for frame in [frame for frame in sample.frames if frame.own][-2:]:  # a loop and its helper
            frame.polls = source.polls(pid, frame)
        frames = [frame for frame in sample.frames if not _DISPATCHER.search(frame.file)]
        if frames:
            sample.inner_source = source.line(pid, frames[-1].file, frames[-1].line)


def date_sleep(before: list[Sample], after: list[Sample], now: float) -> None:
    """Sets `asleep_since`. A thread that has not run since the previous look keeps its time."""
    earlier = {sample.tid: sample for sample in before}
    for sample in after:
        old, usage = earlier.get(sample.tid), sample.usage
        sample.asleep_since = now
        if old and usage and usage.state != "R" and old.usage == usage:
            sample.asleep_since = min(old.asleep_since, now)
