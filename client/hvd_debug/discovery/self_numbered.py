"""Finds workers that no launcher has numbered, as those of TensorFlow and JAX often are."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import ModuleType

from hvd_debug_daemon import frameworks
from hvd_debug_daemon.collect import rank_process
from hvd_debug_daemon.frameworks import Membership
from hvd_debug_daemon.inrank import launchers, procfs, runtime_dir, variables
from hvd_debug_daemon.probes import live_environment, steps
from hvd_debug_daemon.probes.deadline import Prober
from hvd_debug_daemon.probes.errors import Unreadable
from hvd_debug_daemon.probes.memory import mapped_files

from ..errors import HvdDebugError
from ..network import is_loopback, is_this_host

_BLOCKED_READ_S = 1.0


@dataclass(frozen=True)
class Candidate:
    """A Python process that may be a worker."""

    pid: int
    stat: procfs.Stat
    uid: int
    environment: dict[str, str]
    folder: str | None  # its sidecar's
    member: Membership | None
    framework: ModuleType | None  # the one that it has loaded
    is_connected: bool

    @property
    def cluster(self) -> str:
        """Equal for the workers of one job."""
        told = self.member and " ".join(self.member.addresses)
        return f"{self.uid} {self.environment.get(variables.JOB) or told or self.stat.parent}"


@dataclass(frozen=True)
class Cluster:
    key: str
    workers: list[tuple[Membership, Candidate]]
    is_all_here: bool


def find_clusters(stats: Mapping[int, procfs.Stat]) -> Iterator[Cluster]:
    """Variables make no job by themselves: at least one worker must have set out to meet others."""
    candidates = list(_candidates(stats))
    for key in dict.fromkeys(one.cluster for one in candidates if one.is_connected and one.member):
        alike = [one for one in candidates if one.cluster == key]
        connected = [one for one in alike if one.is_connected and one.member]
        # A worker's helpers inherit its variables, and so may the script that started it.
        family = {pid for one in connected for pid in _family(one.pid, stats)}
        late = [one for one in alike if one not in connected and one.pid not in family]
        workers: dict[int, tuple[Membership, Candidate]] = {}
        for one in connected + sorted(late, key=lambda one: one.framework is None):
            if one.member:
                workers.setdefault(one.member.rank, (one.member, one))
        found = list(workers.values())
        is_all_here = _is_all_here(found)
        if is_all_here:
            found += _by_elimination(found, [one for one in late if not one.member])
        yield Cluster(key, found, is_all_here)


def refuse_unnumbered(stats: Mapping[int, procfs.Stat], pid: int | None = None) -> None:
    """Says so if there are workers, at or below `pid`, whose numbers cannot be known."""
    wanted = stats if pid is None else {pid, *rank_process.descendants(pid)}
    found = _candidates({one: stat for one, stat in stats.items() if one in wanted})
    unnumbered = [one for one in found if one.is_connected and not one.member]
    if unnumbered and (framework := unnumbered[0].framework):
        raise HvdDebugError(
            "These processes look like workers of a distributed job, but their numbers cannot be "
            f"read from outside: {', '.join(str(one.pid) for one in unnumbered)}.",
            f"{framework.HOW_TO_NUMBER}, or start the job with `hvd-debug run`.",
        )


def _candidates(stats: Mapping[int, procfs.Stat]) -> Iterator[Candidate]:
    """Oldest first, as `stats` is."""
    for pid, stat in stats.items():
        with suppress(OSError, ValueError, Unreadable):
            if not rank_process.is_python(pid):
                continue
            read: Callable[[], Candidate | None] = partial(_candidate, pid, stat)
            # In state D it may hold the lock that a read of its memory needs.
            found = (
                Prober().run("workers", pid, read, _BLOCKED_READ_S) if stat.state == "D" else read()
            )
            if found:
                yield found


def _candidate(pid: int, stat: procfs.Stat) -> Candidate | None:
    if launchers.is_launcher(pid) or ((place := launchers.place_of(pid)) and place.world_size > 1):
        return None
    files, environment = mapped_files(pid), procfs.environment(pid)
    uid = os.stat(f"/proc/{pid}").st_uid
    loaded = list(filter(frameworks.numbers_itself, frameworks.loaded(files)))
    now = live_environment.read(pid, files) if loaded else environment
    member = frameworks.membership(now)
    folder = runtime_dir.folder_of(pid, environment)
    has_sidecar = runtime_dir.belongs_to(folder, uid)
    if has_sidecar:
        rank, size, _ = runtime_dir.read_identity(folder)
        member = Membership(rank, size, member.addresses if member else ())
    if member and member.world_size < 2:
        return None
    is_connected = bool(loaded) and steps.is_connected(pid)
    framework = loaded[0] if loaded else None
    return Candidate(
        pid,
        stat,
        uid,
        now,
        folder if has_sidecar else None,
        member,
        framework,
        is_connected,
    )


def _family(pid: int, stats: Mapping[int, procfs.Stat]) -> Iterator[int]:
    yield from rank_process.descendants(pid)
    while pid in stats:
        pid = stats[pid].parent
        yield pid


def _is_all_here(workers: list[tuple[Membership, Candidate]]) -> bool:
    """By the addresses that they were given or, without any, by those that they talk to."""
    addresses = workers[0][0].addresses
    hosts = {address.rpartition(":")[0].strip("[]") for address in addresses}
    # Workers on other hosts may know a lone coordinator by this host's name or address.
    is_complete = len(addresses) == workers[0][0].world_size
    if not hosts:
        import psutil  # slow to load

        with suppress(psutil.Error):
            for _, one in workers:
                connections = psutil.Process(one.pid).net_connections("tcp")
                hosts |= {connection.raddr.ip for connection in connections if connection.raddr}
    return bool(hosts) and all(map(is_this_host if is_complete else is_loopback, hosts))


def _by_elimination(
    workers: list[tuple[Membership, Candidate]], unnumbered: list[Candidate]
) -> list[tuple[Membership, Candidate]]:
    """One number is free, and one process runs the same program as the others and has none."""
    member, known = workers[0]
    free = set(range(member.world_size)) - {one.rank for one, _ in workers}
    twins = [one for one in unnumbered if _program(one) == _program(known)]
    pids = {one.pid for one in twins}
    twins = [one for one in twins if one.stat.parent not in pids]
    if len(free) != 1 or len(twins) != 1:
        return []
    return [(member._replace(rank=free.pop()), twins[0])]


def _program(one: Candidate) -> str:
    with suppress(OSError):
        return launchers.program(procfs.command(one.pid))
    return f"ended {one.pid}"
