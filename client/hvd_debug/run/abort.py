"""Ends a hung job, all of it."""

from __future__ import annotations

import os
import signal
import time
from contextlib import suppress

import psutil

from hvd_debug_daemon.inside import identity, variables

_GRACE_S = 3.0


def abort(launcher: int, job_id: str) -> None:
    """The launcher is asked first, since only it can end the ranks on other hosts."""
    processes = _processes(launcher, job_id)
    with suppress(OSError):
        os.killpg(launcher, signal.SIGTERM)
        os.killpg(launcher, signal.SIGCONT)
    deadline = time.monotonic() + _GRACE_S
    while any(map(_is_running, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    for process in processes | _processes(launcher, job_id):
        with suppress(psutil.Error):
            process.kill()  # psutil refuses if the pid has gone to another process


def _processes(launcher: int, job_id: str) -> set[psutil.Process]:
    """The launcher's descendants, and those that left its tree. Sidecars leave by themselves."""
    found = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.pid == launcher and process.ppid() == os.getppid():
                found |= {process, *process.children(recursive=True)}
            elif (
                process.status() != psutil.STATUS_DISK_SLEEP
                and process.environ().get(variables.JOB) == job_id
                and identity.program(process.cmdline() or [""]) not in identity.OURS
            ):
                found.add(process)
    return found


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
