"""One rank's stream to the controller of `hvd-debug run`. Losing it costs nothing else."""

from __future__ import annotations

import os
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import grpc

from hvd_debug_proto.report_pb2 import Identity, RankReport
from hvd_debug_proto.service_pb2 import Hello, ReportRequest, SidecarMessage
from hvd_debug_proto.service_pb2_grpc import ControllerStub

from .channels import Route

# In the controller's initial metadata, which a refused caller does not get.
ADMITTED = "hvd-debug-admitted"
_BACKLOG = 32
_LONGEST_PAUSE_S = 30.0


class Uplink:
    """`report` may return None, which leaves the request unanswered."""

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
        self._requests: queue.Queue[ReportRequest] = queue.Queue(_BACKLOG)
        self._open_outbox()
        self._thread = threading.Thread(target=self._stay_attached, daemon=True)
        self._thread.start()
        threading.Thread(target=self._answer, daemon=True).start()

    def send(self, message: SidecarMessage | None) -> None:
        with suppress(queue.Full):  # the controller is stopped or gone
            self._outbox.put_nowait(message)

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
        self._thread.join(seconds)

    def _open_outbox(self) -> None:
        outbox: queue.Queue[SidecarMessage | None] = queue.Queue(_BACKLOG)
        outbox.put(SidecarMessage(hello=self._hello))
        self._outbox = outbox

    def _stay_attached(self) -> None:
        """A link that comes back, or another interface, brings the rank back into view."""
        pause_s = 1.0
        while True:
            with self._route.dial() as channel, suppress(grpc.RpcError):
                self._attach(channel)
            pause_s = 1.0 if self.is_connected else min(2 * pause_s, _LONGEST_PAUSE_S)
            self.is_connected = False
            if self._is_closing:
                return
            self.send(None)  # frees gRPC's thread that reads the old outbox
            self._open_outbox()
            time.sleep(pause_s)

    def _attach(self, channel: grpc.Channel) -> None:
        requests = ControllerStub(channel).Attach(
            iter(self._outbox.get, None), metadata=self._route.metadata, wait_for_ready=True
        )
        self.is_connected = any(key == ADMITTED for key, _ in requests.initial_metadata() or ())
        for request in requests:
            if request.HasField("notice"):
                self._on_notice(request)
            else:
                with suppress(queue.Full):
                    self._requests.put_nowait(request)
            # At once, so that a busy host is not taken for one that is down.
            self.send(SidecarMessage(answers=request.id))

    def _answer(self) -> None:
        while True:
            request = self._requests.get()
            if (report := self._report(request)) is not None:
                self.send(SidecarMessage(report=report, answers=request.id))
