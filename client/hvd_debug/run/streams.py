"""Passes the job's output on, byte for byte, and offers the supervisor a copy."""

from __future__ import annotations

import fcntl
import os
import select
import signal
import subprocess
import termios
import threading
import tty
from contextlib import suppress

_CHUNK = 1 << 16
_F_SETPIPE_SZ = 1031
_COPY_BUFFER = 1 << 20


class Stream:
    """One of our own output descriptors. The job writes to `job_end` instead."""

    def __init__(self, target: int, copy: int) -> None:
        self._target, self._copy = target, copy
        self._is_terminal = os.isatty(target)
        # A program buffers its output and drops its colours unless it sees a terminal.
        try:
            self._source, self.job_end = os.openpty() if self._is_terminal else os.pipe()
        except OSError:  # no /dev/pts, or no terminal is left: the job must start all the same
            self._is_terminal = False
            self._source, self.job_end = os.pipe()
        if self._is_terminal:
            tty.setraw(self.job_end)
            self.resize()
        os.set_blocking(copy, False)
        with suppress(OSError):
            fcntl.fcntl(copy, _F_SETPIPE_SZ, _COPY_BUFFER)
        self._job_ended, self._tell_job_ended = os.pipe()
        self._thread = threading.Thread(target=self._pump, daemon=True)

    def start(self) -> None:
        os.close(self.job_end)
        self._thread.start()

    def resize(self) -> None:
        if self._is_terminal:
            with suppress(OSError):
                size = fcntl.ioctl(self._target, termios.TIOCGWINSZ, bytes(8))
                fcntl.ioctl(self._source, termios.TIOCSWINSZ, size)

    def finish(self) -> None:
        """Returns when all that the job wrote has been passed on."""
        os.close(self._tell_job_ended)
        self._thread.join()

    def _pump(self) -> None:
        left = _COPY_BUFFER  # more than a pipe holds
        # Closing the source on an error gives the job the broken pipe that it would have had.
        with suppress(OSError):
            while True:
                ready = select.select([self._source, self._job_ended], [], [])[0]
                if self._source not in ready or left <= 0:
                    self._hand_over()
                    break
                data = os.read(self._source, _CHUNK)
                if not data:
                    break
                self._write(data)
                with suppress(OSError):  # the supervisor is slow or gone, and misses this part
                    os.write(self._copy, data)
                left -= len(data) if self._job_ended in ready else 0
        os.close(self._source)
        os.close(self._copy)

    def _write(self, data: bytes) -> None:
        view = memoryview(data)
        while view:
            try:
                view = view[os.write(self._target, view) :]
            except BlockingIOError:
                select.select([], [self._target], [])
            except BrokenPipeError:
                raise
            except OSError:  # a full disk or a closed terminal loses output, but not the job
                return

    def _hand_over(self) -> None:
        """Something that the launcher started lives on, and must still be able to write."""
        subprocess.Popen(
            ["cat"],
            stdin=self._source,
            stdout=self._target,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, []),
        )
