"""Ends a hung job, all of it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress

import psutil

from hvd_debug_daemon.inrank import launchers, variables
from hvd_debug_daemon.sidecar import termination


def abort(launcher: int, job_id: str) -> None:
    """SIGTERM goes to the launcher first: only it can end remote ranks that have no sidecar."""
    processes = _processes(launcher, job_id)
    for process in list(_in_group_of(launcher, processes)):
        with suppress(psutil.Error):
            process.terminate()
            process.resume()
    termination.wait_for_end(processes, termination.GRACE_S)
    termination.kill(processes | _processes(launcher, job_id))


def _in_group_of(launcher: int, processes: set[psutil.Process]) -> Iterator[psutil.Process]:
    """The launcher, and a script's commands. The group itself may hold the user's shell too."""
    for process in processes:
        with suppress(OSError):
            if os.getpgid(process.pid) == os.getpgid(launcher):
                yield process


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
                and launchers.program(process.cmdline() or [""]) not in launchers.OURS
            ):
                found.add(process)
    return found
