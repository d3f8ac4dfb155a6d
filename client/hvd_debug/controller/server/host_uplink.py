"""A collector's end of its stream: it speaks for every rank in a registry to the one above it."""

from __future__ import annotations

import asyncio
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass, field

from hvd_debug_daemon.background import in_background
from hvd_debug_daemon.rpc import channels, event_loop
from hvd_debug_daemon.rpc.stream import LastingStream, Send
from hvd_debug_proto import parts
from hvd_debug_proto.agent_pb2 import AgentMessage, AgentRequest, News, Relay, Status
from hvd_debug_proto.agent_pb2_grpc import HostsStub
from hvd_debug_proto.report_pb2 import Parts
from hvd_debug_proto.service_pb2 import COUNTERS, Hello, ReportRequest
from hvd_debug_proto.snapshot_pb2 import Snapshot

from ..poll import gather
from ..sources import ANSWER_S
from .connection import RankConnection
from .host_link import STATUS_PERIOD_S, HostLink, sources_of
from .registry import RankRegistry

_log = logging.getLogger(__name__)

_BACKLOG = 4096
_CHUNK_BYTES = 4 << 20
_LAST_REPORTS_AT_ONCE = 16
_SETTLE_S = 0.02  # ranks start and end together, and one message can tell of them all
_RELAY_S = 10.0


@dataclass
class _Told:
    """What one stream has carried."""

    send: Send
    ranks: dict[RankConnection, tuple[int, int] | None] = field(default_factory=dict)  # None: lost
    ended: set[RankConnection] = field(default_factory=set)
    parts: set[str] = field(default_factory=set)
    status: Status = field(default_factory=Status)
    status_at: float = -math.inf
    is_closed: bool = False


