"""CAP_SYS_PTRACE, which lets us read any process, and so also reach any process's files."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

# From linux/capability.h and linux/prctl.h.
_VERSION_3 = 0x20080522
_SYS_PTRACE = 19
_PR_CAP_AMBIENT, _AMBIENT_RAISE = 47, 2
_EFFECTIVE = 0

_Sets = ctypes.c_uint32 * 6  # effective, permitted and inheritable: the low words, then the high
_libc = ctypes.CDLL(None, use_errno=True)


def keep_only_tracing() -> None:
    """Also for the programs that this thread starts, such as the reader of native stacks."""
    _call("capset", _Sets(*[1 << _SYS_PTRACE] * 3))
    _libc.prctl(*map(ctypes.c_ulong, (_PR_CAP_AMBIENT, _AMBIENT_RAISE, _SYS_PTRACE, 0, 0)))


@contextmanager
def without_tracing() -> Iterator[None]:
    """For a path that a job has named, which may lead through another process's /proc/PID/cwd."""
    held = _Sets()
    _call("capget", held)
    fewer = _Sets(*held)
    fewer[_EFFECTIVE] &= ~(1 << _SYS_PTRACE)
    _call("capset", fewer)
    try:
        yield
    finally:
        _call("capset", held)


def _call(name: str, sets: ctypes.Array[ctypes.c_uint32]) -> None:
    this_thread = (ctypes.c_uint32 * 2)(_VERSION_3, 0)
    if getattr(_libc, name)(this_thread, sets):
        raise OSError(ctypes.get_errno(), name)
