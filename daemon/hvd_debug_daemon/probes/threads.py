"""The threads of one process: Python stack, kernel state and system call."""

from __future__ import annotations

import time
from dataclasses import dataclass, field

from hvd_debug_proto.parts import add_stack
from hvd_debug_proto.report_pb2 import Burst, Frame, Parts, SystemCall, Thread

from . import process, pyspy, source, syscalls
from .process import Usage


@dataclass
class Sample:
    tid: int
    usage: Usage | None
    system_call: SystemCall | None
    pthread: int = 0
    name: str = ""
    holds_gil: bool = False
    frames: list[Frame] = field(default_factory=list)
    burst: Burst | None = None
    # Since when it has been seen asleep without waking, on time.monotonic().
    asleep_since: float = field(default_factory=time.monotonic)

    def message(self, parts: Parts) -> Thread:
        return Thread(
            tid=self.tid,
            name=self.name,
            stack=add_stack(parts, self.frames) if self.frames else "",
            holds_gil=self.holds_gil,
            state=self.usage.state if self.usage else "",
            system_call=self.system_call,
            burst=self.burst,
        )


def from_kernel(pid: int, tid: int) -> Sample:
    """All that can be had without py-spy."""
    return Sample(tid, process.thread_usage(pid, tid), syscalls.blocking_call(pid, tid))


def from_python(pid: int) -> list[Sample]:
    """Every thread that has a Python frame, the main one first."""
    threads = [thread for thread in pyspy.dump(pid) if thread.stack]
    tids = process.thread_ids(pid, [thread.pthread for thread in threads])
    folder = process.working_directory(pid)
    samples = []
    for thread in threads:
        tid = tids.get(thread.pthread) or thread.tid or 0
        sample = from_kernel(pid, tid)
        sample.pthread, sample.holds_gil = thread.pthread, thread.holds_gil
        sample.name = thread.name
        sample.frames = source.frames(since_fork(thread.stack), folder, is_main=tid == pid)
        samples.append(sample)
    return sorted(samples, key=lambda sample: (sample.tid != pid, sample.tid))


def since_fork(stack: pyspy.RawStack) -> pyspy.RawStack:
    """A forked worker's stack still holds the frames in which its parent started it."""
    forks = [i for i, f in enumerate(stack) if f.file.endswith("/multiprocessing/popen_fork.py")]
    return stack[forks[-1] + 1 :] or stack if forks else stack


def add_source(pid: int, frames: list[Frame]) -> None:
    own = [frame for frame in frames if frame.own]
    contexts = source.contexts(pid, {(frame.file, frame.line) for frame in own})
    for frame in own:
        frame.context_start, frame.context[:] = contexts[frame.file, frame.line]


def carry_sleep(before: list[Sample], after: list[Sample]) -> None:
    """A thread that has not run since the look before has slept since then, or longer."""
    earlier = {sample.tid: sample for sample in before}
    for sample in after:
        old = earlier.get(sample.tid)
        if old and _is_unchanged(old.usage, sample.usage):
            sample.asleep_since = old.asleep_since


def have_slept(pid: int, samples: list[Sample]) -> bool:
    """There are some, and none has run since it was read."""
    return bool(samples) and all(
        _is_unchanged(sample.usage, process.thread_usage(pid, sample.tid)) for sample in samples
    )


def _is_unchanged(before: Usage | None, after: Usage | None) -> bool:
    return after is not None and after.state != "R" and before == after
