"""Watches the jobs of one pytest process, for `pytest_hvd_debug.guard`, which reads our output.

A hang counts once it has lasted for as long as `run --on-hang abort` would let it. Under
`mpirun pytest` each rank starts one of us, and that of the host's first rank speaks for all.
"""

from __future__ import annotations

import json
import os
import time
from contextlib import suppress

import psutil

from hvd_debug_daemon.background import in_background
from hvd_debug_daemon.inrank import launchers
from hvd_debug_daemon.sidecar import termination

from ..discovery import Job, ancestors
from ..run.settings import Settings
from . import events
from .watchers import Watchers, unwatched_jobs

COMMAND = "pytest_watch"
_TOLD_S = 0.5  # for pytest to know the verdict before its test fails for the ranks' end


def watch(settings: Settings) -> None:
    """Ends with pytest."""
    launchers.forget_own_rank()  # under `mpirun pytest` we inherit one
    pytest = psutil.Process(os.getppid())
    in_background(lambda: _end_with(pytest))
    family = {pytest.pid, *ancestors(pytest.pid)}

    def is_ours(job: Job) -> bool:
        first = min(job.ranks, key=lambda rank: rank.rank).root
        return first in family or pytest.pid in ancestors(first)

    hangs: dict[str, str] = {}
    watchers = Watchers(settings, ["--tell-when-overdue"], is_ours)
    for job, event, content in watchers.events():
        if event == events.HUNG:
            hangs[job.id] = content
        elif event == events.OVERDUE and job.id in hangs:
            verdict = _verdict(hangs.pop(job.id), settings)
            job = next((one for one in unwatched_jobs() if one.id == job.id), job)
            if any(rank.root in family for rank in job.ranks):
                _tell_every_rank(job, verdict)
            else:
                _tell(os.getpid(), verdict, is_a_rank=False)
                time.sleep(_TOLD_S)
                termination.kill(_started_by(pytest, job))


def _end_with(pytest: psutil.Process) -> None:
    """The end of our input is no sure sign, since the processes that pytest forks hold it too."""
    while os.getppid() == pytest.pid:
        time.sleep(0.2)
    os._exit(0)


def _verdict(snapshot: str, settings: Settings) -> str:
    from ..reports.text import render  # these are slow to load, and few tests hang
    from ..run.announce import diagnosed, save

    found = diagnosed(events.snapshot_in(snapshot), settings.out, os.geteuid())
    _, news = save(found, settings.out, os.geteuid())
    return f"{render(found.verdict, found.snapshot)}\nhvd-debug: {news}"


def _tell_every_rank(job: Job, verdict: str) -> None:
    for process in (one for rank in job.ranks for one in termination.tree(rank.root)):
        with suppress(psutil.Error, OSError):
            words = process.cmdline()
            if COMMAND in words and launchers.program(words) in launchers.OURS:
                _tell(process.pid, verdict, is_a_rank=True)


def _tell(speaker: int, verdict: str, *, is_a_rank: bool) -> None:
    with open(f"/proc/{speaker}/fd/1", "w") as output:
        print(json.dumps({"verdict": verdict, "is_a_rank": is_a_rank}), file=output)


def _started_by(pytest: psutil.Process, job: Job) -> set[psutil.Process]:
    """The job's ranks, with all between them and pytest, so that no launcher restarts them."""
    below = set(pytest.children(recursive=True))
    pids = {pid for rank in job.ranks for pid in ancestors(rank.root)}
    trees = {process for rank in job.ranks for process in termination.tree(rank.root)}
    return {process for process in below if process.pid in pids or process in trees}
