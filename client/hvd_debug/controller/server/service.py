"""The controller's gRPC service. It is asynchronous, so a stream costs no thread.

The Unix socket serves all of it. The port for other hosts is a second server with `Attach` alone.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

import grpc

from hvd_debug_daemon.background import in_background
from hvd_debug_daemon.inrank.variables import RUNTIME_DIR
from hvd_debug_daemon.rpc import event_loop
from hvd_debug_daemon.rpc.channels import MAX_REPLY_BYTES, PING_MS, socket_in
from hvd_debug_daemon.sidecar.uplink import ADMITTED
from hvd_debug_proto import service_pb2_grpc
from hvd_debug_proto.service_pb2 import ReportRequest, SidecarMessage, SnapshotRequest
from hvd_debug_proto.snapshot_pb2 import Snapshot

from ...messages import say
from ..connect import SnapshotSource
from . import admission
from .admission import Admission, Refused
from .connection import RankConnection
from .registry import RankRegistry

if TYPE_CHECKING:
    from .tls import Port

_log = logging.getLogger(__name__)

_HELLO_S = 10.0
_MAX_UNSENT = 64
_PORT_OPTIONS = [
    ("grpc.so_reuseport", 1),
    ("grpc.max_receive_message_length", admission.MAX_MESSAGE_BYTES),
    ("grpc.compression_enabled_algorithms_bitset", 1),  # none: it would get round that limit
    ("grpc.max_concurrent_streams", 4),
    ("grpc.max_allowed_incoming_connections", admission.MAX_RANKS),
    ("grpc.server_handshake_timeout_ms", 20_000),
    ("grpc.max_connection_idle_ms", 20_000),
    ("grpc.keepalive_time_ms", 6 * PING_MS),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", PING_MS // 2),
]

_Messages = AsyncIterator[SidecarMessage]


class _ForThisHost(service_pb2_grpc.ControllerServicer):
    def __init__(self, registry: RankRegistry, source: SnapshotSource) -> None:
        self._registry, self._source = registry, source

    # The stubs know only of handlers that yield, and this one writes to the context.
    async def Attach(self, messages: _Messages, context: Any) -> None:  # type: ignore[override]
        try:
            await _attach(self._registry, "", messages.__aiter__(), context)
        except Refused as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))

    async def GetSnapshot(self, request: SnapshotRequest, context: Any) -> Snapshot:
        taking = in_background(lambda: self._source(request.depth, set(request.suspects)))
        return await asyncio.wrap_future(taking)


class _ForOtherHosts:
    def __init__(self, registry: RankRegistry, port: Port) -> None:
        self._registry, self._admission = registry, Admission(port.certificate, port.number)

    def handler(self) -> grpc.GenericRpcHandler:
        attach: Any = grpc.stream_stream_rpc_method_handler(
            self._attach, SidecarMessage.FromString, ReportRequest.SerializeToString
        )
        return grpc.method_handlers_generic_handler("hvd_debug.v1.Controller", {"Attach": attach})

    async def _attach(self, messages: Any, context: Any) -> None:
        try:
            with self._admission.admit(
                context.peer(), dict(context.invocation_metadata())
            ) as address:
                await _attach(
                    self._registry, address, self._rate_limited(messages, address), context
                )
        except Refused as error:
            _log.debug("refused %s: %s", context.peer(), error)
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, str(error))

    async def _rate_limited(self, messages: _Messages, address: str) -> _Messages:
        async for message in messages:
            await asyncio.sleep(self._admission.charge(address, message))
            yield message


async def _attach(registry: RankRegistry, address: str, messages: _Messages, context: Any) -> None:
    try:
        first = await asyncio.wait_for(messages.__anext__(), _HELLO_S if address else None)
    except (asyncio.TimeoutError, StopAsyncIteration):
        first = SidecarMessage()
    if not first.HasField("hello"):
        raise Refused("the first message is a Hello")
    if address:
        admission.validate(first)
    connection = registry.admit(first.hello, address)
    outbox: asyncio.Queue[ReportRequest] = asyncio.Queue()
    loop = asyncio.get_running_loop()

    def send(request: ReportRequest) -> None:
        if outbox.qsize() < _MAX_UNSENT:
            loop.call_soon_threadsafe(outbox.put_nowait, request)

    connection.connect(send)
    connection.receive(first)
    writing = asyncio.ensure_future(_write(outbox, context))
    try:
        await _read(messages, connection)
    finally:
        writing.cancel()
        if connection.send is send:  # or else it has already called again
            connection.disconnect()


async def _read(messages: _Messages, connection: RankConnection) -> None:
    async for message in messages:
        if not connection.is_proven:
            admission.validate(message, connection.known_parts(message.answers))
        connection.receive(message)


async def _write(outbox: asyncio.Queue[ReportRequest], context: Any) -> None:
    await context.send_initial_metadata([(ADMITTED, "1")])
    while True:
        await context.write(await outbox.get())


def serve(registry: RankRegistry, source: SnapshotSource, folder: str) -> Future[None]:
    """Starts the server for this host. The future ends only if it fails."""

    def build() -> grpc.aio.Server:
        server = grpc.aio.server(options=[("grpc.max_receive_message_length", MAX_REPLY_BYTES)])
        service_pb2_grpc.add_ControllerServicer_to_server(_ForThisHost(registry, source), server)
        server.add_insecure_port(socket_in(folder))
        return server

    remedy = f"Ranks here are read directly. Set {RUNTIME_DIR} to a local folder."
    return _start(build, f"in {folder}", remedy)


def serve_other_hosts(registry: RankRegistry, port: Port) -> Future[None]:
    def build() -> grpc.aio.Server:
        handlers = [_ForOtherHosts(registry, port).handler()]
        server = grpc.aio.server(handlers=handlers, options=_PORT_OPTIONS)
        credentials = grpc.ssl_server_credentials([(port.server_key, port.server_certificate)])
        server.add_secure_port(f"[::]:{port.number}", credentials)
        return server

    remedy = "Ranks on other hosts are not watched; `hvd-debug snapshot -H` reaches them."
    return _start(build, f"on port {port.number}", remedy)


def _start(build: Callable[[], grpc.aio.Server], where: str, remedy: str) -> Future[None]:
    async def main() -> None:
        try:
            server = build()
            await server.start()
        except (RuntimeError, OSError) as error:  # gRPC raises the first if it cannot bind
            _log.warning("cannot listen %s: %s", where, error)
            say(f"cannot listen for sidecars {where}. {remedy}")
            return
        _log.info("listening %s", where)
        await server.wait_for_termination()

    return event_loop.start(main())
