"""Goes through the processes, and puts those that launchers have numbered together into jobs."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress

from hvd_debug_daemon.collect import rank_process
from hvd_debug_daemon.inrank import launchers, procfs, runtime_dir, variables
from hvd_debug_daemon.probes.deadline import Prober
from hvd_debug_daemon.probes.errors import Unreadable

from . import self_numbered
from .jobs import Job, RankProcess

# What ranks have in common when no launcher that we know stands above them.
_RENDEZVOUS = (*launchers.HOROVOD.job, "MASTER_ADDR", "MASTER_PORT")
_BLOCKED_READ_S = 1.0


def find_jobs() -> list[Job]:
    """Every job that we may read, oldest first."""
    stats = live_processes()
    trees: dict[int, list[int]] = {}
    ranks: dict[int, RankProcess] = {}
    jobs: dict[str, Job] = {}
    for pid, stat in stats.items():
        found = _inspect(pid, stat)
        if isinstance(found, Job):
            jobs.setdefault(found.id, found)
        elif found:
            ranks.setdefault(found.root, found)
            trees.setdefault(found.root, []).append(pid)
    # A process with ranks below it is a launcher that we do not know by name.
    above_ranks = {pid for root in ranks for pid in ancestors(root)}
    for root, rank in ranks.items():
        with suppress(OSError):
            job = _job_of(rank)
            if root not in above_ranks and _is_a_rank(rank, trees[root], job):
                known = jobs.setdefault(job.id, job).ranks
                if all(other.rank != rank.rank for other in known):
                    known.append(rank)
    for cluster in self_numbered.find_clusters(stats):
        with suppress(OSError):
            _add_cluster(jobs, cluster)
    return list(jobs.values())


def _add_cluster(jobs: dict[str, Job], cluster: self_numbered.Cluster) -> None:
    """Those of its workers that have a sidecar are in a job already."""
    pids, first = {one.pid for _, one in cluster.workers}, cluster.workers[0][1]
    job = next((job for job in jobs.values() if any(r.root in pids for r in job.ranks)), None)
    if job is None:
        job_id = first.environment.get(variables.JOB) or runtime_dir.job_id(cluster.key)
        command = procfs.command(first.pid)
        job = jobs.setdefault(job_id, Job(job_id, first.pid, command, first.uid))
    job.has_only_local_addresses = cluster.is_all_here
    for (rank, size, _), one in cluster.workers:
        if all(other.rank != rank for other in job.ranks):
            place = rank, size, one.pid, one.stat.started
            job.ranks.append(RankProcess(*place, one.uid, one.folder, one.environment))


def live_processes() -> dict[int, procfs.Stat]:
    stats = rank_process.processes()
    return {pid: stat for pid, stat in stats.items() if stat.state != "Z" and pid != os.getpid()}


def _inspect(pid: int, stat: procfs.Stat) -> RankProcess | Job | None:
    with suppress(OSError, ValueError, Unreadable):
        if stat.state == "D":  # it may hold the lock that a read of its environment needs
            return Prober().run("discovery", pid, lambda: _identify(pid), _BLOCKED_READ_S)
        return _identify(pid)
    return None


def _identify(pid: int) -> RankProcess | Job | None:
    """The rank that the process is a part of, or the job that it is the `run` of."""
    environment = procfs.environment(pid)
    if not environment:
        return None
    uid = os.stat(f"/proc/{pid}").st_uid
    own_folder = _folder(pid, environment, uid)
    if launchers.is_launcher(pid):
        if own_folder and not os.path.exists(os.path.join(own_folder, runtime_dir.IDENTITY)):
            command = procfs.command(pid)
            launch = command[command.index("--") + 1 :] if "--" in command else command
            return Job(runtime_dir.job_id(own_folder), pid, launch, uid, controller=own_folder)
        return None
    place = launchers.place_of(pid)
    if own_folder:
        with suppress(OSError, ValueError):
            place = launchers.Place(*runtime_dir.read_identity(own_folder)[:2], pid)
    if place is None:
        return None
    started = procfs.stat(place.root).started
    folder = _folder(place.root, environment, uid)
    return RankProcess(place.rank, place.world_size, place.root, started, uid, folder, environment)


def _folder(pid: int, environment: dict[str, str], uid: int) -> str | None:
    folder = runtime_dir.folder_of(pid, environment)
    return folder if runtime_dir.belongs_to(folder, uid) else None


def _job_of(rank: RankProcess) -> Job:
    """Two launches in one batch script or one shell are two jobs."""
    above: list[int] = []
    for pid in ancestors(rank.root):
        with suppress(OSError):
            name = launchers.program(procfs.command(pid))
            if name in launchers.PROGRAMS and not (name in launchers.SLURM.daemons and above):
                above.append(pid)
    rendezvous = " ".join(rank.environment.get(name, "") for name in _RENDEZVOUS).strip()
    if above and not (rendezvous and _is_batch_step(above[-1])):
        top, key = above[-1], f"{above[-1]} {procfs.stat(above[-1]).started}"
    else:
        top, key = rank.root, rendezvous or str(procfs.stat(rank.root).parent)
    job_id = rank.environment.get(variables.JOB) or runtime_dir.job_id(f"{rank.uid} {key}")
    return Job(job_id, top, procfs.command(top), rank.uid)


def _is_batch_step(pid: int) -> bool:
    return ".batch]" in procfs.command(pid)[0]


def _is_a_rank(rank: RankProcess, tree: list[int], job: Job) -> bool:
    """A stray RANK=0 in a shell, or a helper that a rank has left behind, makes no job."""
    if rank.folder or job.launcher != rank.root:
        return True
    best = rank_process.choose(tree)
    if best is None or variables.RANK_FOLDER in rank.environment:
        return False
    has_peers = rank.world_size > 1 and any(name in rank.environment for name in _RENDEZVOUS)
    return rank_process.communicates(best) or (has_peers and rank_process.runs_python(best))


def ancestors(pid: int) -> Iterator[int]:
    with suppress(OSError):
        while pid := procfs.stat(pid).parent:
            yield pid
