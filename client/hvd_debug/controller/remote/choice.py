"""Chooses the job that the user means, among those that the hosts report."""

from __future__ import annotations

from collections.abc import Sequence

from ...discovery import listing
from ...errors import HvdDebugError
from .agent_connection import AgentConnection
from .matching import MultiHostJob

_HOSTS_SHOWN = 8


def choose(
    jobs: list[MultiHostJob],
    job_id: str | None,
    agents: Sequence[AgentConnection],
    where: str,
    prefix: str,
) -> MultiHostJob:
    """`where` ends a sentence, and `prefix` goes before an id in --job."""
    wanted = [job for job in jobs if job_id is None or job.has_id(job_id)]
    if len(wanted) == 1:
        return wanted[0]
    if wanted:
        problem = f"{len(wanted)} jobs are running {where}."
        raise HvdDebugError(problem, "Choose one with --job.", _lines(wanted, prefix))
    gaps = [agent.absence.gap for agent in agents if agent.absence]
    whys = [f"  {gap.why}" for gap in gaps[:_HOSTS_SHOWN]]
    if jobs:
        problem = f"No job {where} has the id {job_id}."
        raise HvdDebugError(problem, "These are running:", [*_lines(jobs, prefix), *whys])
    if not gaps:
        raise HvdDebugError(
            f"No distributed job was found {where}.",
            "Check that its ranks have started, and run this as the job's user.",
        )
    count = f"{len(gaps)} {'host' if len(gaps) == 1 else 'hosts'}"
    problem = f"No job was found {where}, and {count} could not be looked at."
    raise HvdDebugError(problem, gaps[0].remedy, whys)


def _lines(jobs: list[MultiHostJob], prefix: str) -> list[str]:
    rows = [["JOB", "USER", "RANKS FOUND", "HOSTS", "COMMAND"]]
    for found_job in jobs:
        job, hosts = found_job.job, sorted({host_job.host for host_job in found_job.host_jobs})
        found = f"{len(found_job.ranks)} of {job.world_size}"
        where = ",".join(hosts) if len(hosts) <= 2 else f"{hosts[0]} and {len(hosts) - 1} more"
        command = listing.shortened(listing.redacted(job.command))
        rows.append([prefix + job.id, found_job.host_jobs[0].user, found, where, command])
    return listing.table(rows)
