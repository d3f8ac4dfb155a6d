"""Ends the processes of a job under --on-hang abort. Nothing else of ours signals a rank."""

from __future__ import annotations

import time
from collections.abc import Collection
from contextlib import suppress

import psutil

from ..probes.death import is_alive

GRACE_S = 3.0


def end_rank(root: int, started: int) -> None:
    """Ends a rank's process tree if its launcher does not, as when that only closes its ssh."""
    if not is_alive(root, started):
        return
    try:
        tree = {psutil.Process(root), *psutil.Process(root).children(recursive=True)}
    except psutil.Error:
        return
    wait_for_end(tree, GRACE_S / 2)
    for process in tree:
        with suppress(psutil.Error):
            process.terminate()
            process.resume()
    wait_for_end(tree, GRACE_S / 2)
    kill(tree)


def wait_for_end(processes: Collection[psutil.Process], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while any(map(_is_running, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)


def kill(processes: Collection[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()  # psutil refuses if the pid has gone to another process


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
