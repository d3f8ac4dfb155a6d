"""Copies a thread's registers and the top of its stack. This is the only code that pauses a rank.

The pause takes one thread, usually for under a millisecond, and the kernel itself limits it:

- The thread is held with PTRACE_SEIZE, which sends no SIGSTOP. However we end, it runs on.
- A kernel timer sends us SIGKILL, which works even if we are stopped and our parent is gone.
- A thread has one tracer at most, so there is one reader at a time.
"""

from __future__ import annotations

import ctypes
import errno
import os
import signal
import struct
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from .native_protocol import EXIT_DENIED, EXIT_TRACED, PAUSE_LIMIT_S


class _Machine(NamedTuple):
    registers: tuple[int, ...]  # for each DWARF register, its index in user_regs_struct
    pc: int  # its index there
    sp: int  # these two are DWARF numbers
    callee_saved: tuple[int, ...]
    # System calls that the kernel resumes unnoticed after a pause: see signal(7). Others may
    # return EINTR or a short count.
    resumed_calls: frozenset[int]


MACHINE = {
    "x86_64": _Machine(
        (10, 12, 11, 5, 13, 14, 4, 19, 9, 8, 7, 6, 3, 2, 1, 0),
        16,
        7,
        (3, 6, 12, 13, 14, 15),
        # poll, select, sched_yield, pause, nanosleep, wait4, futex, restart_syscall,
        # clock_nanosleep, waitid, pselect6, ppoll
        frozenset({7, 23, 24, 34, 35, 61, 202, 219, 230, 247, 270, 271}),
    ),
    "aarch64": _Machine(
        tuple(range(32)),
        32,
        31,
        tuple(range(19, 30)),
        frozenset({72, 73, 95, 98, 101, 115, 124, 128, 260}),
    ),
}[os.uname().machine]

_STACK_BYTES = 64 << 10  # the callers further up are read while the thread runs
_POKEUSER, _DETACH, _GETREGSET, _SEIZE, _INTERRUPT = 6, 17, 0x4204, 0x4206, 0x4207
_NT_PRSTATUS = 1
_WAIT_ALL = 0x40000000  # __WALL: threads too
_RAX, _ORIG_RAX, _ERESTARTNOHAND = 10, 15, 514
_libc = ctypes.CDLL(None, use_errno=True)
_libc.ptrace.argtypes = [ctypes.c_long] * 4


class Capture(NamedTuple):
    pc: int
    registers: dict[int, int]  # by DWARF number
    stack: bytes  # from the stack pointer up
    paused_s: float = 0.0  # at most


def while_asleep(pid: int, tid: int, memory: int) -> tuple[Capture | None, bool]:
    """What the kernel tells of a sleeping thread, and whether a pause would leave it undisturbed.

    That is only two registers, which do not suffice to unwind code that uses a frame pointer.
    """
    with open(f"/proc/{pid}/task/{tid}/syscall") as file:
        number, *words = file.read().split()
    if number == "running":
        return None, True
    sp, pc = (int(word, 16) for word in words[-2:])
    with open(f"/proc/{pid}/task/{tid}/stat", errors="replace") as file:
        state = file.read().rpartition(")")[2].split()[0]
    may_pause = state == "T" or (state == "S" and int(number) in MACHINE.resumed_calls)
    return Capture(pc, {MACHINE.sp: sp}, os.pread(memory, _STACK_BYTES, sp)), may_pause


def with_a_pause(pid: int, tid: int, memory: int) -> Capture:
    words = (ctypes.c_int64 * 34)()
    vector = (ctypes.c_size_t * 2)(ctypes.addressof(words), ctypes.sizeof(words))
    with held(pid, tid) as since:
        if _libc.ptrace(_GETREGSET, tid, _NT_PRSTATUS, ctypes.addressof(vector)):
            raise ProcessLookupError
        stack = os.pread(memory, _STACK_BYTES, words[MACHINE.registers[MACHINE.sp]])
        # The thread may have entered a call such as epoll_wait just as we paused it. This has the
        # kernel repeat that call, unless one of the job's own signal handlers is due.
        is_x86 = MACHINE.pc == 16
        if is_x86 and words[_ORIG_RAX] >= 0 and words[_RAX] == -errno.EINTR:
            _libc.ptrace(_POKEUSER, tid, 8 * _RAX, -_ERESTARTNOHAND)
    registers = {number: words[index] % 2**64 for number, index in enumerate(MACHINE.registers)}
    return Capture(words[MACHINE.pc], registers, stack, time.monotonic() - since)


@contextmanager
def held(pid: int, tid: int) -> Iterator[float]:
    """Pauses the thread, and gives the time at which it was asked to. Exits if it may not."""
    with _guard():
        if _libc.ptrace(_SEIZE, tid, 0, 0):
            if ctypes.get_errno() == errno.ESRCH:
                raise ProcessLookupError
            with open(f"/proc/{pid}/task/{tid}/status", errors="replace") as status:
                sys.exit(EXIT_DENIED if "TracerPid:\t0\n" in status.read() else EXIT_TRACED)
        since = time.monotonic()
        _libc.ptrace(_INTERRUPT, tid, 0, 0)
        stop = os.waitpid(tid, _WAIT_ALL)[1]
        if not os.WIFSTOPPED(stop):
            raise ProcessLookupError
        try:
            yield since
        finally:  # it must still get a signal that it was about to take
            _libc.ptrace(_DETACH, tid, 0, 0 if stop >> 16 else os.WSTOPSIG(stop))


@contextmanager
def _guard() -> Iterator[None]:
    timers = ctypes.CDLL("librt.so.1")
    event = struct.pack("@Qii48x", 0, signal.SIGKILL, 0)  # sigevent with SIGEV_SIGNAL
    expiry = struct.pack("@4l", 0, 0, *divmod(int(PAUSE_LIMIT_S * 1e9), 10**9))
    timer = ctypes.c_void_p()
    if timers.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(timer)):
        sys.exit("cannot create the guard's timer")
    if timers.timer_settime(timer, 0, expiry, None):
        sys.exit("cannot set the guard's timer")
    try:
        yield
    finally:
        timers.timer_delete(timer)
