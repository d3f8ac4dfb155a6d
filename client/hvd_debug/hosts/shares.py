"""Describes each host's share of a job, and puts the shares together by the keys that they have."""

from __future__ import annotations

import json
import os
import socket
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from hashlib import blake2b

from hvd_debug_daemon.collect.naming import user_name
from hvd_debug_daemon.inrank import launchers, procfs
from hvd_debug_proto import snapshot_pb2
from hvd_debug_proto.agent_pb2 import JobShare

from .. import network
from ..discovery import Job, RankProcess, ancestors
from ..privacy import redact_command


def describe(job: Job) -> JobShare:
    first = job.ranks[0]
    started_s = first.started / os.sysconf("SC_CLK_TCK")
    share = JobShare(
        host=socket.gethostname(),
        user=user_name(job.uid),
        ranks=sorted(rank.rank for rank in job.ranks),
        started_ranks=job.local_size,
        age_s=time.clock_gettime(time.CLOCK_BOOTTIME) - started_s,
    )
    share.job.id, share.job.world_size = job.id, job.world_size
    share.job.command.extend(redact_command(job.command))
    if slurm_job := first.environment.get("SLURM_JOB_ID"):
        share.slurm_step = f"{slurm_job}.{first.environment.get('SLURM_STEP_ID', '')}"
    if first.world_size and (job.is_all_here or len(job.ranks) == job.world_size):
        return share
    if launch := launch_name(first):
        keys = [launch]
    else:
        keys, share.key_is_reusable = _rendezvous(first), True
    # A digest, since these come from an environment that has not been redacted.
    for key in keys:
        share.keys.append(blake2b(ascii((share.user, key)).encode(), digest_size=12).hexdigest())
    return share


def launch_name(rank: RankProcess) -> str | None:
    """The name that the launcher gave to this launch, and to no other that is running."""
    for launcher in rank.launchers:
        values = [rank.environment.get(name, "") for name in launcher.job]
        if name := " ".join([*values, _daemon_option(rank.root, launcher)]).strip():
            return name
    return None


def _daemon_option(pid: int, launcher: launchers.Launcher) -> str:
    """The value of the launcher's `job_option` on the daemon above this process, if any."""
    for ancestor in ancestors(pid):
        with suppress(OSError, ValueError, IndexError):
            program, words = launchers.split_command(procfs.command(ancestor))
            if launcher.job_option and program in launcher.daemons:
                return words[words.index(launcher.job_option) + 1]
    return ""


def _rendezvous(rank: RankProcess) -> list[str]:
    variables = rank.environment
    with suppress(KeyError, TypeError, ValueError, RecursionError):
        return [json.dumps(json.loads(variables["TF_CONFIG"])["cluster"], sort_keys=True)]
    host, _, port = variables.get("JAX_COORDINATOR_ADDRESS", "").rpartition(":")
    if "MASTER_ADDR" in variables:
        host, port = variables["MASTER_ADDR"], variables.get("MASTER_PORT", "")
    return (
        [f"{name} {port} {rank.world_size}" for name in _names_of(host.strip("[]"))] if host else []
    )


def _names_of(host: str) -> list[str]:
    """One address for another host. For this one, every name that other hosts may know it by."""
    if network.is_this_host(host, resolve=True):
        return [socket.gethostname(), *network.own_addresses()]
    return network.addresses_of(host)[:1] or [host]


@dataclass(frozen=True)
class MultiHostJob:
    shares: list[JobShare]

    @property
    def ranks(self) -> set[int]:
        return {rank for share in self.shares for rank in share.ranks}

    @property
    def job(self) -> snapshot_pb2.Job:
        """As the launcher's host describes it, or else the host of the lowest rank."""
        main = min(self.shares, key=lambda share: (_is_under_daemon(share), share.ranks[0]))
        size = max(share.job.world_size for share in self.shares)
        return snapshot_pb2.Job(id=main.job.id, command=main.job.command, world_size=size)

    def has_id(self, job_id: str) -> bool:
        return any(share.job.id == job_id for share in self.shares)


def match(shares: Iterable[JobShare]) -> list[MultiHostJob]:
    # A host may have been given under two names.
    distinct = {(share.host, share.job.id): share for share in shares}
    sought = {share.keys[0] for share in distinct.values() if len(share.keys) == 1}
    alike: dict[object, list[JobShare]] = {}
    for place, share in distinct.items():
        keys = [key for key in share.keys if key in sought] or share.keys
        alike.setdefault(keys[0] if keys else place, []).append(share)
    return [MultiHostJob(launch) for group in alike.values() for launch in _launches(group)]


def _launches(shares: list[JobShare]) -> Iterator[list[JobShare]]:
    """Splits off, by their age, ranks that an earlier run has left at the same address."""
    ranks = [rank for share in shares for rank in set(share.ranks)]
    if not shares[0].key_is_reusable or len(ranks) == len(set(ranks)):
        yield shares
        return
    shares = sorted(shares, key=lambda share: share.age_s)
    cut = max(range(1, len(shares)), key=lambda n: shares[n].age_s - shares[n - 1].age_s)
    yield from _launches(shares[:cut])
    yield from _launches(shares[cut:])


def _is_under_daemon(share: JobShare) -> bool:
    return launchers.program(list(share.job.command) or [""]) in launchers.DAEMONS
