"""The ranks of the job under `run`, as their sidecars connect and leave."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future

from hvd_debug_daemon.background import in_background
from hvd_debug_daemon.inrank import rendezvous
from hvd_debug_daemon.sidecar import threshold
from hvd_debug_proto.agent_pb2 import AgentRequest, Status
from hvd_debug_proto.service_pb2 import Hello, ReportRequest

from ...discovery import RankProcess, find_jobs
from ..sources import LocalRank
from .connection import RankConnection
from .host_link import HostLink

_log = logging.getLogger(__name__)

# How many closed connections are kept for each address.
# Sequential launches and restarts leave many, and the oldest matter least.
_MOST_LEFT = 2048
_TAKEOVER_S = 5.0


class RankRegistry:
    def __init__(self, job_id: str) -> None:
        self.on_change: Callable[[], object] = lambda: None  # a rank has come or gone
        self._job_id = job_id
        self._lock = threading.Lock()
        self._connections: dict[object, RankConnection] = {}
        self._own: dict[RankConnection, None] = {}  # those that no collector speaks for
        self._links: dict[HostLink, None] = {}
        self._closed_links: deque[HostLink] = deque(maxlen=1024)
        self._prune_at = _MOST_LEFT
        self._ticks: dict[RankConnection, Future[None]] = {}

    def admit(self, hello: Hello, address: str = "", *, is_carried: bool = False) -> RankConnection:
        with self._lock:
            key = hello.sender if address else (hello.identity.host, hello.root_pid)
            known = self._connections.get(key)
            # A pid can be used again. A sender that has ended may only be told of anew.
            if known is None or (known.has_ended and not address):
                self._connections.pop(key, None)
                self._connections[key] = known = RankConnection(hello, address, self._find_here)
                _log.debug("rank %d on %s registered", hello.identity.rank, address or "this host")
            if not is_carried:
                self._own[known] = None
            if len(self._connections) > self._prune_at:
                self._forget_oldest()
            return known

    def add_link(self, link: HostLink) -> None:
        self._links[link] = None

    def close_link(self, link: HostLink) -> None:
        link.close()
        self._links.pop(link, None)
        self._closed_links.append(link)

    def links(self) -> list[HostLink]:
        return list(self._links)

    def forget_callers_without_key(self) -> None:
        self._links = {link: None for link in self._links if link.has_key}
        with self._lock:
            self._keep(lambda connection: connection.is_proven or connection.has_key)

    def status(self) -> Status:
        """That of all ranks together. Its cost grows with the links, and not with their ranks."""
        parts = [rank.status() for rank in self.own_connections()]
        parts += [link.status() for link in self.links()]
        paced = [each for each in parts if each.HasField("most_waiting")]
        return Status(
            waiting_s=max((each.waiting_s for each in parts), default=0.0),
            least_waiting=min((each.least_waiting for each in paced), default=None),
            most_waiting=max((each.most_waiting for each in paced), default=None),
            operations=sum(each.operations for each in parts) % 2**64,
            is_working=any(each.is_working for each in parts),
        )

    def notify(self, notice: ReportRequest, *, here_too: bool) -> bool:
        """Sends a notice to the ranks on other hosts. Returns whether there are any."""
        links = self.links()
        sends = [c.send for c in self.own_connections() if c.send and (here_too or not c.is_proven)]
        for send in sends:
            send(notice)
        for link in links:
            link.send(AgentRequest(notice=notice))
        return bool(sends or links)

    def wait_for_takeover(self) -> None:
        """Gives the ranks of a collector that has just gone a moment to be heard of again."""
        for link in list(self._closed_links):
            while time.monotonic() - (link.closed_at or 0.0) < _TAKEOVER_S and not all(
                rank.is_covered for rank in link.ranks.values()
            ):
                time.sleep(0.05)

    def own_connections(self) -> list[RankConnection]:
        with self._lock:
            return [connection for connection in self._own if connection.carrier is None]

    def connections(self) -> list[RankConnection]:
        """Every connection, oldest first, whether or not it fits the job."""
        with self._lock:
            return list(self._connections.values())

    def ranks(self) -> list[RankConnection]:
        """The job's ranks now. A rank that has left is replaced by its restarted successor."""
        connections = self.connections()
        present = [connection for connection in connections if not connection.has_left]
        size = world_size(present)
        if len(present) == len(connections) and _all_give_size(present, size):
            return present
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
        claimed = {(m.identity.host, m.hello.root_pid) for m in self.own_connections() if m.send}
        for process in self._local_ranks():
            local = LocalRank(process, self._job_id, use_sidecar=False)
            if (local.identity.host, process.root) in claimed:  # perhaps from a container
                continue
            hello = Hello(
                identity=local.identity,
                root_pid=process.root,
                sender=os.urandom(16),
                stall_after_s=threshold.of(process.environment),
                rendezvous=rendezvous.of(process.environment, []),
                elastic=process.environment.get("HOROVOD_ELASTIC") == "1",
            )
            connection = self.admit(hello)
            if not connection.is_covered:
                _log.info("rank %d has no sidecar, and is read directly", process.rank)
                connection.local = local

    def tick_direct_ranks(self) -> None:
        """Polls each local rank that has no sidecar, and records how long it has waited."""
        for connection in self.own_connections():
            busy = connection in self._ticks and not self._ticks[connection].done()
            if connection.local and connection.is_direct and not connection.has_ended and not busy:
                self._ticks[connection] = _tick(connection, connection.local)

    def _forget_oldest(self) -> None:
        closed: defaultdict[str, list[RankConnection]] = defaultdict(list)
        for connection in self._connections.values():
            if connection.address and not connection.is_connected:
                closed[connection.address].append(connection)
        oldest = {connection for some in closed.values() for connection in some[:-_MOST_LEFT]}
        self._keep(lambda connection: connection not in oldest)
        self._prune_at = 2 * len(self._connections) + _MOST_LEFT

    def _keep(self, is_wanted: Callable[[RankConnection], bool]) -> None:
        self._connections = {key: c for key, c in self._connections.items() if is_wanted(c)}
        self._own = dict.fromkeys(filter(is_wanted, self._own))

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


def _all_give_size(ranks: list[RankConnection], size: int) -> bool:
    """A short cut for a large job: every rank gives this size, and none is elastic."""
    return all(one.identity.world_size == size and not one.hello.elastic for one in ranks)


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
