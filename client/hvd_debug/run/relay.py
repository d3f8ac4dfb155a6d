"""A process that passes the job's output on, and gives the supervisor a copy.

It has a session of its own and blocks every signal. So it outlives a job that is killed, and
delivers what that job had written.
"""

from __future__ import annotations

import ctypes
import fcntl
import io
import os
import select
import socket
import stat
import sys
import termios
import tty
from contextlib import suppress
from typing import NoReturn

_F_SETPIPE_SZ, _F_GETPIPE_SZ = 1031, 1032  # fcntl has these names from Python 3.10
_SPLICE_F_NONBLOCK = 2
_PR_SET_NAME = 15
_LARGEST_PIPE = 1 << 20  # that an ordinary user may ask for
_CHUNK = 1 << 16
_SHORTEST_PAUSE_MS, _LONGEST_PAUSE_MS = 1, 50
_STAYS = b"!"

_libc = ctypes.CDLL(None, use_errno=True)


class Relay:
    """The wrapper's end. What the job writes to its `descriptors` arrives there, and at `copy`."""

    def __init__(self, descriptors: list[int]) -> None:
        self._descriptors, target = descriptors, descriptors[0]
        self._is_terminal = os.isatty(target)
        self._target = os.dup(target) if self._is_terminal else -1  # kept to ask for its size
        # A program buffers its output and drops its colours unless it sees a terminal.
        source, job_end = os.openpty() if self._is_terminal else os.pipe()
        self._job_end = io.FileIO(job_end, "w")
        if self._is_terminal:
            tty.setraw(job_end)
            self.resize()
        self.copy, copy_end = os.pipe()
        os.set_blocking(copy_end, False)
        _enlarge(copy_end)
        self._control, control = socket.socketpair()
        self._pid = os.fork()
        if self._pid == 0:
            _serve(source, target, copy_end, control.detach())
        os.close(source)
        os.close(copy_end)
        control.close()

    def redirect(self) -> None:
        """In the process that is about to become the launcher."""
        for descriptor in self._descriptors:
            os.dup2(self._job_end.fileno(), descriptor)

    def job_started(self) -> None:
        if not self._is_terminal:  # a terminal is resized through this end
            self._job_end.close()

    def close(self) -> None:
        """In another child of the wrapper, which must keep none of the job's pipes open."""
        self._job_end.close()
        self._control.close()

    def resize(self) -> bool:
        """Gives the job's terminal the size of the real one. True if that has changed it."""
        if self._is_terminal:
            with suppress(OSError):
                size = fcntl.ioctl(self._target, termios.TIOCGWINSZ, bytes(8))
                if size != fcntl.ioctl(self._job_end, termios.TIOCGWINSZ, bytes(8)):
                    fcntl.ioctl(self._job_end, termios.TIOCSWINSZ, size)
                    return True
        return False

    def finish(self) -> None:
        """Returns when all that the job has written so far has been passed on."""
        self._job_end.close()
        with suppress(OSError), self._control:
            self._control.shutdown(socket.SHUT_WR)
            if self._control.recv(1) != _STAYS:
                os.waitpid(self._pid, 0)


def _serve(source: int, target: int, copy: int, control: int) -> NoReturn:
    # Ending on an error closes the source, which gives the job the broken pipe that it is due.
    try:
        os.setsid()
        os.chdir("/")
        _libc.prctl(_PR_SET_NAME, b"hvd-debug-relay")
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            if descriptor not in (source, target, copy, control):
                with suppress(OSError):
                    os.close(descriptor)
        is_pipe = stat.S_ISFIFO(os.fstat(target).st_mode)
        _relay((_PipePump if is_pipe else _Pump)(source, target, copy), control)
    finally:
        os._exit(0)


def _relay(pump: _Pump, control: int) -> None:
    """Runs until the job's last writer or our reader has left."""
    events = select.poll()  # select() fails on descriptors above 1,023
    events.register(control, select.POLLIN)
    events.register(pump.target, 0)  # errors and hang-ups are always reported
    pause_ms = _SHORTEST_PAUSE_MS
    while True:
        events.register(pump.source, 0 if pump.is_holding else select.POLLIN)
        ready = dict(events.poll(pause_ms if pump.is_holding else None))
        pause_ms = min(2 * pause_ms, _LONGEST_PAUSE_MS) if pump.is_holding else _SHORTEST_PAUSE_MS
        if pump.target in ready:
            return
        if ready.get(pump.source, 0) & select.POLLHUP:
            pump.flush()
            return
        if control in ready:
            # A process that outlives the launcher may still write, so we stay for it.
            pump.flush()
            pump.end_copy()
            events.unregister(control)
            with suppress(OSError):
                os.write(control, _STAYS)
        else:
            pump.step()