class HostUplink:
    """`clean` is applied to all that is sent. `open_port` makes this host a relay.

    Without the key each message is checked on its own, so none may rely on an earlier one.
    """

    def __init__(
        self,
        registry: RankRegistry,
        route: channels.Route,
        on_notice: Callable[[ReportRequest], object],
        open_port: Callable[[], Relay],
        clean: Callable[[Snapshot], Snapshot] = lambda snapshot: snapshot,
    ) -> None:
        self._registry, self._route, self._on_notice = registry, route, on_notice
        self._open_port, self._clean = open_port, clean
        self._told: _Told | None = None
        self._to_relay: channels.Dialled | None = None  # for the next stream
        self._own_port: Relay | None = None
        self._is_closing = False
        self._wake = threading.Event()
        registry.on_change = self._wake.set
        self._stream = LastingStream(self._dial, HostsStub, self._begin, self._receive, _BACKLOG)
        in_background(self._keep_telling)

    @property
    def is_connected(self) -> bool:
        return self._stream.is_connected

    def close(self, seconds: float) -> None:
        """Sends what is left to tell, and waits for that to arrive."""
        self._is_closing = True
        self._wake.set()
        self._stream.wait_until_closed(seconds)

    async def _dial(self) -> channels.Dialled:
        to_relay, self._to_relay = self._to_relay, None
        return to_relay or await self._route()

    async def _move_to(self, relay: Relay) -> None:
        """Stays until the relay has answered, as a firewall may lie between the two."""
        with suppress(asyncio.TimeoutError):
            dialling = channels.dial_tls(relay.addresses, relay.certificate)
            self._to_relay = await asyncio.wait_for(dialling, _RELAY_S)
            self._stream.reopen()

    def _begin(self, send: Send) -> None:
        self._told = _Told(send)
        send(AgentMessage(news=News(host=os.uname().nodename)))
        if self._own_port:
            send(AgentMessage(relay=self._own_port))
        self._wake.set()

    def _receive(self, request: AgentRequest) -> None:
        assert self._told
        order, send = request.WhichOneof("order"), self._told.send
        if order == "notice":
            self._on_notice(request.notice)
        elif order == "become_relay":
            in_background(lambda: self._become_relay(send))
        elif order == "move_to":
            event_loop.start(self._move_to(request.move_to))
        else:
            send(AgentMessage(answers=request.id))  # so that a busy host is not taken for dead
            in_background(lambda: self._answer(request, send))

    def _become_relay(self, send: Send) -> None:
        self._own_port = self._own_port or self._open_port()
        send(AgentMessage(relay=self._own_port))

    def _answer(self, request: AgentRequest, send: Send) -> None:
        self._registry.wait_for_takeover()
        snapshot = self._clean(gather(sources_of(self._registry.ranks()), request))
        for piece in pieces(snapshot) if self._stream.is_trusted else [snapshot]:
            send(AgentMessage(snapshot=piece, answers=request.id, more=piece is not snapshot))

    def _keep_telling(self) -> None:
        while True:
            if self._wake.wait(1.0):
                time.sleep(_SETTLE_S)
                self._wake.clear()
            told, is_closing = self._told, self._is_closing
            if told and not told.is_closed:
                try:
                    self._tell(told)
                except Exception:  # noqa: BLE001
                    _log.exception("cannot tell of this host's ranks")
                if is_closing:
                    told.is_closed = True
                    told.send(None)

    def _tell(self, told: _Told) -> None:
        news, ended = News(), []
        for rank in self._registry.connections():
            if rank in told.ended:
                continue
            is_over = rank.has_ended or (rank.has_last_report and not rank.is_covered)
            is_known = is_over or rank.is_covered
            place = (rank.identity.rank, rank.identity.world_size) if is_known else None
            if place and place != told.ranks.get(rank):
                news.hellos.append(_hello_of(rank))
            elif not place and told.ranks.get(rank):
                news.lost.append(rank.hello.sender)
            told.ranks[rank] = place
            if is_over:
                ended.append(rank)
        status, since = self._registry.status(), time.monotonic() - told.status_at
        expected_s = told.status.waiting_s and told.status.waiting_s + since
        is_due = since >= STATUS_PERIOD_S and (status.waiting_s or status != told.status)
        if is_due or abs(status.waiting_s - expected_s) >= min(1.0, (expected_s or 0.1)):
            news.status.CopyFrom(status)
            told.status, told.status_at = status, time.monotonic()
        if news.ListFields():
            told.send(AgentMessage(news=news))
        for start in range(0, len(ended), _LAST_REPORTS_AT_ONCE):
            self._tell_of_ends(told, ended[start : start + _LAST_REPORTS_AT_ONCE])

    def _tell_of_ends(self, told: _Told, ranks: list[RankConnection]) -> None:
        answers = {rank.ask(ReportRequest(depth=COUNTERS)): rank for rank in ranks}
        done = [future for future in wait(answers, ANSWER_S).done if not future.exception()]
        snapshot = Snapshot(reports=[future.result() for future in done])
        links = {rank.carrier for rank in ranks if isinstance(rank.carrier, HostLink)}
        held: list[Parts] = [*(r.parts for r in snapshot.reports), *(link.parts for link in links)]
        for each in held:
            snapshot.parts.MergeFrom(each)
        for report in snapshot.reports:
            report.ClearField("parts")
        snapshot = self._clean(snapshot)
        parts.leave_out(snapshot.parts, told.parts)
        news = News(parts=snapshot.parts, lost=[rank.hello.sender for rank in ranks])
        for future, report in zip(done, snapshot.reports):
            news.last_reports.add(sender=answers[future].hello.sender, report=report)
        told.send(AgentMessage(news=news))
        told.parts.update(parts.keys(news.parts) * self._stream.is_trusted)
        told.ended.update(ranks)


def _hello_of(rank: RankConnection) -> Hello:
    hello = Hello.FromString(rank.hello.SerializeToString())
    hello.identity.CopyFrom(rank.identity)
    return hello


def pieces(snapshot: Snapshot) -> Iterator[Snapshot]:
    """Messages that fit the port's limit. The last is what remains of the snapshot itself."""
    size = snapshot.ByteSize()
    step = max(len(snapshot.reports) * _CHUNK_BYTES // max(size, 1), 1)
    while len(snapshot.reports) > step:
        yield Snapshot(reports=snapshot.reports[-step:])
        del snapshot.reports[-step:]
    yield snapshot
