"""When and how a process ended, though it is not our child."""

from __future__ import annotations

import ctypes
import fcntl
import os
import select
import struct
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from ..inrank.procfs import stat, stat_fields

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

_SYS_PIDFD_OPEN = 434  # conda's Pythons lack os.pidfd_open
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 8  # Linux 6.15
_POLL_S = 0.25  # before Linux 5.3 there is no pidfd to wait on


def is_alive(pid: int, started: int) -> bool:
    """False for a zombie, and for another process that has since been given the pid."""
    try:
        now = stat(pid)
    except OSError:
        return False
    return bool(now.started == started and now.state not in "ZX")


class Death:
    """Notes the moment at which a process ends, since the order of deaths tells the first failure.

    It waits on `loop` if it is given one, and otherwise on a thread of its own. Of several that
    are given the rank's `folder`, the first to see the end tells the others: a rank may end before
    its sidecar has loaded.
    """

    def __init__(
        self,
        pid: int,
        started: int,
        loop: AbstractEventLoop | None = None,
        folder: os.PathLike[str] | None = None,
    ) -> None:
        self.happened = threading.Event()
        self.at = 0.0
        self.status: int | None = None  # as from wait(); None if the kernel no longer says
        self._pid, self._started, self._folder = pid, started, folder
        self._pidfd: int = ctypes.CDLL(None).syscall(_SYS_PIDFD_OPEN, pid, 0)
        if not is_alive(pid, started):
            self._note_end()
        elif loop and self._pidfd >= 0:
            loop.call_soon_threadsafe(loop.add_reader, self._pidfd, self._note_end, loop)
        else:
            threading.Thread(target=self._wait, daemon=True).start()

    def _wait(self) -> None:
        if self._pidfd >= 0:
            poll = select.poll()
            poll.register(self._pidfd, select.POLLIN)
            poll.poll()
        while self._pidfd < 0 and is_alive(self._pid, self._started):
            time.sleep(_POLL_S)
        self._note_end()

    def _note_end(self, loop: AbstractEventLoop | None = None) -> None:
        self.at = time.monotonic()
        self.status = self._zombie_status()
        if loop:
            loop.remove_reader(self._pidfd)
        if self._pidfd >= 0:
            if self.status is None:
                self.status = _reaped_status(self._pidfd)
            os.close(self._pidfd)
        if self._folder:
            with suppress(OSError, ValueError):
                self._agree_on(os.path.join(self._folder, f"death-{self._pid}"))
        self.happened.set()

    def _agree_on(self, note: str) -> None:
        """A link is made whole and only once, so it holds what the first of us saw."""
        with suppress(FileExistsError):
            os.symlink(f"{self.at} {'' if self.status is None else self.status}", note)
        at, status = os.readlink(note).split(" ")
        self.at, self.status = min(self.at, float(at)), int(status) if status else self.status

    def _zombie_status(self) -> int | None:
        with suppress(OSError, IndexError):
            fields = stat_fields(self._pid)
            # Ignore a status of 0: the kernel also shows 0 to those who may not see it.
            if int(fields[22]) == self._started and int(fields[52]):
                return int(fields[52])
        return None


def _reaped_status(pidfd: int) -> int | None:
    with suppress(OSError):
        info = fcntl.ioctl(pidfd, _PIDFD_GET_INFO, struct.pack("<Q56x", _PIDFD_INFO_EXIT))
        mask, status = struct.unpack("<Q52xi", info)
        if mask & _PIDFD_INFO_EXIT:
            return int(status)
    return None
