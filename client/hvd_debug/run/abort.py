"""Ends a hung job, all of it."""

from __future__ import annotations

import os
import signal
from contextlib import suppress

import psutil

from hvd_debug_daemon.inrank import procfs, variables
from hvd_debug_daemon.sidecar import termination


def abort(launcher: int, job_id: str) -> None:
    """The launcher is asked first, since only it can end ranks that have no sidecar elsewhere."""
    processes = _processes(launcher, job_id)
    with suppress(OSError):
        os.killpg(launcher, signal.SIGTERM)
        os.killpg(launcher, signal.SIGCONT)
    termination.wait_for_end(processes, termination.GRACE_S)
    termination.kill(processes | _processes(launcher, job_id))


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
                and procfs.program(process.cmdline() or [""]) not in procfs.OURS
            ):
                found.add(process)
    return found
