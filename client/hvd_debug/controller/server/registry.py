"""The ranks of the job under `run`, as their sidecars connect and leave."""

from __future__ import annotations

import logging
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

_log = logging.getLogger(__name__)

# How many closed connections are kept for each address.
# Sequential launches and restarts leave many, and the oldest matter least.
_MOST_LEFT = 512


class RankRegistry:
    def __init__(self, job_id: str) -> None:
        self._job_id = job_id
        self._lock = threading.Lock()
        self._connections: dict[object, RankConnection] = {}
        self._from: defaultdict[str, list[bytes]] = defaultdict(list)
        self._ticks: dict[RankConnection, Future[None]] = {}

    def admit(self, hello: Hello, address: str = "") -> RankConnection:
        with self._lock:
            key = hello.sender if address else (hello.identity.host, hello.root_pid)
            if key not in self._connections or self._connections[key].has_ended:
                self._connections.pop(key, None)
                self._connections[key] = RankConnection(hello, address, self._find_here)
                _log.debug(
                    "rank %d of %d on %s registered",
                    hello.identity.rank,
                    hello.identity.world_size,
                    address or "this host",
                )
                if address:
                    self._forget_oldest(address, hello.sender)
            return self._connections[key]

    def connections(self) -> list[RankConnection]:
        """Every connection, oldest first, whether or not it fits the job."""
        with self._lock:
            return list(self._connections.values())

    def ranks(self) -> list[RankConnection]:
        """The job's ranks now. A rank that has left is replaced by its restarted successor."""
        connections = self.connections()
        present = [connection for connection in connections if not connection.has_left]
        size = world_size(present)
        if not is_elastic(connections):
            connections = [connection for connection in connections if _belongs(connection, size)]
            present = [connection for connection in connections if not connection.has_left]
        taken = {connection.identity.rank for connection in present}
        proven = {connection.identity.rank for connection in present if connection.is_proven}
        left = {
            connection.identity.rank: connection
            for connection in sorted(connections, key=lambda connection: connection.is_proven)
            if connection.has_left and _fits(connection, size)
            # A claim must not erase how a rank on this host has ended.
            if connection.identity.rank not in (proven if _is_fixed(connection) else taken)
        }
        return present + list(left.values())

    @property
    def is_complete(self) -> bool:
        return is_complete(self.ranks())

    def adopt_local_ranks(self) -> None:
        """Registers local ranks whose sidecar has died or never started, as under `python -I`."""
        claimed = {(m.identity.host, m.hello.root_pid) for m in self.connections() if m.send}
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
            connection = self.admit(hello)
            if not connection.is_covered:
                _log.info("rank %d has no sidecar, and is read directly", process.rank)
                connection.local = local

    def tick_direct_ranks(self, ranks: list[RankConnection]) -> None:
        """Polls each local rank that has no sidecar, and records how long it has waited."""
        for connection in ranks:
            busy = connection in self._ticks and not self._ticks[connection].done()
            if connection.local and connection.is_direct and not connection.has_ended and not busy:
                self._ticks[connection] = _tick(connection, connection.local)

    def _forget_oldest(self, address: str, newcomer: bytes) -> None:
        earlier = [
            key for key in self._from[address] if key in self._connections and key != newcomer
        ]
        for key in [key for key in earlier if not self._connections[key].send][:-_MOST_LEFT]:
            del self._connections[key]
        self._from[address] = [*earlier, newcomer]

    def _local_ranks(self) -> list[RankProcess]:
        return [rank for job in find_jobs() if job.id == self._job_id for rank in job.ranks]

    def _find_here(self, root: int) -> LocalRank | None:
        found = (rank for rank in self._local_ranks() if rank.root == root)
        return next((LocalRank(rank, self._job_id, use_sidecar=False) for rank in found), None)


def world_size(ranks: list[RankConnection]) -> int:
    """The size that this host's ranks give; without any, the one that the most hosts give."""
    sized = [connection for connection in ranks if connection.identity.world_size]
    if proven := [connection.identity.world_size for connection in sized if connection.is_proven]:
        return max(proven)
    callers: defaultdict[int, list[str]] = defaultdict(list)
    for connection in sized:
        callers[connection.identity.world_size].append(connection.address)
    return max(callers, key=lambda n: (len(set(callers[n])), len(callers[n])), default=0)


def is_complete(ranks: list[RankConnection]) -> bool:
    covered = [connection for connection in ranks if connection.is_covered]
    return bool(covered) and {m.identity.rank for m in covered} >= set(range(world_size(covered)))


def is_elastic(ranks: list[RankConnection]) -> bool:
    trusted = [connection for connection in ranks if connection.is_proven] or ranks
    return bool(trusted) and all(connection.hello.elastic for connection in trusted)


def _belongs(connection: RankConnection, size: int) -> bool:
    """Whether it fits a job of this size. The sidecar of an unknown launcher gives another."""
    if connection.is_proven and connection.has_ended:
        return True
    is_alike = not size or connection.identity.world_size in (0, size)
    return (
        is_alike
        and _fits(connection, size)
        and (connection.is_proven or not connection.hello.elastic)
    )


def _fits(connection: RankConnection, size: int) -> bool:
    is_spawned = connection.is_proven and not connection.identity.world_size
    return not size or connection.identity.rank < size or is_spawned


def _is_fixed(connection: RankConnection) -> bool:
    return connection.is_proven and not connection.hello.elastic


def _tick(connection: RankConnection, local: LocalRank) -> Future[None]:
    rank = local.rank

    def tick() -> None:
        connection.note_waiting(rank.tick(connection.hello.stall_after_s))
        connection.pace = rank.pace()

    return in_background(tick)
