"""Asks NCCL's RAS service how many collectives each rank has launched (`--nccl-ras`).

Any one rank answers for the whole job. A query has crashed jobs (NVIDIA/nccl#1669, #1718), so a
stall costs two at most, and a job that completes operations none.
"""

from __future__ import annotations

import json
import logging
import os
import socket
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from hvd_debug_daemon.clock import Clock
from hvd_debug_daemon.inrank import procfs
from hvd_debug_daemon.probes import process, tcp_table
from hvd_debug_daemon.probes.errors import Unreadable
from hvd_debug_proto.report_pb2 import RankReport
from hvd_debug_proto.snapshot_pb2 import Snapshot

from ..logs.nccl_ras import Member, members_in
from .connect import SnapshotSource

_log = logging.getLogger(__name__)

MAX_ANSWER_BYTES = 128 << 20  # a rank takes 600 bytes for each of its communicators
_PEERS_S = 3  # how long RAS waits for a rank
_ANSWER_S = 15.0
_BETWEEN_QUERIES_S = 1.0
_DEFAULT_ADDRESS = "localhost:28028"
_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_WITHOUT_IT = "The verdict does without NCCL's counts."


class NcclRas:
    def __init__(self, clock: Clock = time) -> None:
        self._clock = clock
        self._asked_at: float | None = None
        self._answer: list[tuple[Member, bool]] | Unreadable = []

    def around(self, source: SnapshotSource, min_idle_s: float) -> SnapshotSource:
        """Wraps `source`, so that `add_to` sees each of its snapshots."""
        return lambda depth, suspects=(): self.add_to(source(depth, suspects), min_idle_s)

    def add_to(self, snapshot: Snapshot, min_idle_s: float = 0.0) -> Snapshot:
        """Adds the counts, or a gap, once no rank has completed an operation for `min_idle_s`."""
        reports = [report for report in snapshot.reports if not report.ending.gone]
        idle_s = min((report.progress.idle_s for report in reports), default=-1.0)
        if idle_s < min_idle_s:
            return snapshot
        if self._asked_at is None or self._clock.monotonic() - self._asked_at > idle_s + 1:
            try:
                self._answer = self._ask(reports)
            except Unreadable as error:
                _log.info("NCCL's RAS service gave no counts: %s", error.why)
                self._answer = error
            self._asked_at = self._clock.monotonic()
        if isinstance(self._answer, Unreadable):
            reports[0].gaps.append(self._answer.gap("NCCL's counts"))
        else:
            _distribute(self._answer, reports)
        return snapshot

    def _ask(self, reports: Sequence[RankReport]) -> list[tuple[Member, bool]]:
        """Returns each member, and whether its communicator is stuck apart."""
        pid, address = _local_service(reports)
        members = _query(address)
        if not any(member.pid == pid for member in members):
            raise Unreadable(
                f"another job answered on NCCL's RAS port {address[1]}",
                "Give each job on a host a port of its own: NCCL_RAS_ADDR=localhost:PORT.",
            )
        counts: dict[str, set[int]] = {}
        for member in members:
            counts.setdefault(member.communicator, set()).add(sum(member.launched.values()))
        apart = {name for name, totals in counts.items() if len(totals) > 1}
        if apart:  # as they are for a moment in any healthy job
            self._clock.sleep(_BETWEEN_QUERIES_S)
            later = {member[:5]: member.launched for member in _query(address)}
            apart -= {m.communicator for m in members if later.get(m[:5]) != m.launched}
        return [(member, member.communicator in apart) for member in members]


def _local_service(reports: Sequence[RankReport]) -> tuple[int, tuple[str, int]]:
    """The pid of a rank that itself listens for RAS clients, in our network, and its address."""
    local = (r.process for r in reports if r.identity.host == socket.gethostname())
    for pid in (one.pid for one in local if not one.stopped_by):
        with suppress(OSError):
            if os.readlink(f"/proc/{pid}/ns/net") != os.readlink("/proc/self/ns/net"):
                continue
            wanted = procfs.environment(pid).get("NCCL_RAS_ADDR", _DEFAULT_ADDRESS)
            for row in process.tcp_rows(pid):
                host, port = row.local.host, row.local.port
                if row.state == tcp_table.LISTENING and str(port) == wanted.rpartition(":")[2]:
                    return pid, (_LOOPBACK_FOR.get(host, host), port)
    raise Unreadable(
        "no rank on this host listens for NCCL's RAS clients",
        "Run this on one of the job's hosts. RAS needs NCCL 2.28.7, and NCCL_RAS_ENABLE not 0.",
    )


def _query(address: tuple[str, int]) -> list[Member]:
    deadline, answer = time.monotonic() + _ANSWER_S, bytearray()
    try:
        with socket.create_connection(address, _ANSWER_S) as link, link.makefile("rb") as lines:
            for command in (f"TIMEOUT {_PEERS_S}", "SET FORMAT json"):
                link.sendall(f"{command}\n".encode())
                if lines.readline(1000).strip() != b"OK":
                    raise Unreadable("this NCCL gives its counts only as text", "Use NCCL 2.28.7.")
            link.sendall(b"STATUS\n")
            while chunk := lines.read1(1 << 16):
                answer += chunk
                if len(answer) > MAX_ANSWER_BYTES or time.monotonic() > deadline:
                    raise Unreadable("NCCL's RAS answer is too long or too slow", _WITHOUT_IT)
        return list(members_in(json.loads(answer[answer.index(b"{") :])))  # text may precede it
    except OSError as error:
        raise Unreadable(f"NCCL's RAS service does not answer ({error})", _WITHOUT_IT) from None
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        raise Unreadable("NCCL's RAS answers in a form that we do not know", _WITHOUT_IT) from None


def _distribute(answer: list[tuple[Member, bool]], reports: Sequence[RankReport]) -> None:
    """RAS knows a rank by its address and pid. A member that fits no one rank is left out."""
    hosts = Counter(pid for _, pid in {(member.address, member.pid) for member, _ in answer})
    by_pid: dict[int, list[RankReport]] = {}
    for report in reports:
        by_pid.setdefault(report.process.pid, []).append(report)
    for member, is_apart in answer:
        fitting = by_pid.get(member.pid, [])
        if len(fitting) > 1 or hosts[member.pid] > 1:
            fitting = [
                report
                for report in fitting
                if any(one.address == member.address for one in report.surroundings.interfaces)
            ]
        if len(fitting) == 1:
            fitting[0].surroundings.nccl.add(
                id=member.communicator,
                size=member.size,
                launched=member.launched,
                stuck_apart=is_apart,
            )
