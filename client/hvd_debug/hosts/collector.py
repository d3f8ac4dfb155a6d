"""Speaks for all the ranks in a registry: on another host, as a relay, or for a `run` that follows.

On another host that is a process of its own. The sidecars start it, and start another if it dies.
They hold all the evidence, so none is lost.
"""

from __future__ import annotations

import asyncio
import logging
import math
import os
import shutil
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from hvd_debug_daemon.background import in_background
from hvd_debug_daemon.inrank import variables
from hvd_debug_daemon.rpc import event_loop
from hvd_debug_daemon.rpc.speaker import Speaker
from hvd_debug_daemon.rpc.stream import LastingStream, Route, Stream
from hvd_debug_daemon.sidecar import cleanup
from hvd_debug_proto.agent_pb2 import AgentMessage, AgentRequest, Notice, Relay, Status
from hvd_debug_proto.snapshot_pb2 import Snapshot

from ..privacy import for_another_host
from . import handover, trust
from .dial import Caller
from .gather import gather
from .registry import KnownRank, RankRegistry
from .server import serve_other_hosts, serve_this_host

_log = logging.getLogger(__name__)

_STEP_S = 0.5
_FIRST_CALL_S = 10.0
_SEARCH_S = 8.0
_LINGER_S = 3.0
_LAST_REPORTS_S = 3.0
_SETTLE_S = 0.02  # ranks start and end together, and one message can tell of them all
_RELAY_S = 10.0


class Collector(Speaker):
    """`route` leads to the job's controller, and `caller` holds the key that it has accepted."""

    def __init__(
        self,
        registry: RankRegistry,
        caller: Caller,
        route: Route,
        on_notice: Callable[[Notice], object],
        first: Stream | None = None,
    ) -> None:
        super().__init__()
        self._registry, self._caller, self._on_notice = registry, caller, on_notice
        self._own_port: Relay | None = None
        self.stream = LastingStream(self, route, first)
        in_background(self._keep_telling)

    def members(self) -> list[KnownRank]:
        return self._registry.everyone()

    def status(self) -> Status:
        return self._registry.status()

    def clean(self, snapshot: Snapshot) -> Snapshot:
        return for_another_host(snapshot, self.salt)

    def look(self, request: AgentRequest) -> Snapshot:
        self._registry.wait_for_takeover()
        return gather(self._registry.sources(self._registry.ranks()), request, self.clean)

    def obey(self, order: AgentRequest) -> None:
        if order.HasField("welcome"):
            self._registry.salt = order.welcome  # for the hosts that may come to call us
            if self._own_port:
                self.send(AgentMessage(relay=self._own_port))
        elif order.HasField("notice"):
            self._on_notice(order.notice)
        elif order.HasField("become_relay"):
            in_background(self._become_relay)
        elif order.HasField("move_to"):
            event_loop.start(self._move_to(order.move_to))

    def _become_relay(self) -> None:
        from .tls import reserve  # slow to load

        assert self._caller.key
        if serve_other_hosts(self._registry, port := reserve(), self._caller.key):
            self._own_port = Relay(addresses=port.addresses(), certificate=port.certificate)
            self.send(AgentMessage(relay=self._own_port))

    async def _move_to(self, relay: Relay) -> None:
        """Stays until the relay has answered, as a firewall may lie between the two."""
        with suppress(asyncio.TimeoutError):
            dialling = self._caller.dial(relay.addresses, relay.certificate)
            if stream := await asyncio.wait_for(dialling, _RELAY_S):
                self.stream.switch_to(stream)

    def _keep_telling(self) -> None:
        while True:
            if self._registry.changed.wait(1.0):
                time.sleep(_SETTLE_S)
                self._registry.changed.clear()
            try:
                self.tell()
            except Exception:  # noqa: BLE001
                _log.exception("cannot tell of this host's ranks")


def collect(folder: str) -> None:
    """Returns once every rank that it speaks for has ended or cannot be read."""
    cleanup.hold(folder)
    registry, started_at = RankRegistry(os.environ.get(variables.JOB, "")), time.monotonic()
    leave_at: list[float] = []
    for number in (signal.SIGTERM, signal.SIGHUP):  # a scheduler signals the ranks too
        signal.signal(number, lambda *_: leave_at.append(time.monotonic() + _LINGER_S))

    addresses, certificate = os.environ[variables.ADDRESSES], os.environ[variables.CERTIFICATE]
    caller = Caller(lambda: handover.handed(folder, registry.job_id) or trust.job_key(certificate))
    route = partial(caller.dial, addresses.split(","), certificate)
    is_serving = serve_this_host(registry, folder)
    collector = Collector(registry, caller, route, partial(registry.notify, here_too=True))
    search_at, searched_for = started_at + _SEARCH_S, 0
    while is_serving and (now := time.monotonic()) < min(leave_at, default=math.inf):
        ranks = registry.everyone()
        is_needed = not all(rank.is_lost for rank in ranks)
        # Once for ranks that never get a sidecar, and again whenever one loses its sidecar.
        lost = sum(rank.is_lost and not rank.has_ended for rank in ranks)
        if now >= search_at or lost > searched_for:
            registry.adopt_local_ranks()
            search_at = math.inf if now >= search_at else search_at
        elif not is_needed and (ranks or now - started_at > _FIRST_CALL_S):
            break
        searched_for = lost
        time.sleep(_STEP_S)
    _log.info("no rank is left to speak for")
    shutil.rmtree(folder, ignore_errors=True)
    collector.stream.close(_LAST_REPORTS_S)
