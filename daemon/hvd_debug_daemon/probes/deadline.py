"""Runs probes under a deadline, so that none can hang or fail its caller."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, TypeVar

from ..background import in_background
from .errors import Unreadable, denied
from .process import is_runnable

T = TypeVar("T")
_log = logging.getLogger(__name__)

_SLICE_S = 0.25
# A slice in which the read uses the CPU, or waits for one on a crowded host, counts for a tenth,
# as the read is slow but not blocked.
_WORKING_CPU_S = 0.005
_WORKING_SLICE = 0.1
_BLOCKED = (
    "the read blocks in the kernel",
    "Look for a hung file system or driver in `dmesg` on that host.",
)


class Prober:
    """Abandons a read that blocks, and does not begin it again until it has ended.

    A read of /proc or of a source file can block for good: on a dead NFS server, or on a lock
    that a process in state D holds.
    """

    def __init__(self, while_waiting: Callable[[], None] = lambda: None) -> None:
        self._while_waiting = while_waiting
        self._stuck: dict[str, Future[Any]] = {}

    def run(self, what: str, pid: int, probe: Callable[[], T], seconds: float) -> T:
        """Returns the probe's result. Every failure becomes `Unreadable`."""
        if what in self._stuck and not self._stuck[what].done():
            raise Unreadable(*_BLOCKED)
        threads: list[tuple[int, int]] = []  # the read's CPU clock and tid, once it has started

        def timed_probe() -> T:
            clock = time.pthread_getcpuclockid(threading.get_ident())
            threads.append((clock, threading.get_native_id()))
            return probe()

        try:
            result = in_background(timed_probe)
        except RuntimeError:
            remedy = "Raise `ulimit -u` or the cgroup's pids.max."
            raise Unreadable("no thread can be started to read it", remedy) from None
        # Waiting in slices keeps the time for which we ourselves are suspended from counting.
        slices, used_s = float(max(round(seconds / _SLICE_S), 1)), 0.0
        while not wait([result], _SLICE_S).done:
            self._while_waiting()
            before_s, is_slow = used_s, True
            with suppress(IndexError, OSError):  # its thread has not started, or has just ended
                clock, tid = threads[0]
                used_s = time.clock_gettime(clock)
                is_slow = used_s - before_s > _WORKING_CPU_S or is_runnable(os.getpid(), tid)
            slices -= _WORKING_SLICE if is_slow else 1
            if slices <= 0:
                self._stuck[what] = result
                raise Unreadable(*_BLOCKED)
        if error := result.exception():
            raise _explain(error, pid)
        return result.result()


def _explain(error: BaseException, pid: int) -> Unreadable:
    if isinstance(error, Unreadable):
        return error
    if isinstance(error, PermissionError):
        return denied(pid)
    if isinstance(error, (FileNotFoundError, ProcessLookupError)):
        return Unreadable("the process ended while it was being read", "Look at the job's output.")
    _log.debug("a probe of pid %d failed", pid, exc_info=error)
    return Unreadable(f"{type(error).__name__}: {error}", "Please report this as a bug.")
