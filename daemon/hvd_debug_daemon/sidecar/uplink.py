"""One rank's stream to the controller of `hvd-debug run`. The sidecar works on without it."""

from __future__ import annotations

import asyncio
import logging
import os
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import grpc

from hvd_debug_proto import parts
from hvd_debug_proto.report_pb2 import Identity, RankReport
from hvd_debug_proto.service_pb2 import Hello, Offer, ReportRequest, SidecarMessage
from hvd_debug_proto.service_pb2_grpc import ControllerStub

from ..background import in_background
from ..rpc import event_loop
from ..rpc.channels import Route

T = TypeVar("T")
_log = logging.getLogger(__name__)

# In the controller's initial metadata, which a refused caller does not get.
ADMITTED = "hvd-debug-admitted"
MAX_OFFERED_KEYS = 64
_BACKLOG = 32
_LONGEST_PAUSE_S = 30.0


class Uplink:
    """Answers the controller's requests with `report`, which may block, or decline with None.

    `on_notice` must not block. Call the public methods from any thread but the event loop's.
    """

    def __init__(
        self,
        route: Route,
        hello: Hello,
        report: Callable[[ReportRequest], RankReport | None],
        on_notice: Callable[[ReportRequest], None],
    ) -> None:
        self.is_connected = False
        self._route, self._report, self._on_notice = route, report, on_notice
        self._hello = Hello(sender=os.urandom(16))
        self._hello.MergeFrom(hello)
        self._is_closing = False
        self._offered: dict[int, RankReport] = {}
        self._life = event_loop.start(self._open()).result()

    def send(self, message: SidecarMessage | None) -> None:
        event_loop.get().call_soon_threadsafe(lambda: _put(self._outbox, message))

    def identify(self, identity: Identity) -> None:
        if identity != self._hello.identity:
            self._hello.identity.CopyFrom(identity)
            self.send(SidecarMessage(hello=self._hello))

    def close(self, last: RankReport | None) -> None:
        self._is_closing = True
        if last is not None:
            self.send(SidecarMessage(last_report=last))
        self.send(None)

    def wait_until_closed(self, seconds: float) -> None:
        wait([self._life], seconds)

    async def _open(self) -> Future[None]:
        """Makes the queues on the event loop, as Python 3.9 requires, and starts to connect."""
        self._requests: asyncio.Queue[ReportRequest] = asyncio.Queue(_BACKLOG)
        self._open_outbox()
        return event_loop.start(self._stay_attached())

    def _open_outbox(self) -> None:
        self._outbox: asyncio.Queue[SidecarMessage | None] = asyncio.Queue(_BACKLOG)
        self._outbox.put_nowait(SidecarMessage(hello=self._hello))

    async def _stay_attached(self) -> None:
        """Reconnects until closed, since the link may come back or another interface may work."""
        answering = asyncio.ensure_future(self._answer())
        pause_s = 1.0
        while True:
            async with await self._route.dial() as channel:
                await self._attach(channel)
            pause_s = 1.0 if self.is_connected else min(2 * pause_s, _LONGEST_PAUSE_S)
            self.is_connected = False
            if self._is_closing:
                answering.cancel()
                return
            self._open_outbox()
            await asyncio.sleep(pause_s)

    async def _attach(self, channel: grpc.aio.Channel) -> None:
        stub: Any = ControllerStub(channel)  # its types know nothing of `write`
        call = stub.Attach(metadata=self._route.metadata, wait_for_ready=True)
        writing = asyncio.ensure_future(self._write(call))
        # A broken stream ends in one of several errors, or in a cancellation.
        (error,) = await asyncio.gather(self._read(call), return_exceptions=True)
        _log.info(
            "the stream to the controller ended: %s", type(error).__name__ if error else "closed"
        )
        writing.cancel()

    async def _write(self, call: Any) -> None:
        while (message := await self._outbox.get()) is not None:
            await call.write(message)
        await call.done_writing()

    async def _read(self, call: Any) -> None:
        self.is_connected = ADMITTED in await call.initial_metadata()
        _log.info("the controller has %s us", "admitted" if self.is_connected else "not admitted")
        async for request in call:
            if request.HasField("notice"):
                self._on_notice(request)
            elif request.step == ReportRequest.ACCEPT:
                self._send_offered(request)
            else:
                _put(self._requests, request)
                # Acknowledge at once, so that a busy host is not taken for one that is down.
                _put(self._outbox, SidecarMessage(answers=request.id))

    async def _answer(self) -> None:
        while True:
            request = await self._requests.get()
            report = await asyncio.wrap_future(in_background(partial(self._report, request)))
            if report is not None:
                _put(self._outbox, self._reply(request, report))

    def _reply(self, request: ReportRequest, report: RankReport) -> SidecarMessage:
        if request.step != ReportRequest.OFFER:
            return SidecarMessage(report=report, answers=request.id)
        self._offered = dict([*self._offered.items(), (request.id, report)][-_BACKLOG:])
        keys = parts.keys(report.parts)[-MAX_OFFERED_KEYS:]  # the environment comes last
        return SidecarMessage(offer=Offer(keys=keys), answers=request.id)

    def _send_offered(self, request: ReportRequest) -> None:
        if (report := self._offered.pop(request.id, None)) is not None:
            parts.leave_out(report.parts, request.known_parts)
            _put(self._outbox, SidecarMessage(report=report, answers=request.id))


def _put(queue: asyncio.Queue[T], item: T) -> None:
    with suppress(asyncio.QueueFull):  # the other end is stopped or gone
        queue.put_nowait(item)
