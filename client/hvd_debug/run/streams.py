"""Connects the job's standard output and error, and gives the supervisor a copy of them.

A file or a device goes to the job as it is, so that fsync, seeks and a full disk act as they do
without us; the supervisor reads its copy from the file. Anything else cannot be read back, so the
job writes to a relay.
"""

from __future__ import annotations

import fcntl
import logging
import os
import select
import signal
import stat
import subprocess
import termios
import threading
import tty
from contextlib import suppress

_CHUNK = 1 << 16
_F_SETPIPE_SZ = 1031
_COPY_BUFFER = 1 << 20
_log = logging.getLogger(__name__)


def close_inherited_descriptors() -> None:
    """Lets go of the job's input, locks and pipes, so that they close when the job closes them."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            if descriptor > 2 and os.get_inheritable(descriptor):
                os.close(descriptor)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)


class Streams:
    def __init__(self) -> None:
        self.copies: list[int] = []  # for the supervisor to read
        self._relays: list[Relay] = []
        targets = [fd for fd in (1, 2) if os.get_inheritable(fd)]  # the others were closed
        # One relay for both keeps their order when they go to the same place.
        is_shared = len(targets) == 2 and os.path.sameopenfile(1, 2)
        for descriptors in [targets] if is_shared else [[fd] for fd in targets]:
            if stat.S_ISREG(os.fstat(descriptors[0]).st_mode):
                self._read_back(descriptors[0])
            elif _needs_relay(descriptors[0]):
                read, write = os.pipe()
                self.copies.append(read)
                self._relays.append(Relay(descriptors, write))

    def start(self) -> None:
        """In the wrapper, once the supervisor has the copies."""
        for descriptor in self.copies:
            os.close(descriptor)
        for relay in self._relays:
            relay.start()

    def close_relays(self) -> None:
        """In the supervisor, which must keep none of the job's pipes open."""
        for relay in self._relays:
            relay.close()

    def redirect(self) -> None:
        """In the process that is about to become the launcher."""
        for relay in self._relays:
            for descriptor in relay.descriptors:
                os.dup2(relay.job_end, descriptor)

    def job_started(self) -> None:
        for relay in self._relays:
            os.close(relay.job_end)

    def resize(self) -> bool:
        """Gives the job's terminals the size of the real ones. True if one has changed."""
        return sum(relay.resize() for relay in self._relays) > 0

    def finish(self) -> None:
        """Returns when all that the job wrote has been passed on."""
        for relay in self._relays:
            relay.finish()

    def _read_back(self, descriptor: int) -> None:
        try:
            copy = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
        except OSError as error:
            _log.warning("cannot read the job's output back from its file: %s", error)
            return
        os.lseek(copy, 0, os.SEEK_END)  # what the file already holds is not this job's
        self.copies.append(copy)


def _needs_relay(descriptor: int) -> bool:
    status = os.fstat(descriptor)
    is_device = stat.S_ISCHR(status.st_mode) or stat.S_ISBLK(status.st_mode)
    return not is_device or os.isatty(descriptor) or os.path.samestat(status, os.stat(os.devnull))


class Relay:
    """Passes what the job writes to `job_end` on to our own descriptor, byte for byte."""

    def __init__(self, descriptors: list[int], copy: int) -> None:
        self.descriptors = descriptors
        self._target, self._copy = descriptors[0], copy
        self._is_terminal = os.isatty(self._target)
        # A program buffers its output and drops its colours unless it sees a terminal.
        self._source, self.job_end = os.openpty() if self._is_terminal else os.pipe()
        if self._is_terminal:
            tty.setraw(self.job_end)
            self.resize()
        os.set_blocking(copy, False)
        with suppress(OSError):
            fcntl.fcntl(copy, _F_SETPIPE_SZ, _COPY_BUFFER)
        self._job_ended, self._tell_job_ended = os.pipe()
        self._thread = threading.Thread(target=self._pump, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        for descriptor in (self._source, self.job_end, self._copy, self._tell_job_ended):
            os.close(descriptor)

    def resize(self) -> bool:
        if self._is_terminal and self._source >= 0:
            with suppress(OSError):
                size = fcntl.ioctl(self._target, termios.TIOCGWINSZ, bytes(8))
                if size != fcntl.ioctl(self._source, termios.TIOCGWINSZ, bytes(8)):
                    fcntl.ioctl(self._source, termios.TIOCSWINSZ, size)
                    return True
        return False

    def finish(self) -> None:
        os.close(self._tell_job_ended)
        self._thread.join()

    def _pump(self) -> None:
        left = _COPY_BUFFER  # to pass on after the launcher has ended: more than a pipe holds
        readable = select.poll()  # select() fails on descriptors above 1,023
        readable.register(self._source, select.POLLIN)
        readable.register(self._job_ended, select.POLLIN)
        # Closing the source on an error gives the job the broken pipe that it would have had.
        with suppress(OSError):
            while True:
                ready = dict(readable.poll())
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
        source, self._source = self._source, -1
        os.close(source)
        os.close(self._copy)

    def _write(self, data: bytes) -> None:
        view = memoryview(data)
        while view:
            try:
                view = view[os.write(self._target, view) :]
            except BlockingIOError:
                writable = select.poll()
                writable.register(self._target, select.POLLOUT)
                writable.poll()

    def _hand_over(self) -> None:
        """Starts `cat` in our place, for a process that outlives the launcher and still writes."""
        subprocess.Popen(
            ["cat"],
            stdin=self._source,
            stdout=self._target,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, []),
        )
