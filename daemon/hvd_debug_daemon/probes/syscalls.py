"""The system call that a thread is blocked in, with its file or peer."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import NamedTuple

from hvd_debug_proto.report_pb2 import SystemCall

from ..inrank.procfs import read_proc
from . import listeners, tcp_table
from .memory import Invalid, Memory
from .process import link

# The calls that can block: their numbers on x86-64 and on arm64, and what names their target.
_CALLS = {
    "read": (0, 63, "fd"),
    "write": (1, 64, "fd"),
    "open": (2, None, "path"),
    "close": (3, 57, "fd"),
    "stat": (4, None, "path"),
    "fstat": (5, 80, "fd"),
    "lstat": (6, None, "path"),
    "poll": (7, None, "pollfd"),
    "ioctl": (16, 29, "fd"),
    "pread": (17, 67, "fd"),
    "pwrite": (18, 68, "fd"),
    "readv": (19, 65, "fd"),
    "writev": (20, 66, "fd"),
    "access": (21, None, "path"),
    "select": (23, None, ""),
    "sched_yield": (24, 124, ""),
    "pause": (34, None, ""),
    "nanosleep": (35, 101, ""),
    "connect": (42, 203, "fd"),
    "accept": (43, 202, "fd"),
    "sendto": (44, 206, "fd"),
    "recvfrom": (45, 207, "fd"),
    "sendmsg": (46, 211, "fd"),
    "recvmsg": (47, 212, "fd"),
    "clone": (56, 220, ""),
    "vfork": (58, None, ""),
    "wait4": (61, 260, ""),
    "kill": (62, 129, ""),
    "fcntl": (72, 25, "fd"),
    "flock": (73, 32, "fd"),
    "fsync": (74, 82, "fd"),
    "fdatasync": (75, 83, "fd"),
    "rename": (82, None, "path"),
    "mkdir": (83, None, "path"),
    "unlink": (87, None, "path"),
    "futex": (202, 98, ""),
    "getdents": (217, 61, "fd"),
    "restart_syscall": (219, 128, ""),
    "clock_nanosleep": (230, 115, ""),
    "epoll_wait": (232, None, ""),
    "waitid": (247, 95, ""),
    "openat": (257, 56, "path at"),
    "fstatat": (262, 79, "path at"),
    "pselect": (270, 72, ""),
    "ppoll": (271, 73, "pollfd"),
    "epoll_pwait": (281, 22, ""),
    "accept4": (288, 242, "fd"),
    "statx": (332, 291, "path at"),
    "clone3": (435, 435, ""),
    "epoll_pwait2": (441, 441, ""),
}
_COLUMN = {"x86_64": 0, "aarch64": 1}.get(os.uname().machine)
_BY_NUMBER = {} if _COLUMN is None else {row[_COLUMN]: name for name, row in _CALLS.items()}
_PATH_MAX = 4096
_LOCKS_AND_WAITS = (7, 38)  # fcntl's F_SETLKW and F_OFD_SETLKW
_P_PID = 1
_MAX_AWAITED = 4  # descriptors; a call that waits on more belongs to an event loop
SLEEPS = {"nanosleep", "clock_nanosleep"}


class Transfer(NamedTuple):
    fd: int
    size: int
    writing: bool


def blocking_call(pid: int, tid: int) -> SystemCall | None:
    name, arguments = _current(pid, tid)
    call = SystemCall(name=name, on_stdin=name == "read" and arguments[0] == 0)
    with suppress(OSError, Invalid, KeyError):
        call.target = _target(pid, _CALLS[name][2], arguments)
    with suppress(OSError, Invalid):
        # After the process has been stopped and resumed, poll() goes on under this name.
        is_poll = name == "restart_syscall" and "poll" in read_proc(pid, f"task/{tid}/wchan")
        if listener := listeners.awaited_by(pid, "poll" if is_poll else name, arguments):
            call.listener.CopyFrom(listener)
    return call if name else None


def transfer(pid: int, tid: int) -> Transfer | None:
    """The read or write that the thread is blocked in."""
    name, arguments = _current(pid, tid)
    if name not in ("read", "pread", "write", "pwrite", "sendto"):
        return None
    return Transfer(arguments[0], arguments[2], writing="read" not in name)


def futex_has_timeout(pid: int, tid: int) -> bool | None:
    """None if the thread is in no futex."""
    name, arguments = _current(pid, tid)
    return bool(arguments[3]) if name == "futex" else None


def asks_for_a_file_lock(pid: int, tid: int) -> bool:
    name, arguments = _current(pid, tid)
    return name == "flock" or (name == "fcntl" and arguments[1] in _LOCKS_AND_WAITS)


def awaited_child(pid: int, tid: int) -> int:
    """The child that a thread in wait4 or waitid names; 0 if it waits for any."""
    name, arguments = _current(pid, tid)
    if name == "waitid":
        return arguments[1] if arguments[0] == _P_PID else 0
    return arguments[0] if name == "wait4" and arguments[0] < 1 << 31 else 0


def awaited_descriptors(pid: int, tid: int) -> list[int]:
    """Those on which the thread waits to read or write."""
    name, arguments = _current(pid, tid)
    if name in ("write", "writev", "sendto", "sendmsg"):
        return arguments[:1]
    descriptors = listeners.descriptors(pid, name, arguments)
    return descriptors if len(descriptors) <= _MAX_AWAITED else []


def _current(pid: int, tid: int) -> tuple[str, list[int]]:
    """The call's name and arguments. The name is empty for a thread that is in none."""
    with suppress(OSError, ValueError):
        number, *arguments = read_proc(pid, f"task/{tid}/syscall").split()
        if number.isdecimal():  # or else "running", or -1
            name = _BY_NUMBER.get(int(number), f"syscall {number}")
            return name, [int(argument, 16) for argument in arguments]
    return "", []


def _target(pid: int, kind: str, arguments: list[int]) -> str:
    if kind == "fd":
        return _file(pid, arguments[0])
    if kind == "pollfd" and arguments[1] == 1:
        with Memory(pid) as memory:
            return _file(pid, memory.unpack("i", arguments[0])[0])
    if kind.startswith("path"):
        folder = arguments[0] & 0xFFFFFFFF
        base = f"fd/{folder}" if kind == "path at" and folder < 1 << 31 else "cwd"
        with Memory(pid) as memory:
            path = memory.c_string(arguments[kind == "path at"], _PATH_MAX)
        return os.path.normpath(os.path.join(link(pid, base), path))
    return ""


def _file(pid: int, fd: int) -> str:
    """Its path or, for a socket, its peer's address or else its own."""
    name = link(pid, f"fd/{fd}")
    for protocol in ("tcp", "udp") if name.startswith("socket:") else ():
        for row in tcp_table.rows(pid, protocol):
            if row.name == name:
                return str(row.peer if row.peer.port else row.local)
    return name
