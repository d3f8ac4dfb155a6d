"""One rank's stream to its `run`, or to its host's collector. The sidecar works on without it."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable
from functools import partial

from hvd_debug_proto.report_pb2 import Identity, RankReport
from hvd_debug_proto.service_pb2 import Hello, ReportRequest, SidecarMessage
from hvd_debug_proto.service_pb2_grpc import ControllerStub

from ..background import in_background
from ..rpc import event_loop
from ..rpc.channels import Route
from ..rpc.stream import LastingStream, Send

_BACKLOG = 32


class Uplink:
    """Answers the controller's requests with `report`, which may block. `on_notice` must not."""

    def __init__(
        self,
        route: Route,
        hello: Hello,
        report: Callable[[ReportRequest], RankReport],
        on_notice: Callable[[ReportRequest], None],
    ) -> None:
        self._report, self._on_notice = report, on_notice
        self._hello = Hello(sender=os.urandom(16))
        self._hello.MergeFrom(hello)
        # What each new stream must be told again, as a new collector knows nothing of this rank.
        self._pace: list[SidecarMessage] = []
        self._farewell: list[SidecarMessage | None] = []
        self._send: Send = lambda _: None
        self._turn: asyncio.Lock | None = None
        self._unanswered = 0
        self._stream = LastingStream(route, ControllerStub, self._greet, self._receive, _BACKLOG)

    def send(self, message: SidecarMessage) -> None:
        if message.HasField("pace"):
            self._pace = [message]
        if self._stream.is_connected:
            self._send(message)

    def identify(self, identity: Identity) -> None:
        if identity != self._hello.identity:
            self._hello.identity.CopyFrom(identity)
            self._send(SidecarMessage(hello=self._hello))

    def close(self, last: RankReport | None) -> None:
        def on_the_loop() -> None:
            self._farewell = [None] if last is None else [SidecarMessage(last_report=last), None]
            for message in self._farewell:
                self._send(message)

        event_loop.get().call_soon_threadsafe(on_the_loop)

    def wait_until_closed(self, seconds: float) -> None:
        self._stream.wait_until_closed(seconds)

    def _greet(self, send: Send) -> None:
        self._send = send
        for message in (SidecarMessage(hello=self._hello), *self._pace, *self._farewell):
            send(message)

    def _receive(self, request: ReportRequest) -> None:
        if request.HasField("notice"):
            self._on_notice(request)
        elif self._unanswered < _BACKLOG:
            self._unanswered += 1
            # Acknowledge at once, so that a busy host is not taken for one that is down.
            self._send(SidecarMessage(answers=request.id))
            event_loop.start(self._answer(request, self._send))

    async def _answer(self, request: ReportRequest, send: Send) -> None:
        """One request at a time, so that all of them together take one passing thread."""
        self._turn = self._turn or asyncio.Lock()  # Python 3.9 must make it on the loop
        try:
            async with self._turn:
                report = await asyncio.wrap_future(in_background(partial(self._report, request)))
            send(SidecarMessage(report=report, answers=request.id))
        finally:
            self._unanswered -= 1
