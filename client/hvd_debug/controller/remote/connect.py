"""Connects to the hosts of a job, finds the job there, and disconnects afterwards."""

from __future__ import annotations

import resource
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from hvd_debug_proto.agent_pb2 import JobShare

from ...network import is_this_host
from .agent_connection import AgentConnection, close, wait_for
from .choice import choose
from .hosts import Host, host_names, over_ssh, this_host
from .matching import MultiHostJob, match
from .schedulers import Allocation
from .snapshot_source import RemoteSnapshotSource


@contextmanager
def on_hosts(entries: Sequence[str], job_id: str | None) -> Iterator[RemoteSnapshotSource]:
    """This host's ranks of the job are included, whether or not it is listed."""
    names = host_names(entries)
    others = [over_ssh(name) for name in names if not is_this_host(name)]
    with _connected([this_host(), *others]) as agents:
        jobs = match(_host_jobs(agents))
        if job_id is None and len(others) == len(names):
            jobs = _jobs_on(agents[1:], jobs)
        where = f"on {names[0]}" if len(names) == 1 else "on these hosts"
        yield RemoteSnapshotSource(choose(jobs, job_id, agents, where, ""), agents)


@contextmanager
def in_allocation(allocation: Allocation) -> Iterator[RemoteSnapshotSource]:
    step = allocation.slurm_step
    with _connected(allocation.hosts) as agents:
        jobs = match(host_job for host_job in _host_jobs(agents) if _is_in(step, host_job))
        where = f"in {allocation.name}"
        yield RemoteSnapshotSource(
            choose(jobs, allocation.launch, agents, where, allocation.prefix), agents
        )


@contextmanager
def _connected(hosts: Sequence[Host]) -> Iterator[list[AgentConnection]]:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(max(soft, 4 * len(hosts) + 256), hard), hard))
    agents: list[AgentConnection] = []
    try:
        agents.extend(map(AgentConnection, hosts))
        wait_for(agents, lambda agent: agent.host_jobs is not None)
        yield agents
    finally:
        close(agents)


def _jobs_on(listed: Sequence[AgentConnection], jobs: list[MultiHostJob]) -> list[MultiHostJob]:
    """The jobs on the listed hosts, or else those that may be on one that did not answer."""
    places = {(host_job.host, host_job.job.id) for host_job in _host_jobs(listed)}
    seen = [job for job in jobs if any((s.host, s.job.id) in places for s in job.host_jobs)]
    return seen or [job for job in jobs if len(job.ranks) < job.job.world_size]


def _host_jobs(agents: Sequence[AgentConnection]) -> list[JobShare]:
    return [host_job for agent in agents for host_job in agent.host_jobs or ()]


def _is_in(step: str, host_job: JobShare) -> bool:
    return step in ("", host_job.slurm_step, host_job.slurm_step.partition(".")[0] + ".")
