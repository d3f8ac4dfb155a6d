"""The sidecar's stream to the controller of `hvd-debug run`. Losing it costs nothing else."""

from __future__ import annotations

import os
import queue
import threading
from contextlib import suppress

import grpc

from hvd_debug_proto.service_pb2 import Hello, SidecarMessage
from hvd_debug_proto.service_pb2_grpc import ControllerStub

from . import channels
from .inside import folders, variables
from .service import SidecarService

_BACKLOG = 16


def controller_channel() -> grpc.Channel | None:
    folder = os.environ.get(variables.CONTROLLER, "")
    return channels.to_folder(folder) if folders.belongs_to(folder, os.getuid()) else None


class Uplink:
    def __init__(self, channel: grpc.Channel, service: SidecarService, hello: Hello) -> None:
        self._outbox: queue.Queue[SidecarMessage | None] = queue.Queue(_BACKLOG)
        self._service = service
        self.send(SidecarMessage(hello=hello))
        self._requests = ControllerStub(channel).Attach(
            iter(self._outbox.get, None), wait_for_ready=True
        )
        self._thread = threading.Thread(target=self._answer, daemon=True)
        self._thread.start()

    def send(self, message: SidecarMessage | None) -> None:
        with suppress(queue.Full):  # the controller is stopped or gone
            self._outbox.put_nowait(message)

    def close(self, last: SidecarMessage, seconds: float) -> None:
        self.send(last)
        self.send(None)
        self._thread.join(seconds)

    def _answer(self) -> None:
        with suppress(grpc.RpcError):
            for request in self._requests:
                report = self._service.GetReport(request)
                self.send(SidecarMessage(report=report, answers=request.id))
