"""Keeps one watcher beside each job on this host, also those that start later."""

from __future__ import annotations

import logging
import os
import queue
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from hvd_debug_daemon.background import in_background
from hvd_debug_daemon.inrank import headroom, variables

from ..discovery import Job, find_jobs
from ..messages import say, say_once
from ..run.settings import Settings
from . import events

MAX_JOBS = 64  # a watcher takes some 50 MB
_STEP_S = 1.0
_LONGEST_PAUSE_S = 30.0
_COST_FACTOR = 1000  # the search for jobs takes this small a share of a core
_AFTER_A_CRASH_S = 60.0
_TASKS_TO_SPARE = 128
_log = logging.getLogger(__name__)


class Event(NamedTuple):
    job: Job
    name: str  # one of `events`
    content: Any


def unwatched_jobs() -> list[Job]:
    """The jobs that have no `run`, each with only the ranks of its own user.

    The variable that names a `run` would also let anyone's process pose as a rank of any job.
    """
    jobs = []
    for job in find_jobs():
        ranks = [rank for rank in job.ranks if variables.JOB not in rank.environment]
        if ranks and job.world_size > 1 and not job.controller:
            owner = ranks[0].uid
            jobs.append(replace(job, uid=owner, ranks=[one for one in ranks if one.uid == owner]))
    return jobs


class Watchers:
    def __init__(
        self,
        settings: Settings,
        options: list[str],
        is_wanted: Callable[[Job], bool] = lambda _: True,
    ) -> None:
        """`options` are more options of `hvd-debug watcher`."""
        self._options = [*options, f"--values={settings.values}"]
        if stall_after_s := settings.stall_after_s:
            self._options.append(f"--stall-after={stall_after_s}")
        self._longest_pause_s = min(stall_after_s or _LONGEST_PAUSE_S, _LONGEST_PAUSE_S)
        self._is_wanted = is_wanted
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._watched: set[str] = set()
        self._not_before: dict[str, float] = {}
        self._next_search = 0.0

    def events(self) -> Iterator[Event]:
        """Never ends. The watchers end with this process, however it ends."""
        while True:
            if time.monotonic() >= self._next_search:
                self._search()
            try:
                event = self._events.get(timeout=max(self._next_search - time.monotonic(), 0))
            except queue.Empty:
                continue
            if event.name == events.ENDED:
                self._on_ended(event.job, event.content)
            yield event

    def _search(self) -> None:
        began = time.thread_time()
        jobs = list(filter(self._is_wanted, unwatched_jobs()))
        pause_s = min(_COST_FACTOR * (time.thread_time() - began), self._longest_pause_s)
        now = time.monotonic()
        self._next_search = now + max(pause_s, _STEP_S)
        self._not_before = {job: at for job, at in self._not_before.items() if at > now}
        for job in jobs:
            if job.id not in self._watched and job.id not in self._not_before:
                self._start(job)

    def _start(self, job: Job) -> None:
        shortage = f"{MAX_JOBS} others are" if len(self._watched) >= MAX_JOBS else ""
        if shortage := shortage or headroom.shortage(_TASKS_TO_SPARE):
            say_once(job.id, f"job {job.id} is not watched, as {shortage}")
            return
        command = [sys.executable, "-m", "hvd_debug", "watcher", *self._options, "--", job.id]
        pipe = subprocess.PIPE
        process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, cwd=os.sep, start_new_session=True
        )
        _log.info("pid %d watches job %s", process.pid, job.id)
        self._watched.add(job.id)
        in_background(partial(self._listen, job, process))

    def _listen(self, job: Job, process: subprocess.Popen[bytes]) -> None:
        try:
            with process:
                for line in process.stdout or ():
                    self._events.put(Event(job, *events.parse(line)))
        finally:
            self._events.put(Event(job, events.ENDED, process.returncode))

    def _on_ended(self, job: Job, status: int) -> None:
        self._watched.discard(job.id)
        if status:
            say(f"the watcher of job {job.id} ended with status {status}; another will follow")
            self._not_before[job.id] = time.monotonic() + _AFTER_A_CRASH_S
