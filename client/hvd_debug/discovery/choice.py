"""Chooses the job that the user means, or says why there is none."""

from __future__ import annotations

import os
from contextlib import suppress

from hvd_debug_daemon.collect import rank_process
from hvd_debug_daemon.inrank import procfs, runtime_dir
from hvd_debug_daemon.probes.errors import denied
from hvd_debug_daemon.probes.process import is_running

from ..errors import HvdDebugError
from .candidates import Unnumbered, ancestors
from .jobs import Job, RankProcess
from .listing import job_lines
from .scan import scan


def select_job(pid: int | None = None, job_id: str | None = None) -> Job:
    """The job that holds this process, or has this id, or else the only one."""
    jobs, unnumbered = scan()
    if pid is not None:
        jobs = _jobs_of_process(jobs, unnumbered, pid)
    elif job_id is not None:
        jobs = [job for job in jobs if job.id == job_id]
        if not jobs:
            raise HvdDebugError(f"No job has the id {job_id}.", "`hvd-debug jobs` lists the ids.")
    if not jobs:
        _fail_if_unnumbered(unnumbered)
        remedy = "Run this on a host that has ranks, or name the hosts with -H"
        remedy += "." if os.geteuid() == 0 else "; for another user's job, use sudo."
        raise HvdDebugError("No distributed job was found.", remedy)
    if len(jobs) > 1:
        raise HvdDebugError(
            f"{len(jobs)} jobs are running.", "Choose one with --job or --pid.", job_lines(jobs)
        )
    return jobs[0]


def _jobs_of_process(jobs: list[Job], unnumbered: list[Unnumbered], pid: int) -> list[Job]:
    try:
        procfs.stat(pid)
    except OSError:
        raise HvdDebugError(f"There is no process {pid}.", "`hvd-debug jobs` lists jobs.") from None
    family = {pid, *ancestors(pid)}
    found = [
        job
        for job in jobs
        if job.launcher == pid
        or pid in ancestors(job.launcher)
        or any(rank.root in family or pid in ancestors(rank.root) for rank in job.ranks)
    ]
    if found:
        return found
    tree = [pid, *rank_process.descendants(pid)]
    for process in tree:
        try:
            if is_running(process, procfs.stat(process).started):  # a zombie's is refused too
                procfs.environment(process)
        except PermissionError:
            error = denied(process)
            raise HvdDebugError(f"Cannot read pid {process}: {error.why}.", error.remedy) from None
        except OSError:
            continue
    _fail_if_unnumbered([one for one in unnumbered if set(tree).intersection(one.pids)])
    return [_alone(pid)]


def _alone(pid: int) -> Job:
    """A process that belongs to no job is read as the only rank of its own."""
    with suppress(OSError):
        started, uid = procfs.stat(pid).started, os.stat(f"/proc/{pid}").st_uid
        rank = RankProcess(0, 1, pid, started, uid, None, procfs.environment(pid))
        job_id = runtime_dir.job_id(f"{uid} {pid} {started}")
        if is_running(pid, started):
            return Job(job_id, pid, procfs.command(pid), uid, [rank], has_only_local_addresses=True)
    raise HvdDebugError(
        f"Process {pid} has ended, or is a thread of the kernel.", "`hvd-debug jobs` lists jobs."
    )


def _fail_if_unnumbered(unnumbered: list[Unnumbered]) -> None:
    if pids := [str(pid) for one in unnumbered for pid in one.pids]:
        raise HvdDebugError(
            "These processes look like workers of a distributed job, but their numbers cannot be "
            f"read from outside: {', '.join(pids)}.",
            f"{unnumbered[0].remedy}, or start the job with `hvd-debug run`.",
        )
