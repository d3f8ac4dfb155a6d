"""Runs probes under a deadline, so that none can hang or fail its caller."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, TypeVar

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
_NO_THREAD = "no thread can be started to read it", "Raise `ulimit -u` or the cgroup's pids.max."


class _Abandoned(BaseException):
    """Ends the work of a thread that was given up, once its read returns after all."""


@dataclass
class _Read:
    what: str
    left_s: float


class _Worker(threading.Thread, Generic[T]):
    """A daemon thread, since one that is stuck must not hold up the exit of our process."""

    result: T

    def __init__(self, work: Callable[[], T]) -> None:
        super().__init__(daemon=True)
        self._work, self._used_s = work, 0.0
        self._cpu_clock: int | None = None
        self.read: _Read | None = None  # the probe that it is in
        self.error: BaseException | None = None

    def run(self) -> None:
        self._cpu_clock = time.pthread_getcpuclockid(threading.get_ident())
        try:
            self.result = self._work()
        except (Exception, _Abandoned) as error:  # noqa: BLE001
            self.error = error

    def is_working(self) -> bool:
        """Whether it has used a CPU since the last call, or waits for one."""
        with suppress(OSError):  # it has just ended
            if self._cpu_clock is not None and self.native_id:
                before_s, self._used_s = self._used_s, time.clock_gettime(self._cpu_clock)
                has_run = self._used_s - before_s > _WORKING_CPU_S
                return has_run or is_runnable(os.getpid(), self.native_id)
        return True


class Prober:
    """Abandons a read that blocks, and does not begin it again until it has ended.

    A read of /proc or of a source file can block for good: on a dead NFS server, or on a lock
    that a process in state D holds. One caller at a time may use a prober.
    """

    def __init__(self, while_waiting: Callable[[], None] = lambda: None) -> None:
        self._while_waiting = while_waiting
        self._lock = threading.Lock()
        self._stuck: dict[str, threading.Thread] = {}
        self._is_inline = False

    def together(self, work: Callable[[], T]) -> T:
        """Runs `work`, and all the probes that it calls, on one other thread.

        If a probe blocks, `work` begins again on a new thread, and there that probe fails at once.
        """
        while True:
            worker = _Worker(work)
            try:
                worker.start()
            except RuntimeError:
                return self._with_every_probe_failing(work)
            if self._has_finished(worker):
                if worker.error:
                    raise worker.error
                return worker.result

    def run(self, what: str, pid: int, probe: Callable[[], T], seconds: float) -> T:
        """Returns the probe's result. Every failure becomes `Unreadable`."""
        worker = threading.current_thread()
        if self._is_inline:
            raise Unreadable(*_NO_THREAD)
        if not isinstance(worker, _Worker):
            return self.together(lambda: self.run(what, pid, probe, seconds))
        self._end_if_abandoned(worker)
        if what in self._stuck and self._stuck[what].is_alive():
            raise Unreadable(*_BLOCKED)
        outer, worker.read = worker.read, _Read(what, seconds)
        try:
            return probe()
        except Exception as error:  # noqa: BLE001
            raise _explain(error, pid) from None
        finally:
            with self._lock:
                worker.read = outer
            self._end_if_abandoned(worker)

    def _has_finished(self, worker: _Worker[T]) -> bool:
        """Waits in slices, so that the time for which we ourselves are suspended does not count."""
        while True:
            worker.join(_SLICE_S)
            if not worker.is_alive():
                return True
            self._while_waiting()
            cost_s = _SLICE_S * (_WORKING_SLICE if worker.is_working() else 1)
            with self._lock:
                if read := worker.read:
                    read.left_s -= cost_s
                    if read.left_s <= 0:
                        self._stuck[read.what] = worker
                        return False

    def _end_if_abandoned(self, worker: _Worker[T]) -> None:
        if worker in list(self._stuck.values()):
            raise _Abandoned

    def _with_every_probe_failing(self, work: Callable[[], T]) -> T:
        self._is_inline = True
        try:
            return work()
        finally:
            self._is_inline = False


def _explain(error: BaseException, pid: int) -> Unreadable:
    if isinstance(error, Unreadable):
        return error
    if isinstance(error, PermissionError):
        return denied(pid)
    if isinstance(error, (FileNotFoundError, ProcessLookupError)):
        return Unreadable("the process ended while it was being read", "Look at the job's output.")
    _log.debug("a probe of pid %d failed", pid, exc_info=error)
    return Unreadable(f"{type(error).__name__}: {error}", "Please report this as a bug.")
