"""The controller's gRPC service. It is asynchronous, so a stream costs no thread.

The Unix socket serves all of it. The port for other hosts is a second server, which gives out
no snapshot.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import grpc

from hvd_debug_daemon.background import in_background
from hvd_debug_daemon.inrank.variables import RUNTIME_DIR
from hvd_debug_daemon.rpc import event_loop, user_key
from hvd_debug_daemon.rpc.channels import (
    ADMITTED,
    KEY_S,
    MAX_REPLY_BYTES,
    PING_MS,
    WITH_KEY,
    socket_in,
)
from hvd_debug_proto import service_pb2_grpc
from hvd_debug_proto.agent_pb2 import AgentMessage, AgentRequest, Relay
from hvd_debug_proto.service_pb2 import Hello, ReportRequest, SidecarMessage, SnapshotRequest
from hvd_debug_proto.snapshot_pb2 import Snapshot

from ...messages import say
from ..connect import SnapshotSource
from . import admission, validation
from .admission import Admission, Caller
from .connection import RankConnection
from .host_link import HostLink
from .registry import RankRegistry
from .validation import Refused

if TYPE_CHECKING:
    from .tls import Port

_log = logging.getLogger(__name__)

_HELLO_S = 10.0
_MAX_UNSENT = 64
_MAX_CLAIMS = 2048  # on one stream without the key, over its life
_PORT_OPTIONS = [
    ("grpc.so_reuseport", 1),
    ("grpc.max_receive_message_length", admission.MAX_MESSAGE_BYTES),
    ("grpc.compression_enabled_algorithms_bitset", 1),  # none: it would get round that limit
    ("grpc.max_concurrent_streams", 4),
    ("grpc.max_allowed_incoming_connections", validation.MAX_RANKS),
    ("grpc.server_handshake_timeout_ms", 20_000),
    ("grpc.max_connection_idle_ms", 20_000),
    ("grpc.keepalive_time_ms", 6 * PING_MS),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", PING_MS // 2),
]

_Messages = AsyncIterator[Any]


class _ForThisHost(service_pb2_grpc.ControllerServicer):
    def __init__(self, registry: RankRegistry, source: SnapshotSource) -> None:
        self._registry, self._source = registry, source

    # The stubs know only of handlers that yield, and this one writes to the context.
    async def Attach(self, messages: _Messages, context: Any) -> None:  # type: ignore[override]
        try:
            await _attach_rank(self._registry, Caller("", False), messages.__aiter__(), context)
        except Refused as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))

    async def GetSnapshot(self, request: SnapshotRequest, context: Any) -> Snapshot:
        taking = in_background(lambda: self._source(request.depth, set(request.suspects)))
        return await asyncio.wrap_future(taking)


class _ForOtherHosts:
    """The edge: whatever passes here is trusted from then on."""

    def __init__(self, registry: RankRegistry, gate: Admission) -> None:
        self._registry, self._gate = registry, gate

    def handlers(self) -> Iterator[grpc.GenericRpcHandler]:
        services: list[tuple[str, Any, Any, Any]] = [
            ("Controller", _attach_rank, SidecarMessage, ReportRequest),
            ("Hosts", _attach_host, AgentMessage, AgentRequest),
        ]
        for name, attach, incoming, outgoing in services:
            method: Any = grpc.stream_stream_rpc_method_handler(
                self._guarded(attach), incoming.FromString, outgoing.SerializeToString
            )
            yield grpc.method_handlers_generic_handler(f"hvd_debug.v1.{name}", {"Attach": method})

    def _guarded(self, attach: Any) -> Any:
        async def handle(messages: Any, context: Any) -> None:
            try:
                with self._gate.admit(
                    context.peer(), dict(context.invocation_metadata())
                ) as caller:
                    incoming = messages if caller.has_key else self._checked(messages, caller)
                    await attach(self._registry, caller, incoming.__aiter__(), context)
            except Refused as error:
                _log.debug("refused %s: %s", context.peer(), error)
                await context.abort(grpc.StatusCode.PERMISSION_DENIED, str(error))

        return handle

    async def _checked(self, messages: _Messages, caller: Caller) -> _Messages:
        async for message in messages:
            await asyncio.sleep(self._gate.charge(caller.address, message))
            self._gate.refuse_if_key_is_needed(caller.address)
            validation.validate(message)
            yield message


async def _attach_rank(
    registry: RankRegistry, caller: Caller, messages: _Messages, context: Any
) -> None:
    first = await _first(messages, caller)
    if first is None or not first.HasField("hello"):
        raise Refused("the first message is a Hello")
    connection = registry.admit(first.hello, caller.address)
    connection.has_key = caller.has_key
    with _writing(context, caller) as send:
        connection.connect(send)
        connection.receive(first)
        registry.on_change()
        try:
            async for message in messages:
                connection.receive(message)
        finally:
            if connection.send is send:  # or else it has already called again
                connection.disconnect()
            registry.on_change()


async def _attach_host(
    registry: RankRegistry, caller: Caller, messages: _Messages, context: Any
) -> None:
    first = await _first(messages, caller)
    if first is None:
        raise Refused("the caller says nothing")

    def admit(hello: Hello) -> RankConnection:
        if not caller.has_key and len(link.ranks) >= _MAX_CLAIMS:
            raise Refused("too many ranks are claimed")
        return registry.admit(hello, caller.address, is_carried=True)

    with _writing(context, caller) as send:
        link = HostLink(send, admit, has_key=caller.has_key)
        registry.add_link(link)
        try:
            link.receive(first)
            async for message in messages:
                link.receive(message)
                if message.HasField("news"):
                    registry.on_change()
        finally:
            registry.close_link(link)
            registry.on_change()


async def _first(messages: _Messages, caller: Caller) -> Any:
    with suppress(asyncio.TimeoutError, StopAsyncIteration):
        return await asyncio.wait_for(messages.__anext__(), _HELLO_S if caller.address else None)
    return None


@contextmanager
def _writing(context: Any, caller: Caller) -> Iterator[Callable[[Any], None]]:
    """Gives a function that sends on the stream from any thread."""
    outbox: asyncio.Queue[Any] = asyncio.Queue()
    loop = asyncio.get_running_loop()

    def send(request: Any) -> None:
        if outbox.qsize() < _MAX_UNSENT:
            loop.call_soon_threadsafe(outbox.put_nowait, request)

    async def write() -> None:
        await context.send_initial_metadata([(ADMITTED, WITH_KEY if caller.has_key else "1")])
        while True:
            await context.write(await outbox.get())

    writing = asyncio.ensure_future(write())
    try:
        yield send
    finally:
        writing.cancel()


def serve(registry: RankRegistry, source: SnapshotSource, folder: str) -> Future[None]:
    """Starts the server for this host. The future ends only if it fails."""

    async def build() -> grpc.aio.Server:
        server = grpc.aio.server(options=[("grpc.max_receive_message_length", MAX_REPLY_BYTES)])
        service_pb2_grpc.add_ControllerServicer_to_server(_ForThisHost(registry, source), server)
        server.add_insecure_port(socket_in(folder))
        return server

    remedy = f"Ranks here are read directly. Set {RUNTIME_DIR} to a local folder."
    return _start(build, f"in {folder}", remedy)


def serve_other_hosts(registry: RankRegistry, port: Port, needs_key: bool = False) -> Future[None]:
    def make_proof() -> str:
        user_key.create()
        return user_key.proof_for(port.certificate)

    async def build() -> grpc.aio.Server:
        proof = ""
        with suppress(asyncio.TimeoutError):  # the home folder hangs
            proof = await asyncio.wait_for(asyncio.wrap_future(in_background(make_proof)), KEY_S)
        forget = registry.forget_callers_without_key
        gate = Admission(port.certificate, port.number, proof, forget, needs_key)
        handlers = list(_ForOtherHosts(registry, gate).handlers())
        server = grpc.aio.server(handlers=handlers, options=_PORT_OPTIONS)
        credentials = grpc.ssl_server_credentials([(port.server_key, port.server_certificate)])
        server.add_secure_port(f"[::]:{port.number}", credentials)
        return server

    remedy = "Ranks on other hosts are not watched; `hvd-debug snapshot -H` reaches them."
    return _start(build, f"on port {port.number}", remedy)


def open_relay_port(registry: RankRegistry) -> Relay:
    """Lets other collectors with the key call this one."""
    from .tls import reserve  # slow to load

    port = reserve()
    serve_other_hosts(registry, port, needs_key=True)
    return Relay(addresses=port.addresses(), certificate=port.certificate)


def _start(
    build: Callable[[], Awaitable[grpc.aio.Server]], where: str, remedy: str
) -> Future[None]:
    async def main() -> None:
        try:
            server = await build()
            await server.start()
        except (RuntimeError, OSError) as error:  # gRPC raises the first if it cannot bind
            _log.warning("cannot listen %s: %s", where, error)
            say(f"cannot listen for sidecars {where}. {remedy}")
            return
        _log.info("listening %s", where)
        await server.wait_for_termination()

    return event_loop.start(main())
