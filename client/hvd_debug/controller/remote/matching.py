"""Puts the shares that hosts report together into jobs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from hvd_debug_daemon.inrank import launchers
from hvd_debug_proto.agent_pb2 import JobShare
from hvd_debug_proto.snapshot_pb2 import Job


@dataclass(frozen=True)
class SpreadJob:
    shares: list[JobShare]

    @property
    def ranks(self) -> set[int]:
        return {rank for share in self.shares for rank in share.ranks}

    @property
    def job(self) -> Job:
        """As the launcher's host describes it, or else the host of the lowest rank."""
        main = min(self.shares, key=lambda share: (_is_proxy(share), share.ranks[0]))
        size = max(share.job.world_size for share in self.shares)
        return Job(id=main.job.id, command=main.job.command, world_size=size)

    def has_id(self, job_id: str) -> bool:
        return any(share.job.id == job_id for share in self.shares)


def match(shares: Iterable[JobShare]) -> list[SpreadJob]:
    distinct = {(share.host, share.job.id): share for share in shares}  # a host may have two names
    sought = {share.keys[0] for share in distinct.values() if len(share.keys) == 1}
    alike: dict[object, list[JobShare]] = {}
    for place, share in distinct.items():
        keys = [key for key in share.keys if key in sought] or share.keys
        alike.setdefault(keys[0] if keys else place, []).append(share)
    return [SpreadJob(launch) for group in alike.values() for launch in _launches(group)]


def _launches(shares: list[JobShare]) -> Iterator[list[JobShare]]:
    """What an earlier run has left behind has the same address. It is told apart by its age."""
    ranks = [rank for share in shares for rank in set(share.ranks)]
    if not shares[0].key_is_reusable or len(ranks) == len(set(ranks)):
        yield shares
        return
    shares = sorted(shares, key=lambda share: share.age_s)
    cut = max(range(1, len(shares)), key=lambda n: shares[n].age_s - shares[n - 1].age_s)
    yield from _launches(shares[:cut])
    yield from _launches(shares[cut:])


def _is_proxy(share: JobShare) -> bool:
    return launchers.program(list(share.job.command) or [""]) in launchers.DAEMONS
