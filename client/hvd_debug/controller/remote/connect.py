"""Connects to the hosts of a job, finds the job there, and hangs up afterwards."""

from __future__ import annotations

import resource
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from hvd_debug_proto.agent_pb2 import JobShare

from ...network import is_this_host
from .agent_connection import Link, close, wait_for
from .choice import choose
from .hosts import Host, host_names, over_ssh, this_host
from .matching import SpreadJob, match
from .schedulers import Allocation
from .snapshot_source import RemoteLook


@contextmanager
def on_hosts(entries: Sequence[str], job_id: str | None) -> Iterator[RemoteLook]:
    """This host's ranks of the job are taken in too, whether or not it is listed."""
    names = host_names(entries)
    others = [over_ssh(name) for name in names if not is_this_host(name)]
    with _connected([this_host(), *others]) as links:
        jobs = match(_shares(links))
        if job_id is None and len(others) == len(names):
            jobs = _reaching(links[1:], jobs)
        where = f"on {names[0]}" if len(names) == 1 else "on these hosts"
        yield RemoteLook(choose(jobs, job_id, links, where, ""), links)


@contextmanager
def in_allocation(allocation: Allocation) -> Iterator[RemoteLook]:
    step = allocation.slurm_step
    with _connected(allocation.hosts) as links:
        jobs = match(share for share in _shares(links) if _is_in(step, share))
        where = f"in {allocation.name}"
        yield RemoteLook(choose(jobs, allocation.launch, links, where, allocation.prefix), links)


@contextmanager
def _connected(hosts: Sequence[Host]) -> Iterator[list[Link]]:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(max(soft, 4 * len(hosts) + 256), hard), hard))
    links: list[Link] = []
    try:
        links.extend(map(Link, hosts))
        wait_for(links, lambda link: link.shares is not None)
        yield links
    finally:
        close(links)


def _reaching(listed: Sequence[Link], jobs: list[SpreadJob]) -> list[SpreadJob]:
    """The jobs on those hosts; or failing that, those that may be on one that did not answer."""
    places = {(share.host, share.job.id) for share in _shares(listed)}
    seen = [job for job in jobs if any((s.host, s.job.id) in places for s in job.shares)]
    return seen or [job for job in jobs if len(job.ranks) < job.job.world_size]


def _shares(links: Sequence[Link]) -> list[JobShare]:
    return [share for link in links for share in link.shares or ()]


def _is_in(step: str, share: JobShare) -> bool:
    return step in ("", share.slurm_step, share.slurm_step.partition(".")[0] + ".")
