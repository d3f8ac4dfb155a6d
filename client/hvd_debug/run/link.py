"""What the wrapper and the supervisor tell each other. The wrapper never waits without a limit."""

from __future__ import annotations

import mmap
import socket
from collections.abc import Iterator
from contextlib import suppress

# The wrapper's events. Each comes with a number.
STARTED = "started"  # the launcher's pid
CANCELLED = "cancelled"  # the signal
ENDED = "ended"  # the launcher's status

_STALLED, _ABORTING = 0, 1


class Link:
    """Create it before the fork. Each side then closes the other's end."""

    def __init__(self) -> None:
        self.wrapper_end, self.supervisor_end = socket.socketpair()
        self._flags = mmap.mmap(-1, 2)

    @property
    def is_stalled(self) -> bool:
        """There is evidence that a cancellation would destroy."""
        return bool(self._flags[_STALLED])

    @is_stalled.setter
    def is_stalled(self, value: bool) -> None:
        self._flags[_STALLED] = value

    @property
    def is_aborting(self) -> bool:
        return bool(self._flags[_ABORTING])

    @is_aborting.setter
    def is_aborting(self, value: bool) -> None:
        self._flags[_ABORTING] = value

    # The wrapper's side.

    def send(self, event: str, number: int) -> None:
        with suppress(OSError):
            self.wrapper_end.send(f"{event} {number}\n".encode(), socket.MSG_DONTWAIT)

    def wait_for_evidence(self, seconds: float) -> None:
        self._receive(seconds)

    def wait_for_exit(self, seconds: float) -> None:
        while self._receive(seconds):
            pass

    def _receive(self, seconds: float) -> bytes:
        self.wrapper_end.settimeout(seconds)
        try:
            return self.wrapper_end.recv(64)
        except OSError:
            return b""
        finally:
            self.wrapper_end.settimeout(None)

    # The supervisor's side.

    def events(self) -> Iterator[tuple[str, int]]:
        """Ends when the wrapper is gone."""
        with suppress(OSError):
            for event, number in map(str.split, self.supervisor_end.makefile()):
                yield event, int(number)

    def evidence_saved(self) -> None:
        """Lets the wrapper pass on the signal that it holds."""
        with suppress(OSError):
            self.supervisor_end.send(b"!", socket.MSG_DONTWAIT)
