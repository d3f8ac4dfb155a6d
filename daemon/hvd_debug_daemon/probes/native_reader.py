"""`python -m hvd_debug_daemon.probes.native_reader PID [REQUEST]` prints native stacks.

REQUEST is a `Request` as JSON. So is the output: the thread id and frames of each sample, and then
the number of pauses. A thread that could not be read has no frames.

This is a process of its own so that the guard of `native_pause` can kill it, and so that a
damaged ELF file can crash nothing else.
"""

from __future__ import annotations

import json
import os
import random
import sys
import time
from collections.abc import Iterator
from contextlib import suppress

from ..inrank.procfs import read_proc
from . import native_capture, native_pause
from .demangle import demangle
from .libdw import Unwinder, reaches_the_start
from .memory import Memory
from .native_capture import IS_X86, MACHINE, Capture, SamplingForbidden
from .native_protocol import EXIT_DENIED, EXIT_NEEDS_A_PAUSE, SAMPLE_PERIOD_S, RawFrame, Request
from .turn_counters import without_counters

# How long a running thread is waited for. On a crowded host it gets a CPU only now and then.
_PER_THREAD_S = 1.5
_IN_ALL_S = 4.0
_LAST_CHANCE_S = 0.02  # for each thread, once that time is used up
_MAX_ATTEMPTS = 4
_AS_IT_RUNS_S = 1.0
_TICKS_NS = (10_000, 60_000)  # a fixed tick would meet a loop that naps at the same place each time
_POLL_S = 0.002
_NAP_S = 0.1  # a thread that polls with naps is caught asleep within this time

_Sample = tuple[int, list[RawFrame]]


class ThreadReader:
    def __init__(self, memory: Memory, request: Request) -> None:
        self._pid, self._memory, self._may_pause = memory.pid, memory.fileno(), request.may_pause
        self.unwinder = Unwinder(memory, with_source=request.with_source)
        self._end = time.monotonic() + _IN_ALL_S
        self._watches: dict[int, native_pause.SpinWatch] = {}
        self.pauses = 0

    def frames(self, tid: int) -> list[RawFrame]:
        """Outermost first; empty if the thread could not be read.

        A running thread may be caught in code that cannot be unwound. Such a stump would look as
        if its call had returned, so the thread is read again, unless that takes a pause.
        """
        attempts = [self._read(tid)]
        while attempts[-1] and not reaches_the_start(attempts[-1]):
            if len(attempts) == _MAX_ATTEMPTS or self.pauses or self._asleep(tid):
                break
            attempts.append(self._read(tid))
        return max(attempts, key=len)

    def as_it_runs(self, tid: int, count: int) -> list[list[RawFrame]]:
        """Up to `count` stacks, which leave out the thread's naps and its count of turns."""
        stacks: list[list[RawFrame]] = []
        deadline, used_s = time.monotonic() + _AS_IT_RUNS_S, self._cpu_s(tid)
        while len(stacks) < count and (left_s := deadline - time.monotonic()) > 0:
            # Skip the kernel after a sample in a nap: short naps take nearly all of a loop's CPU.
            has_napped = any("sleep" in frame.function for last in stacks[-1:] for frame in last)
            try:
                tick_ns = random.randint(*_TICKS_NS)
                with native_capture.sampler(tid, tick_ns, in_kernel=not has_napped) as sampler:
                    capture = sampler.wait(left_s)
            except SamplingForbidden:
                capture = self._without_sampling(tid, deadline)
            if capture:
                stacks.append(self.unwinder.unwind(tid, capture))
            time.sleep(_POLL_S)  # on our CPU, the thread would otherwise do little but give samples
        variables = self.unwinder.variables.by_checksum
        return without_counters(stacks, variables, self._cpu_s(tid) - used_s)

    def _cpu_s(self, tid: int) -> float:
        with suppress(FileNotFoundError):  # a kernel may be built without it
            return int(read_proc(self._pid, f"task/{tid}/schedstat").split()[0]) / 1e9
        return time.monotonic()

    def _read(self, tid: int) -> list[RawFrame]:
        now = time.monotonic()
        deadline = max(min(now + _PER_THREAD_S, self._end), now + _LAST_CHANCE_S)
        try:
            capture = self._asleep(tid) or self._sampled(tid, deadline)
        except SamplingForbidden:
            capture = self._without_sampling(tid, deadline)
        if capture is None:
            return []
        frames = self.unwinder.unwind(tid, capture)
        # On aarch64 the innermost function may keep its return address in a register.
        lacks_registers = not IS_X86 and MACHINE.fp not in capture.registers and len(frames) == 1
        if lacks_registers and native_pause.sleeps_through_a_pause(self._pid, tid):
            return self.unwinder.unwind(tid, self._paused(tid))
        return frames

    def _asleep(self, tid: int) -> Capture | None:
        return native_capture.while_asleep(self._pid, tid, self._memory)

    def _sampled(self, tid: int, deadline: float) -> Capture | None:
        with native_capture.sampler(tid) as sampler:
            while time.monotonic() < deadline:
                if capture := sampler.wait(_POLL_S) or self._asleep(tid):
                    return capture
            return sampler.wait(0)

    def _without_sampling(self, tid: int, deadline: float) -> Capture | None:
        """Waits for the thread to fall asleep, or to show that a pause would not disturb it."""
        if tid not in self._watches:
            self._watches[tid] = native_pause.SpinWatch(self._pid, tid)
        if not self._may_pause:
            deadline = min(deadline, time.monotonic() + _NAP_S)
        while time.monotonic() < deadline:
            if self._watches[tid].is_spinning(_POLL_S):
                return self._paused(tid)
            if capture := self._asleep(tid):
                return capture
        if not self._may_pause:
            sys.exit(EXIT_NEEDS_A_PAUSE)
        return None

    def _paused(self, tid: int) -> Capture:
        if not self._may_pause:
            sys.exit(EXIT_NEEDS_A_PAUSE)
        self.pauses += 1
        return native_pause.capture(self._pid, tid, self._memory)


def _samples(pid: int, reader: ThreadReader, request: Request) -> Iterator[_Sample]:
    if request.addresses:  # each lies just after its call, and so may belong to the next line
        yield from ((at, reader.unwinder.place(at - 1)[::-1]) for at in request.addresses)
        return
    if request.as_it_runs:
        (tid,) = request.tids
        yield from ((tid, frames) for frames in reader.as_it_runs(tid, request.samples))
        return
    others = sorted(set(map(int, os.listdir(f"/proc/{pid}/task"))) - {pid})
    for count in range(request.samples):
        time.sleep(SAMPLE_PERIOD_S if count else 0)
        for tid in request.tids or (pid, *others):
            with suppress(OSError):  # the thread has ended
                yield tid, reader.frames(tid)


def main(pid: int, request: Request) -> None:
    with Memory(pid) as memory:
        reader = ThreadReader(memory, request)
        samples = [
            (tid, [frame._replace(function=demangle(frame.function, frame.file)) for frame in raw])
            for tid, raw in _samples(pid, reader, request)
        ]
    json.dump([samples, reader.pauses], sys.stdout)


if __name__ == "__main__":
    try:
        main(int(sys.argv[1]), Request(*json.loads("".join(sys.argv[2:]) or "[]")))
    except PermissionError:
        sys.exit(EXIT_DENIED)
