"""The ranks of the job under `run`, as their sidecars report in and drop out."""

from __future__ import annotations

import threading
from collections import defaultdict
from concurrent.futures import Future

from hvd_debug_daemon.background import in_background
from hvd_debug_daemon.inrank import rendezvous
from hvd_debug_daemon.sidecar import threshold
from hvd_debug_proto.service_pb2 import Hello

from ...discovery import RankProcess, find_jobs
from ..sources import LocalRank
from .connection import RankConnection

# For each address. Sequential launches and restarts leave many, and the oldest matter least.
_MOST_LEFT = 512


class RankRegistry:
    def __init__(self, job_id: str) -> None:
        self._job_id = job_id
        self._lock = threading.Lock()
        self._members: dict[object, RankConnection] = {}
        self._from: defaultdict[str, list[bytes]] = defaultdict(list)
        self._ticks: dict[RankConnection, Future[None]] = {}

    def admit(self, hello: Hello, address: str = "") -> RankConnection:
        with self._lock:
            key = hello.sender if address else (hello.identity.host, hello.root_pid)
            if key not in self._members or self._members[key].has_ended:
                self._members.pop(key, None)
                self._members[key] = RankConnection(hello, address, self._find_here)
                if address:
                    self._make_room(address, hello.sender)
            return self._members[key]

    def everyone(self) -> list[RankConnection]:
        """All who have called, oldest first, whether they fit the job or not."""
        with self._lock:
            return list(self._members.values())

    def members(self) -> list[RankConnection]:
        """Of two with one number, one that has left gives way: the rank was restarted."""
        everyone = self.everyone()
        present = [member for member in everyone if not member.has_left]
        size = world_size(present)
        if not is_elastic(everyone):
            everyone = [member for member in everyone if _belongs(member, size)]
            present = [member for member in everyone if not member.has_left]
        taken = {member.identity.rank for member in present}
        proven = {member.identity.rank for member in present if member.is_proven}
        left = {
            member.identity.rank: member
            for member in sorted(everyone, key=lambda member: member.is_proven)
            if member.has_left and _fits(member, size)
            # A claim must not erase how a rank on this host has ended.
            if member.identity.rank not in (proven if _is_fixed(member) else taken)
        }
        return present + list(left.values())

    @property
    def is_complete(self) -> bool:
        return is_complete(self.members())

    def adopt_local_ranks(self) -> None:
        """Ranks here whose sidecar has died or never started, as under `python -I`."""
        claimed = {(m.identity.host, m.hello.root_pid) for m in self.everyone() if m.send}
        for process in self._local_ranks():
            local = LocalRank(process, self._job_id, use_sidecar=False)
            if (local.identity.host, process.root) in claimed:  # perhaps from a container
                continue
            hello = Hello(
                identity=local.identity,
                root_pid=process.root,
                stall_after_s=threshold.of(process.environment),
                rendezvous=rendezvous.of(process.environment, []),
                elastic=process.environment.get("HOROVOD_ELASTIC") == "1",
            )
            member = self.admit(hello)
            if not member.is_covered:
                member.local = local

    def tick_direct_ranks(self, members: list[RankConnection]) -> None:
        """What their sidecars would do."""
        for member in members:
            busy = member in self._ticks and not self._ticks[member].done()
            if member.local and member.is_direct and not member.has_ended and not busy:
                self._ticks[member] = _tick(member, member.local)

    def _make_room(self, address: str, newcomer: bytes) -> None:
        earlier = [key for key in self._from[address] if key in self._members and key != newcomer]
        for key in [key for key in earlier if not self._members[key].send][:-_MOST_LEFT]:
            del self._members[key]
        self._from[address] = [*earlier, newcomer]

    def _local_ranks(self) -> list[RankProcess]:
        return [rank for job in find_jobs() if job.id == self._job_id for rank in job.ranks]

    def _find_here(self, root: int) -> LocalRank | None:
        found = (rank for rank in self._local_ranks() if rank.root == root)
        return next((LocalRank(rank, self._job_id, use_sidecar=False) for rank in found), None)


def world_size(members: list[RankConnection]) -> int:
    """By the ranks on this host; failing those, by the most hosts and then the most ranks."""
    sized = [member for member in members if member.identity.world_size]
    if proven := [member.identity.world_size for member in sized if member.is_proven]:
        return max(proven)
    callers: defaultdict[int, list[str]] = defaultdict(list)
    for member in sized:
        callers[member.identity.world_size].append(member.address)
    return max(callers, key=lambda n: (len(set(callers[n])), len(callers[n])), default=0)


def is_complete(members: list[RankConnection]) -> bool:
    covered = [member for member in members if member.is_covered]
    return bool(covered) and len({m.identity.rank for m in covered}) >= world_size(covered)


def is_elastic(members: list[RankConnection]) -> bool:
    witnesses = [member for member in members if member.is_proven] or members
    return bool(witnesses) and all(member.hello.elastic for member in witnesses)


def _belongs(member: RankConnection, size: int) -> bool:
    """To a job of fixed size. A sidecar beside a launcher unknown to us counts fewer ranks."""
    if member.is_proven and member.has_ended:
        return True
    is_alike = not size or member.identity.world_size in (0, size)
    return is_alike and _fits(member, size) and (member.is_proven or not member.hello.elastic)


def _fits(member: RankConnection, size: int) -> bool:
    return not size or member.identity.rank < size


def _is_fixed(member: RankConnection) -> bool:
    return member.is_proven and not member.hello.elastic


def _tick(member: RankConnection, local: LocalRank) -> Future[None]:
    rank = local.rank
    return in_background(lambda: member.note_waiting(rank.tick(member.hello.stall_after_s)))
