"""A job that was started without us, whose ranks on this host are read from outside."""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from hvd_debug_daemon.inrank import variables
from hvd_debug_proto.snapshot_pb2 import Absence

from ..controller.absences import not_on_this_host
from ..discovery import Job, RankProcess
from ..hosts.registry import RankRegistry, is_complete
from ..hosts.sources import absent
from ..run.output import Output
from ..run.settings import Settings
from ..run.watched_job import WatchedJob
from .meeting_place import meeting_place
from .watchers import unwatched_jobs

if TYPE_CHECKING:
    from ..hosts.leader import Peers

_GATHER_S = 20.0  # for the other hosts' monitors to find the job, and then us
_NO_MONITOR = absent(
    Absence.ELSEWHERE,
    "it is not on this host, and no monitor on another has brought it in",
    "Run `hvd-debug monitor` on every host, with one key, or use `hvd-debug snapshot -H`.",
)


class MonitoredJob(WatchedJob):
    def __init__(self, job: Job, settings: Settings) -> None:
        self._job, self._began = job, time.monotonic()
        registry = RankRegistry(job.id, self._ranks_here)
        files = _output_files(job.launcher)
        super().__init__(settings, registry, Output(files, is_partly_unread=not files))
        registry.adopt_local_ranks()
        self._peers: Peers | None = None
        if not is_on_one_host(job):
            from ..hosts import leader  # loads gRPC, which a job on one host never needs

            self._peers = leader.Peers(registry, None)
            self._peers.search()

    @property
    def has_ended(self) -> bool:
        return all(rank.is_lost for rank in self._registry.everyone())

    @property
    def is_ours_to_judge(self) -> bool:
        """Not while another host's monitor leads, or the others may be about to call."""
        if self._peers and self._peers.is_following:
            return False
        return is_complete(self._ranks) or time.monotonic() - self._began >= _GATHER_S

    def finish(self) -> None:
        if self._peers:
            self._peers.finish()

    def why_ranks_are_missing(self) -> Absence:
        return _NO_MONITOR if self._peers else not_on_this_host(self._job)

    def _ranks_here(self) -> Iterator[RankProcess]:
        for job in unwatched_jobs():
            if (job.id, job.uid) == (self._job.id, self._job.uid):
                self._job = job
                with suppress(OSError):  # it has just ended
                    as_under_run = {
                        variables.RENDEZVOUS: meeting_place(job.ranks[0]),
                        variables.STALL_AFTER: str(self._settings.stall_after_s or ""),
                    }
                    for rank in job.ranks:
                        yield replace(rank, environment=rank.environment | as_under_run)


def is_on_one_host(job: Job) -> bool:
    return job.is_all_here or len(job.ranks) >= job.world_size


def _output_files(launcher: int) -> list[int]:
    """Only a file can be read without taking anything from the job's own reader."""
    files: list[int] = []
    for stream in (1, 2):
        with suppress(OSError):
            path = f"/proc/{launcher}/fd/{stream}"
            status = os.stat(path)
            is_known = any(os.path.samestat(status, os.fstat(file)) for file in files)
            if stat.S_ISREG(status.st_mode) and not is_known:
                files.append(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
                os.lseek(files[-1], 0, os.SEEK_END)
    return files
