"""Reads the Python processes that no launcher has numbered, any of which may still be a rank."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import ModuleType
from typing import TypeVar

from hvd_debug_daemon import frameworks
from hvd_debug_daemon.collect import rank_process
from hvd_debug_daemon.inrank import launchers, procfs, runtime_dir
from hvd_debug_daemon.probes.deadline import Prober
from hvd_debug_daemon.probes.environment import as_it_is_now
from hvd_debug_daemon.probes.errors import Unreadable
from hvd_debug_daemon.probes.memory import mapped_files

from .jobs import RankProcess

_log = logging.getLogger(__name__)

_BLOCKED_READ_S = 1.0

T = TypeVar("T")


@dataclass(frozen=True)
class Candidate:
    pid: int
    stat: procfs.Stat
    uid: int
    command: list[str]
    environment: dict[str, str]  # as it is now, if the process has loaded a framework
    frameworks: list[ModuleType]
    folder: str | None  # its sidecar's runtime folder
    numbers: tuple[int, int] | None  # the rank and world size that its sidecar was given

    def as_rank(self, rank: int, world_size: int, inferred_from: str = "") -> RankProcess:
        place = rank, world_size, self.pid, self.stat.started
        return RankProcess(*place, self.uid, self.folder, self.environment, inferred_from)


@dataclass(frozen=True)
class Unnumbered:
    """Processes that look like the ranks of a job, and whose numbers cannot be known."""

    pids: list[int]
    remedy: str


def find(stats: Mapping[int, procfs.Stat]) -> list[Candidate]:
    """The candidates among these processes, in the order of `stats`: oldest first."""
    return list(read_each(stats, _candidate))


def read_each(stats: Mapping[int, procfs.Stat], read: Callable[[int], T | None]) -> Iterator[T]:
    """Yields what `read` finds in each process, and skips those that cannot be read."""
    for pid, stat in stats.items():
        try:
            if stat.state == "D":  # it may hold the lock that a read of its memory needs
                found = Prober().run("discovery", pid, lambda: read(pid), _BLOCKED_READ_S)  # noqa: B023
            else:
                found = read(pid)
        except OSError:  # a kernel thread, another user's process, or one that has just ended
            continue
        except (ValueError, Unreadable) as error:
            _log.debug("skipping pid %d: %r", pid, error)
            continue
        if found:
            yield found


def folder_of(pid: int, environment: dict[str, str], uid: int) -> str | None:
    """The folder of the process's sidecar, or of the process itself if it is a `run`."""
    folder = runtime_dir.folder_of(pid, environment)
    return folder if runtime_dir.belongs_to(folder, uid) else None


def ancestors(pid: int) -> Iterator[int]:
    with suppress(OSError):
        while pid := procfs.stat(pid).parent:
            yield pid


def _candidate(pid: int) -> Candidate | None:
    if not rank_process.is_python(pid) or launchers.is_launcher(pid):
        return None
    if (place := launchers.place_of(pid)) and place.world_size > 1:
        return None
    files, environment = mapped_files(pid), procfs.environment(pid)
    uid, loaded = os.stat(f"/proc/{pid}").st_uid, frameworks.loaded(files)
    if loaded:
        environment = as_it_is_now(pid, files)
    folder = folder_of(pid, environment, uid)
    numbers = runtime_dir.read_identity(folder)[:2] if folder else None
    if numbers and numbers[1] < 2:  # the one task of an `srun`, which starts the real ranks
        numbers = None
    stat, command = procfs.stat(pid), procfs.command(pid)
    return Candidate(pid, stat, uid, command, environment, loaded, folder, numbers)