class _Pump:
    """Moves the bytes that wait in `source`. No method waits for more of them."""

    is_holding = False

    def __init__(self, source: int, target: int, copy: int) -> None:
        self.source, self.target = source, target
        self._copy: int | None = copy
        os.set_blocking(source, False)

    def step(self) -> int:
        """Returns the number of bytes moved."""
        try:
            data = os.read(self.source, _CHUNK)
        except BlockingIOError:
            return 0
        self._write(data)
        self._give_copy(data)
        return len(data)

    def flush(self) -> None:
        """Moves at least all that waits now. The limit is for a writer that never stops."""
        left = _LARGEST_PIPE
        while left > 0 and (moved := self.step()):
            left -= moved

    def end_copy(self) -> None:
        if self._copy is not None:
            os.close(self._copy)
        self._copy = None

    def _give_copy(self, data: bytes) -> None:
        if self._copy is not None:
            with suppress(OSError):  # the supervisor is slow or gone, and misses this part
                os.write(self._copy, data)

    def _write(self, data: bytes) -> None:
        view = memoryview(data)
        while view:
            try:
                view = view[os.write(self.target, view) :]
            except BlockingIOError:
                writable = select.poll()
                writable.register(self.target, select.POLLOUT)
                writable.poll()


class _PipePump(_Pump):
    """From a pipe to a pipe, with the two promises that a pipe makes to its writers.

    A write of up to a page arrives in one piece, whoever else writes. A pipe never lets such a
    write span two of its buffers, so we pass on one buffer at a time.

    What has been written arrives, even if the writer is killed, and we with it. So we forward
    bytes before we take them out of the source. While the reader is slow we leave them there,
    which makes the job wait as a full pipe would, with all that it has written already delivered.
    """

    def __init__(self, source: int, target: int, copy: int) -> None:
        super().__init__(source, target, copy)
        # The rest of the target is kept free for what the source can still take in.
        self._backlog_limit = _enlarge(target) // 4
        self._forwarded = 0  # the bytes at the head of the source that the target already has
        self._clone, self._clone_end = os.pipe()
        self._buffer, self._buffer_end = os.pipe()
        fcntl.fcntl(self._buffer_end, _F_SETPIPE_SZ, 1)  # rounded up to one buffer

    def step(self) -> int:
        moved = self._forward() if _unread(self.source) > self._forwarded else 0
        self.is_holding = self._forwarded > 0 and _unread(self.target) > self._backlog_limit
        if not self.is_holding:
            self._release()
        return moved

    def flush(self) -> None:
        left = _unread(self.source) - self._forwarded
        while left > 0:
            self._release()
            left -= self._forward()

    def _release(self) -> None:
        os.read(self.source, self._forwarded)
        self._forwarded = 0

    def _forward(self) -> int:
        cloned = _call(_libc.tee, self.source, self._clone_end)
        os.read(self._clone, self._forwarded)
        buffers = []
        while self._forwarded < cloned:
            size = _call(_libc.splice, self._clone, None, self._buffer_end, None)
            buffers.append(os.read(self._buffer, size))
            self._write(buffers[-1])
            self._forwarded += size
        data = b"".join(buffers)
        self._give_copy(data)
        return len(data)


def _call(function: ctypes._NamedFuncPointer, *descriptors: int | None) -> int:
    """Calls tee(2) or splice(2) for as much as fits, and returns how much that was."""
    count: int = function(*descriptors, ctypes.c_size_t(_LARGEST_PIPE), _SPLICE_F_NONBLOCK)
    if count < 0:
        raise OSError(ctypes.get_errno(), function.__name__)
    return count


def _enlarge(pipe: int) -> int:
    """Returns the pipe's capacity, which stays as it is if the user has no pages left for pipes."""
    with suppress(OSError):
        if fcntl.fcntl(pipe, _F_GETPIPE_SZ) < _LARGEST_PIPE:
            fcntl.fcntl(pipe, _F_SETPIPE_SZ, _LARGEST_PIPE)
    return fcntl.fcntl(pipe, _F_GETPIPE_SZ)


def _unread(pipe: int) -> int:
    return int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), sys.byteorder)
