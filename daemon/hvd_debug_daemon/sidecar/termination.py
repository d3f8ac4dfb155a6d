"""Ends the processes of a job under --on-hang abort. Nothing else of ours signals a rank."""

from __future__ import annotations

import os
import time
from collections.abc import Collection
from contextlib import suppress

import psutil

from ..inrank import launchers, variables
from ..probes.death import is_alive

_GRACE_S = 3.0


def end_job(launcher: int, job_id: str) -> None:
    """SIGTERM goes to the launcher first: only it can end remote ranks that have no sidecar."""
    processes = _processes_of(launcher, job_id)
    # The launcher, and a script's commands. The group itself may hold the user's shell too.
    group = _group_of(launcher)  # 0 if its leader is outside our container
    _terminate([one for one in processes if _group_of(one.pid) == group])
    _wait_for_end(processes, _GRACE_S)
    kill(processes | _processes_of(launcher, job_id))


def end_rank(root: int, started: int) -> None:
    """Ends a rank's process tree if its launcher does not, as when that only closes its ssh."""
    processes = tree(root) if is_alive(root, started) else []
    _wait_for_end(processes, _GRACE_S / 2)
    _terminate(processes)
    _wait_for_end(processes, _GRACE_S / 2)
    kill(processes)


def tree(root: int) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return [psutil.Process(root), *psutil.Process(root).children(recursive=True)]
    return []


def kill(processes: Collection[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()  # psutil refuses if the pid has gone to another process


def _terminate(processes: Collection[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.terminate()
            process.resume()


def _processes_of(launcher: int, job_id: str) -> set[psutil.Process]:
    """The launcher's descendants, and those that left its tree. Sidecars leave by themselves."""
    found: set[psutil.Process] = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.pid == launcher and process.ppid() == os.getppid():
                found.update(tree(launcher))
            elif (
                process.status() != psutil.STATUS_DISK_SLEEP
                and process.environ().get(variables.JOB) == job_id
                and launchers.program(process.cmdline() or [""]) not in launchers.OURS
            ):
                found.add(process)
    return found


def _group_of(pid: int) -> int | None:
    with suppress(OSError):
        return os.getpgid(pid)
    return None


def _wait_for_end(processes: Collection[psutil.Process], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while any(map(_is_running, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)


def _is_running(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
