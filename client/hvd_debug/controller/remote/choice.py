"""Chooses the job that the user means, among those that the hosts report."""

from __future__ import annotations

from collections.abc import Sequence

from ...discovery import listing
from ...errors import HvdDebugError
from .agent_connection import Link
from .matching import SpreadJob

_TROUBLES_SHOWN = 8


def choose(
    jobs: list[SpreadJob], job_id: str | None, links: Sequence[Link], where: str, prefix: str
) -> SpreadJob:
    """`where` ends a sentence, and `prefix` goes before an id in --job."""
    wanted = [job for job in jobs if job_id is None or job.has_id(job_id)]
    if len(wanted) == 1:
        return wanted[0]
    if wanted:
        problem = f"{len(wanted)} jobs are running {where}."
        raise HvdDebugError(problem, "Choose one with --job.", _lines(wanted, prefix))
    troubles = [link.trouble for link in links if link.trouble]
    whys = [f"  {trouble.why}" for trouble in troubles[:_TROUBLES_SHOWN]]
    if jobs:
        problem = f"No job {where} has the id {job_id}."
        raise HvdDebugError(problem, "These are running:", [*_lines(jobs, prefix), *whys])
    if not troubles:
        raise HvdDebugError(
            f"No distributed job was found {where}.",
            "Check that its ranks have started, and run this as the job's user.",
        )
    count = f"{len(troubles)} {'host' if len(troubles) == 1 else 'hosts'}"
    problem = f"No job was found {where}, and {count} could not be looked at."
    raise HvdDebugError(problem, troubles[0].remedy, whys)


def _lines(jobs: list[SpreadJob], prefix: str) -> list[str]:
    rows = [["JOB", "USER", "RANKS FOUND", "HOSTS", "COMMAND"]]
    for spread in jobs:
        job, hosts = spread.job, sorted({share.host for share in spread.shares})
        found = f"{len(spread.ranks)} of {job.world_size}"
        where = ",".join(hosts) if len(hosts) <= 2 else f"{hosts[0]} and {len(hosts) - 1} more"
        command = listing.shortened(listing.redacted(job.command))
        rows.append([prefix + job.id, spread.shares[0].user, found, where, command])
    return listing.table(rows)
