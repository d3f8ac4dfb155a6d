"""Finds the job that the user means on other hosts, and takes snapshots of it through agents."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from hvd_debug_proto.agent_pb2 import JobShare
from hvd_debug_proto.service_pb2 import Depth
from hvd_debug_proto.snapshot_pb2 import Snapshot

from ..discovery import listing
from ..errors import HvdDebugError
from ..hosts.agent_link import AgentLink, agents_on
from ..hosts.schedulers import Allocation
from ..hosts.shares import MultiHostJob, match
from ..hosts.shell import host_names, over_ssh, this_host
from ..network import is_this_host
from .absences import not_on_these_hosts
from .poll import poll

_HOSTS_SHOWN = 8


class RemoteJob:
    def __init__(self, job: MultiHostJob, agents: Sequence[AgentLink]) -> None:
        chosen = set(map(id, job.shares))
        self._sources = [one for one in agents if one.choose(lambda share: id(share) in chosen)]
        failures = [agent.failure for agent in agents if agent.failure]
        self._job = job.job
        self._missing = not_on_these_hosts(job.shares, failures, self._job.world_size)

    def __call__(self, depth: Depth.ValueType, suspects: Collection[int] = ()) -> Snapshot:
        snapshot = poll(self._sources, self._job, depth, suspects, missing=self._missing)
        for report in snapshot.reports:
            report.identity.job = snapshot.job.id
        return snapshot


@contextmanager
def on_hosts(entries: Sequence[str], job_id: str | None) -> Iterator[RemoteJob]:
    """This host's ranks of the job are included, whether or not it is listed."""
    names = host_names(entries)
    others = [over_ssh(name) for name in names if not is_this_host(name)]
    with agents_on([this_host(), *others]) as agents:
        jobs = match(_shares(agents))
        if job_id is None and len(others) == len(names):
            jobs = _jobs_on(agents[1:], jobs)
        where = f"on {names[0]}" if len(names) == 1 else "on these hosts"
        yield RemoteJob(_choose(jobs, job_id, agents, where, ""), agents)


@contextmanager
def in_allocation(allocation: Allocation) -> Iterator[RemoteJob]:
    with agents_on(allocation.hosts) as agents:
        jobs = match(share for share in _shares(agents) if _is_in(allocation.slurm_step, share))
        where = f"in {allocation.name}"
        yield RemoteJob(_choose(jobs, allocation.launch, agents, where, allocation.prefix), agents)


def _jobs_on(listed: Sequence[AgentLink], jobs: list[MultiHostJob]) -> list[MultiHostJob]:
    """The jobs on the listed hosts, or else those that may be on one that did not answer."""
    places = {(share.host, share.job.id) for share in _shares(listed)}
    seen = [job for job in jobs if any((s.host, s.job.id) in places for s in job.shares)]
    return seen or [job for job in jobs if len(job.ranks) < job.job.world_size]


def _shares(agents: Sequence[AgentLink]) -> list[JobShare]:
    return [share for agent in agents for share in agent.shares or ()]


def _is_in(step: str, share: JobShare) -> bool:
    return step in ("", share.slurm_step, share.slurm_step.partition(".")[0] + ".")


def _choose(
    jobs: list[MultiHostJob],
    job_id: str | None,
    agents: Sequence[AgentLink],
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
    gaps = [agent.failure.gap for agent in agents if agent.failure]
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
        job, hosts = found_job.job, sorted({share.host for share in found_job.shares})
        found = f"{len(found_job.ranks)} of {job.world_size}"
        where = ",".join(hosts) if len(hosts) <= 2 else f"{hosts[0]} and {len(hosts) - 1} more"
        command = listing.shortened(listing.redacted(job.command))
        rows.append([prefix + job.id, found_job.shares[0].user, found, where, command])
    return listing.table(rows)
