"""The controller's gRPC service. It is asynchronous, so a stream costs no thread."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator
from concurrent.futures import Future
from typing import Any

import grpc

from hvd_debug_daemon.channels import MAX_REPLY_BYTES
from hvd_debug_daemon.inside import folders
from hvd_debug_proto import service_pb2_grpc
from hvd_debug_proto.service_pb2 import ReportRequest, SidecarMessage, SnapshotRequest
from hvd_debug_proto.snapshot_pb2 import Snapshot

from ..controller.connect import Look
from ..controller.sources import in_background
from .roster import Member, Roster


class _Service(service_pb2_grpc.ControllerServicer):
    def __init__(self, roster: Roster, look: Look) -> None:
        self._roster, self._look = roster, look

    async def Attach(
        self, messages: AsyncIterator[SidecarMessage], context: Any
    ) -> AsyncIterator[ReportRequest]:
        messages = messages.__aiter__()
        first = await messages.__anext__()
        if not first.HasField("hello"):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the first message is a Hello")
        member = self._roster.admit(first.hello)
        outbox: asyncio.Queue[ReportRequest | None] = asyncio.Queue()
        loop = asyncio.get_running_loop()
        member.send = lambda request: loop.call_soon_threadsafe(outbox.put_nowait, request)
        reading = asyncio.ensure_future(_read(messages, member))
        reading.add_done_callback(lambda _: outbox.put_nowait(None))
        try:
            while (request := await outbox.get()) is not None:
                yield request
        finally:
            reading.cancel()
            member.disconnect()

    async def GetSnapshot(self, request: SnapshotRequest, context: Any) -> Snapshot:
        looking = in_background(lambda: self._look(request.depth, set(request.suspects)))
        return await asyncio.wrap_future(looking)


async def _read(messages: AsyncIterator[SidecarMessage], member: Member) -> None:
    async for message in messages:
        member.receive(message)


def serve(roster: Roster, look: Look, folder: str) -> Future[None]:
    """Serves on a thread of its own. The future ends only if the server fails."""

    async def main() -> None:
        server = grpc.aio.server(options=[("grpc.max_receive_message_length", MAX_REPLY_BYTES)])
        service_pb2_grpc.add_ControllerServicer_to_server(_Service(roster, look), server)
        server.add_insecure_port(f"unix:{os.path.join(folder, folders.SOCKET)}")
        await server.start()
        await server.wait_for_termination()

    return in_background(lambda: asyncio.run(main()))
