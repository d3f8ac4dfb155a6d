"""Describes this host's share of a job, with the key that its shares on other hosts have too."""

from __future__ import annotations

import json
import os
import socket
import time
from contextlib import suppress
from hashlib import blake2b

import psutil

from hvd_debug_daemon.collect.naming import user_name
from hvd_debug_daemon.inrank import procfs
from hvd_debug_proto.agent_pb2 import JobShare

from ...discovery import Job, RankProcess, ancestors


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
    share.job.command.extend(job.command)
    if "SLURM_JOB_ID" in first.environment:
        share.slurm_step = _values(first, "SLURM_JOB_ID", "SLURM_STEP_ID", joint=".")
    if first.world_size and (job.is_all_here or len(job.ranks) == job.world_size):
        return share
    if launch := _launch(first):
        keys = [launch]
    else:
        keys, share.key_is_reusable = _rendezvous(first), True
    # A digest, since these come from an environment that has not been redacted.
    for key in keys:
        share.keys.append(blake2b(ascii((share.user, key)).encode(), digest_size=12).hexdigest())
    return share


def _launch(rank: RankProcess) -> str | None:
    """The name that the launcher gave to this launch, and to no other that is running.

    A launcher's variables count only if it numbered these ranks: above `torchrun`, it did not.
    """
    variables, size = rank.environment, str(rank.world_size)
    if "HOROVOD_GLOO_RENDEZVOUS_PORT" in variables:
        return _values(rank, "HOROVOD_GLOO_RENDEZVOUS_ADDR", "HOROVOD_GLOO_RENDEZVOUS_PORT")
    if variables.get("OMPI_COMM_WORLD_SIZE") == size:
        # Up to Open MPI 4 the namespace holds only 16 bits of hash, so mpirun's address is added.
        return _values(rank, "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_hnp_uri")
    if variables.get("PMI_SIZE") == size and (port := _hydra_control_port(rank.root)):
        return port
    if variables.get("SLURM_STEP_NUM_TASKS") == size:
        return _values(rank, "SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID")
    return None


def _hydra_control_port(pid: int) -> str | None:
    for ancestor in ancestors(pid):
        with suppress(OSError, ValueError, IndexError):
            words = procfs.command(ancestor)
            if procfs.program(words) == "hydra_pmi_proxy":
                return words[words.index("--control-port") + 1]
    return None


def _rendezvous(rank: RankProcess) -> list[str]:
    variables = rank.environment
    with suppress(KeyError, TypeError, ValueError, RecursionError):
        return [json.dumps(json.loads(variables["TF_CONFIG"])["cluster"], sort_keys=True)]
    host, _, port = variables.get("JAX_COORDINATOR_ADDRESS", "").rpartition(":")
    if "MASTER_ADDR" in variables:
        host, port = variables["MASTER_ADDR"], variables.get("MASTER_PORT", "")
    return [f"{name} {port} {rank.world_size}" for name in _names_of(host)] if host else []


def _names_of(host: str) -> list[str]:
    """One address for another host. For this one, where `localhost` would do, every address."""
    try:
        address = min(str(found[4][0]) for found in socket.getaddrinfo(host.strip("[]"), None))
    except (OSError, UnicodeError):
        return [host]
    own = [
        one.address
        for interface in psutil.net_if_addrs().values()
        for one in interface
        if one.family in (socket.AF_INET, socket.AF_INET6) and not _is_local_only(one.address)
    ]
    if address in own or _is_local_only(address):
        return [socket.gethostname(), *own]
    return [address]


def _is_local_only(address: str) -> bool:
    return address.startswith("127.") or address in ("0.0.0.0", "::", "::1")


def _values(rank: RankProcess, *names: str, joint: str = " ") -> str:
    return joint.join(rank.environment.get(name, "") for name in names)
