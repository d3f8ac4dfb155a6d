"""What the wrapper knows of the launcher, in memory that it shares with the supervisor."""

from __future__ import annotations

import ctypes
import mmap


class LauncherState(ctypes.Structure):
    """Neither process has to wait for the other, or to be running, to tell it something."""

    _fields_ = (
        ("pid", ctypes.c_int),
        ("cancelled_by", ctypes.c_int),  # the first signal that was sent to end it
        ("cancelled_at", ctypes.c_double),  # on the monotonic clock
        ("has_ended", ctypes.c_bool),
        ("status", ctypes.c_int),  # negative for a signal
        ("is_aborted", ctypes.c_bool),  # the one field that the supervisor writes
    )

    @classmethod
    def shared(cls) -> LauncherState:
        """One that stays the same in both processes after a fork."""
        return cls.from_buffer(mmap.mmap(-1, ctypes.sizeof(cls)))

    @property
    def has_succeeded(self) -> bool:
        return bool(self.has_ended and not (self.status or self.cancelled_by))
