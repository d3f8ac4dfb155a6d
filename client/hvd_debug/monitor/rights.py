"""Gives a watcher that root has started the rights of the job's owner, and no others."""

from __future__ import annotations

import ctypes
import os
import pkgutil
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from hvd_debug_daemon.probes import capabilities, process

_PR_SET_KEEPCAPS = 8
_YAMA = Path("/proc/sys/kernel/yama/ptrace_scope")
_OUR_PARTS = ("hvd_debug_daemon.collect", "hvd_debug_daemon.frameworks", "hvd_debug_daemon.probes")
_LOADED_LATE = ("encodings.idna", "encodings.utf_8_sig", "hvd_debug.hosts.tls", "pynvml")


def become_owner(pid: int, uid: int) -> None:
    """Call this before any thread starts: capabilities are each thread's own.

    Where Yama lets only a parent read a process, the capability to read one is kept. The owner
    cannot trace us for it, since a process that has changed its user is not dumpable.
    """
    status = process.status(pid)
    gid, groups = int(status["Gid"].split()[1]), list(map(int, status["Groups"].split()))
    is_reading_restricted = _YAMA.exists() and _YAMA.read_text().strip() != "0"
    _load_what_the_owner_may_not_read()
    ctypes.CDLL(None).prctl(_PR_SET_KEEPCAPS, ctypes.c_ulong(is_reading_restricted))
    os.setgroups(groups)
    os.setresgid(gid, gid, gid)
    os.setresuid(uid, uid, uid)
    if is_reading_restricted:
        capabilities.keep_only_tracing()


def _load_what_the_owner_may_not_read() -> None:
    """We may be installed in root's home folder."""
    names = list(_LOADED_LATE)
    for package in _OUR_PARTS:
        modules = pkgutil.iter_modules(import_module(package).__path__, f"{package}.")
        names += [module.name for module in modules]
    for name in names:
        with suppress(ImportError):
            import_module(name)
