"""Watches one rank and speaks for it: in its sidecar, or in a controller if it has none."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import TYPE_CHECKING

from hvd_debug_proto.agent_pb2 import AgentRequest, Notice, Status
from hvd_debug_proto.report_pb2 import Gap, RankReport
from hvd_debug_proto.service_pb2 import (
    ACTIVITY,
    BRANCHES,
    COUNTERS,
    IDENTITY,
    NATIVE,
    NUMBERS,
    PROFILE,
    TEXTS,
    Depth,
    Hello,
    SnapshotRequest,
)
from hvd_debug_proto.snapshot_pb2 import Snapshot

from ..inrank import rendezvous, variables
from ..rpc.speaker import LastReport, Member, Speaker
from . import threshold

if TYPE_CHECKING:
    from ..collect.rank import Rank

_NOTABLE_S = 2.0  # a shorter wait is not worth a message
_MAX_REPORTS_PER_S = 20
_UNHURRIED_REPORTS = 8  # as many as one `snapshot` may ask for in a row


def sender_of(host: str, root: int, started: int) -> bytes:
    return f"{host} {root} {started}".encode()


def depth_for(rank: int, look: SnapshotRequest) -> Depth.ValueType:
    if look.depth in (BRANCHES, NUMBERS, TEXTS):
        return look.depth if rank in look.suspects else IDENTITY
    if look.depth == NATIVE or (look.depth == PROFILE and look.suspects):
        return look.depth if rank in look.suspects else COUNTERS
    return ACTIVITY if rank in look.suspects else look.depth


def snapshot_of(report: RankReport) -> Snapshot:
    snapshot = Snapshot(parts=report.parts, reports=[report])
    snapshot.reports[0].ClearField("parts")
    return snapshot


class RankSpeaker(Speaker):
    def __init__(
        self,
        rank: Rank,
        started: int,
        environment: Mapping[str, str],
        on_notice: Callable[[Notice], None] = lambda _: None,
    ) -> None:
        super().__init__()
        self._rank, self._on_notice = rank, on_notice
        self.gaps: list[Gap] = []  # the sidecar's own failures, added to each report
        self._turn_lock, self._turn = threading.Lock(), 0.0
        self.stall_after_s = threshold.of(environment)
        hello = Hello(
            identity=rank.identity,
            root_pid=rank.root,
            sender=sender_of(rank.identity.host, rank.root, started),
            stall_after_s=self.stall_after_s,
            rendezvous=environment.get(variables.RENDEZVOUS) or rendezvous.of({**environment}, []),
            elastic=environment.get("HOROVOD_ELASTIC") == "1",
        )
        self._member, self._status = Member(hello), Status()

    def members(self) -> list[Member]:
        return [self._member]

    def status(self) -> Status:
        return self._status

    def look(self, request: AgentRequest) -> Snapshot:
        return snapshot_of(self.report(depth_for(self._rank.identity.rank, request.look)))

    def report(self, depth: Depth.ValueType) -> RankReport:
        """Spaces a long run of requests out, so that a caller cannot take a core from the job."""
        with self._turn_lock:
            now, space_s = time.monotonic(), 1 / _MAX_REPORTS_PER_S
            self._turn = turn = max(self._turn, now - _UNHURRIED_REPORTS * space_s) + space_s
        if turn > now:
            time.sleep(turn - now)
        report = self._rank.report(depth)
        report.gaps.extend(self.gaps)
        return report

    def obey(self, order: AgentRequest) -> None:
        if order.HasField("notice"):
            self._on_notice(order.notice)

    def watch(self) -> bool:
        """Takes one cheap look and waits until the next is due. False once the rank has ended."""
        rank = self._rank
        waiting_s, pace = rank.tick(self.stall_after_s), rank.pace()
        share = pace.waiting if pace.HasField("waiting") else None
        self._status = Status(
            waiting_s=waiting_s if waiting_s >= min(_NOTABLE_S, self.stall_after_s / 2) else 0.0,
            least_waiting=share,
            most_waiting=share,
            operations=pace.operations,
            is_working=pace.is_working,
        )
        if rank.identity != self._member.hello.identity:  # an elastic job has been reset
            hello = deepcopy(self._member.hello)
            hello.identity.CopyFrom(rank.identity)
            self._member.hello = hello
        self.tell()
        return not rank.wait_for_end(rank.tick_period_s(self.stall_after_s))

    def take_last_report(self) -> None:
        last = snapshot_of(self._rank.report(COUNTERS))
        self._member.last = LastReport(last.reports[0], last.parts, time.monotonic())
