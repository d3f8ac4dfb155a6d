"""`python -m hvd_debug_daemon.probes.native_reader PID [REQUEST]` prints native stacks.

REQUEST is a `Request` as JSON. So is the output: for each sample of a thread, its id, the seconds
for which it was paused, and its frames.

This is a process of its own so that the guard of `native_capture` can kill it, and so that a
damaged ELF file can crash nothing else.
"""

from __future__ import annotations

import json
import os
import re
import sys
import time
from contextlib import suppress

from . import native_capture
from .demangle import demangle
from .libdw import Unwinder
from .native_protocol import EXIT_DENIED, SAMPLE_PERIOD_S, RawFrame, Request

_LIBC = re.compile(r"/(libc|libpthread|ld-musl)[-.][^/]*$")


def read_thread(
    unwinder: Unwinder, pid: int, tid: int, memory: int
) -> tuple[float, list[RawFrame]]:
    """Pauses the thread only if it is running, or if its stack cannot be unwound otherwise."""
    capture, may_pause = native_capture.while_asleep(pid, tid, memory)
    frames = unwinder.unwind(tid, capture) if capture else []
    if _is_whole(frames) or not may_pause:
        return 0.0, frames
    capture = native_capture.with_a_pause(pid, tid, memory)
    return capture.paused_s, unwinder.unwind(tid, capture)


def _is_whole(frames: list[RawFrame]) -> bool:
    """It goes back to where the C library has started the program or the thread."""
    in_libc = [bool(_LIBC.search(frame.module)) for frame in frames]
    is_main = any(frame.function.startswith("__libc_start") for frame in frames)
    return is_main or (in_libc[:2] == [True, True] and not all(in_libc))


def main(pid: int, request: Request) -> None:
    memory = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
    unwinder = Unwinder(pid, memory, with_source=request.with_source)
    samples = []
    for count in range(request.samples):
        time.sleep(SAMPLE_PERIOD_S if count else 0)
        for tid in request.tids or sorted(map(int, os.listdir(f"/proc/{pid}/task"))):
            with suppress(OSError):  # the thread has ended
                paused_s, frames = read_thread(unwinder, pid, tid, memory)
                frames = [f._replace(function=demangle(f.function, f.file)) for f in frames]
                samples.append((tid, paused_s, frames))
    json.dump(samples, sys.stdout)


if __name__ == "__main__":
    try:
        main(int(sys.argv[1]), Request(*json.loads("".join(sys.argv[2:]) or "[]")))
    except PermissionError:
        sys.exit(EXIT_DENIED)
