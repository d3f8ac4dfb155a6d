"""Lets a process group's threads finish before Python shuts down.

A Gloo thread frees a collective's tensors after the caller has gone on, and needs the GIL for that.
If it is still waiting when Python's shutdown begins, the rank aborts. That is PyTorch's own race,
but it is lost more often on a busy host, and our processes make the host busier.
"""

from __future__ import annotations

import posix
from time import monotonic, sleep

from .files import unless_gone

_TASKS = "/proc/self/task"
_MAX_WAIT_S = 0.5


class GroupThreads:
    """The threads that were started while a process group was being made."""

    def __init__(self) -> None:
        self._threads: set[str] = set()
        self._earlier: set[str] = set()

    def before_group(self, _call: object) -> None:
        self._earlier = set(posix.listdir(_TASKS))

    def after_group(self, _call: object) -> None:
        now = set(posix.listdir(_TASKS))
        self._threads = (self._threads & now) | (now - self._earlier)

    def wait_until_idle(self) -> None:
        deadline = monotonic() + _MAX_WAIT_S
        while self._is_any_running() and monotonic() < deadline:
            sleep(0.001)

    def _is_any_running(self) -> bool:
        return any(unless_gone(_is_running, f"{_TASKS}/{one}/stat") for one in self._threads)


def _is_running(stat: str) -> bool:
    """A thread that waits for the GIL counts as running, since our read lets go of the GIL."""
    descriptor = posix.open(stat, posix.O_RDONLY)
    try:
        return posix.read(descriptor, 128).rpartition(b") ")[2].startswith(b"R")
    finally:
        posix.close(descriptor)
