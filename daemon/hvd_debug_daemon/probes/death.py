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

from ..inrank.procfs import stat, stat_fields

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
    """Waits on a thread of its own, since the order of deaths tells the first failure."""

    def __init__(self, pid: int, started: int) -> None:
        self.happened = threading.Event()
        self.at = 0.0
        self.status: int | None = None  # as from wait(); None if the kernel no longer says
        self._pid, self._started = pid, started
        threading.Thread(target=self._wait, daemon=True).start()

    def _wait(self) -> None:
        pidfd = ctypes.CDLL(None).syscall(_SYS_PIDFD_OPEN, self._pid, 0)
        if pidfd >= 0 and is_alive(self._pid, self._started):
            poll = select.poll()
            poll.register(pidfd, select.POLLIN)
            poll.poll()
        else:
            while is_alive(self._pid, self._started):
                time.sleep(_POLL_S)
        self.at = time.monotonic()
        self.status = self._zombie_status()
        if pidfd >= 0:
            if self.status is None:
                self.status = _reaped_status(pidfd)
            os.close(pidfd)
        self.happened.set()

    def _zombie_status(self) -> int | None:
        with suppress(OSError, IndexError):
            fields = stat_fields(self._pid)
            # The field reads 0 when we may not see it, so 0 proves nothing.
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
