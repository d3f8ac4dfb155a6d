"""Where speakers call a controller: a Unix socket for this host's, and TLS for other hosts'.

The servers are asynchronous, so a link costs no thread.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import grpc

from hvd_debug_daemon.background import in_background
from hvd_debug_daemon.rpc import event_loop
from hvd_debug_daemon.rpc.channels import MAX_REPLY_BYTES, socket_in
from hvd_debug_proto import agent_pb2_grpc, service_pb2_grpc
from hvd_debug_proto.agent_pb2 import AgentRequest
from hvd_debug_proto.service_pb2 import SnapshotRequest
from hvd_debug_proto.snapshot_pb2 import Snapshot

from .. import network
from . import trust
from .dial import PING_MS
from .link import HostLink
from .registry import RankRegistry
from .trust import JobKey

if TYPE_CHECKING:
    from .tls import Port

_log = logging.getLogger(__name__)

_OPTIONS = [("grpc.max_receive_message_length", MAX_REPLY_BYTES)]
_PORT_OPTIONS = [
    *_OPTIONS,
    ("grpc.max_concurrent_streams", 4),
    ("grpc.server_handshake_timeout_ms", 20_000),
    ("grpc.max_connection_idle_ms", 20_000),
    ("grpc.keepalive_time_ms", 6 * PING_MS),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", PING_MS // 2),
]

# Gets the names and the Slurm job that a caller without the key claims to have.
OnRefusal = Callable[[list[str], str], "Future[None]"]

_servers: list[grpc.aio.Server] = []  # one that nothing refers to would be shut down


class _Hosts(agent_pb2_grpc.HostsServicer):
    def __init__(self, registry: RankRegistry, is_remote: bool = False) -> None:
        self._registry, self._is_remote = registry, is_remote

    # The stubs know only of handlers that yield, and this one writes to the context.
    async def Attach(self, messages: Any, context: Any) -> None:  # type: ignore[override]
        outbox: asyncio.Queue[AgentRequest] = asyncio.Queue()

        async def write() -> None:
            while True:
                await context.write(await outbox.get())

        def send(request: AgentRequest) -> None:
            event_loop.get().call_soon_threadsafe(outbox.put_nowait, request)

        link = HostLink(send, self._registry.learn, self._is_remote)
        if self._is_remote:  # the peer is ipv4:ADDRESS:PORT, or the like
            link.address = network.split(unquote(context.peer()).partition(":")[2])[0]
        self._registry.add_link(link)
        writing = asyncio.ensure_future(write())
        try:
            # Iterating over `messages` would keep each link's last answer until its next one.
            while (message := await context.read()) is not grpc.aio.EOF:
                link.receive(message)
                del message
        finally:
            writing.cancel()
            self._registry.close_link(link)


class _HostsWithTheKey(_Hosts):
    """Reads no message of a caller that has not proved the key, and believes one that has."""

    def __init__(
        self, registry: RankRegistry, certificate: str, key: JobKey, on_refusal: OnRefusal | None
    ) -> None:
        super().__init__(registry, is_remote=True)
        self._certificate, self._key, self._on_refusal = certificate, key, on_refusal

    async def Attach(self, messages: Any, context: Any) -> None:  # type: ignore[override]
        shown = dict(context.invocation_metadata())
        if not self._key.is_proved_by(shown.get(trust.PROOF, ""), trust.CALLER, self._certificate):
            _log.debug("refused %s", context.peer())
            if self._on_refusal and trust.NAMES in shown:
                names, job = (shown.get(name, b"") for name in (trust.NAMES, trust.SLURM_JOB))
                # It calls again as soon as it is refused, and may have been given the key by then.
                helping = self._on_refusal(names.decode("latin-1").split(), job.decode("latin-1"))
                await asyncio.wrap_future(helping)
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, "the caller lacks the key")
        proof = self._key.proof(trust.CONTROLLER, self._certificate)
        await context.send_initial_metadata([(trust.PROOF, proof)])
        await super().Attach(messages, context)


class _Controller(service_pb2_grpc.ControllerServicer):
    def __init__(self, look: Callable[..., Snapshot]) -> None:
        self._look = look

    async def GetSnapshot(self, request: SnapshotRequest, context: Any) -> Snapshot:
        taking = in_background(lambda: self._look(request.depth, set(request.suspects)))
        return await asyncio.wrap_future(taking)


def serve_this_host(
    registry: RankRegistry, folder: str, look: Callable[..., Snapshot] | None = None
) -> bool:
    """Listens on the folder's socket, and gives out snapshots if it can `look`."""

    async def start() -> None:
        _servers.append(server := grpc.aio.server(options=_OPTIONS))
        agent_pb2_grpc.add_HostsServicer_to_server(_Hosts(registry), server)
        if look:
            service_pb2_grpc.add_ControllerServicer_to_server(_Controller(look), server)
        server.add_insecure_port(socket_in(folder))
        await server.start()

    return _has_started(start(), f"in {folder}")


def serve_other_hosts(
    registry: RankRegistry, port: Port, key: JobKey, on_refusal: OnRefusal | None = None
) -> bool:
    """False if the port is taken. This server gives out no snapshot."""

    async def start() -> None:
        shares_port = ("grpc.so_reuseport", int(port.reservation is not None))
        server = grpc.aio.server(options=[*_PORT_OPTIONS, shares_port])
        hosts = _HostsWithTheKey(registry, port.certificate, key, on_refusal)
        agent_pb2_grpc.add_HostsServicer_to_server(hosts, server)
        server.add_secure_port(f"[::]:{port.number}", grpc.ssl_server_credentials([port.pem_pair]))
        _servers.append(server)
        await server.start()

    return _has_started(start(), f"on port {port.number}")


def _has_started(start: Coroutine[Any, Any, None], where: str) -> bool:
    try:
        event_loop.start(start).result()
    except (RuntimeError, OSError) as error:  # gRPC raises the first if it cannot bind
        _log.warning("cannot listen %s: %s", where, error)
        return False
    _log.info("listening %s", where)
    return True
