"""`python -m hvd_debug_daemon.probes.native_reader PID` prints a process's native stacks as JSON.

This is the only code that pauses a rank, and the kernel itself ends that pause:

- The threads are held with PTRACE_SEIZE, which sends no SIGSTOP. However this process ends, they
  run on. (pystack's own PTRACE_ATTACH does send one, and a killed reader leaves it behind.)
- A kernel timer sends this process SIGKILL, which works even if it has been stopped and whatever
  has become of its parent.
- A thread has one tracer at most, so there is one reader at a time.
"""

from __future__ import annotations

import ctypes
import errno
import json
import os
import signal
import struct
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from pystack.engine import NativeReportingMode, get_process_threads

from .native_protocol import EXIT_DENIED, EXIT_TRACED, PAUSE_LIMIT_S

_PTRACE_DETACH, _PTRACE_SEIZE, _PTRACE_INTERRUPT = 17, 0x4206, 0x4207
_WAIT_ALL = 0x40000000  # __WALL: threads too
_libc = ctypes.CDLL(None, use_errno=True)
_libc.ptrace.argtypes = [ctypes.c_long] * 4


@contextmanager
def _guard() -> Iterator[None]:
    timers = ctypes.CDLL("librt.so.1")
    event = struct.pack("@Qii48x", 0, signal.SIGKILL, 0)  # sigevent with SIGEV_SIGNAL
    expiry = struct.pack("@4l", 0, 0, *divmod(int(PAUSE_LIMIT_S * 1e9), 10**9))
    timer = ctypes.c_void_p()
    if timers.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(timer)):
        sys.exit("cannot create the guard's timer")
    if timers.timer_settime(timer, 0, expiry, None):
        sys.exit("cannot set the guard's timer")
    yield
    timers.timer_delete(timer)


def _hold(pid: int) -> dict[int, int]:
    """Each held thread, with the signal that it was about to take and must still get."""
    seized = []
    for tid in sorted(map(int, os.listdir(f"/proc/{pid}/task"))):
        if _libc.ptrace(_PTRACE_SEIZE, tid, 0, 0) == 0:
            _libc.ptrace(_PTRACE_INTERRUPT, tid, 0, 0)
            seized.append(tid)
        elif ctypes.get_errno() != errno.ESRCH:
            with open(f"/proc/{pid}/task/{tid}/status") as status:
                sys.exit(EXIT_DENIED if "TracerPid:\t0\n" in status.read() else EXIT_TRACED)
    held = {}
    for tid in seized:
        stop = os.waitpid(tid, _WAIT_ALL)[1]
        if os.WIFSTOPPED(stop):
            held[tid] = 0 if stop >> 16 else os.WSTOPSIG(stop)
    return held


def main(pid: int) -> None:
    with _guard():
        held = _hold(pid)
        try:
            threads = list(get_process_threads(pid, False, NativeReportingMode.ALL))
        finally:
            for tid, pending in held.items():
                _libc.ptrace(_PTRACE_DETACH, tid, 0, pending)
    stacks = {t.tid: [(f.library, f.symbol) for f in t.native_frames] for t in threads}
    json.dump(stacks, sys.stdout)


if __name__ == "__main__":
    main(int(sys.argv[1]))
