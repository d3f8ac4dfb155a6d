"""Runs probes so that none can hang or fail its caller."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, TimeoutError
from typing import Any, TypeVar

from ..background import in_background
from .errors import Unreadable, denied

T = TypeVar("T")


class Prober:
    """A read of /proc or of a source file can block for good, on a dead NFS server or on a lock
    that a process in state D holds. Such a read is abandoned, and not begun again until it ends.
    """

    def __init__(self) -> None:
        self._stuck: dict[str, Future[Any]] = {}

    def run(self, what: str, pid: int, probe: Callable[[], T], seconds: float) -> T:
        """The probe's result. Every failure becomes `Unreadable`."""
        late = Unreadable(
            "the read blocks in the kernel",
            "Look for a hung file system or driver in `dmesg` on that host.",
        )
        if what in self._stuck and not self._stuck[what].done():
            raise late
        result = in_background(probe)
        try:
            error = result.exception(seconds)
        except TimeoutError:
            self._stuck[what] = result
            raise late from None
        if error:
            raise _explain(error, pid)
        return result.result()


def _explain(error: BaseException, pid: int) -> Unreadable:
    if isinstance(error, Unreadable):
        return error
    if isinstance(error, PermissionError):
        return denied(pid)
    if isinstance(error, (FileNotFoundError, ProcessLookupError)):
        return Unreadable("the process ended while it was being read", "Look at the job's output.")
    return Unreadable(f"{type(error).__name__}: {error}", "Please report this as a bug.")
