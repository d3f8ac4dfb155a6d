"""Joins the `run`s of several hosts into one job: one leads, the others forward their ranks."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from hvd_debug_daemon.background import in_background
from hvd_debug_daemon.rpc.channels import Route
from hvd_debug_proto.service_pb2 import ReportRequest

from ...errors import HvdDebugError
from ...messages import say
from ...privacy import redact
from .host_uplink import HostUplink
from .leader_discovery import LeaderEndpoint, leader_endpoint
from .registry import RankRegistry, world_size
from .service import open_relay_port, serve_other_hosts

_log = logging.getLogger(__name__)

_SETTLE_S = 1.5  # for the other sidecars of this host to call
_LONGEST_PAUSE_S = 5.0
_LAST_REPORTS_S = 1.5


class Peers:
    def __init__(
        self, registry: RankRegistry, on_notice: Callable[[ReportRequest], None], is_alone: bool
    ) -> None:
        self.endpoint: LeaderEndpoint | None = None
        self._registry, self._on_notice = registry, on_notice
        self._is_leading = self._was_following = False
        self._is_alone = is_alone
        self._search: Future[None] | None = None
        self._next_search = 0.0
        self._uplink: HostUplink | None = None

    @property
    def is_following(self) -> bool:
        """True while the leader watches our ranks. Without it, this `run` judges them itself."""
        return self._uplink is not None and self._uplink.is_connected

    @property
    def has_leader(self) -> bool:
        return self._uplink is not None

    @property
    def advice(self) -> str:
        """Advice about a missing rank. Empty unless the job has a `run` on each host."""
        if self.endpoint is None:
            return ""
        if self._uplink:
            return f"The one on {self.endpoint.host} sees all the ranks: take the snapshot there."
        return f"They must reach port {self.endpoint.port} of {self.endpoint.host}."

    def step(self) -> None:
        is_searching = self._search is not None and not self._search.done()
        is_due = time.monotonic() >= self._next_search and not is_searching
        if is_due and not (self._is_leading or self._is_alone or self._uplink):
            self._search = in_background(self._find_leader)

    def finish(self) -> bool:
        """Sends the last reports. True if the leader was there to take them."""
        if self._uplink and self.is_following:
            self._was_following = True
            self._uplink.close(_LAST_REPORTS_S)
        return self._was_following

    def _find_leader(self) -> None:
        connections = self._registry.connections()
        present = [connection for connection in connections if not connection.has_ended]
        if not present:
            return
        if (
            not all(connection.is_proven for connection in connections)
            or self._registry.is_complete
        ):
            self._next_search = time.monotonic() + _SETTLE_S
            return
        age_s = time.monotonic() - max(connection.joined_at for connection in present)
        size = world_size(present)
        told = [m.hello.rendezvous for m in present if m.identity.world_size == size]
        if age_s < _SETTLE_S or not any(told):
            return
        self._next_search = time.monotonic() + min(age_s / 8, _LONGEST_PAUSE_S)
        try:
            self.endpoint = endpoint = leader_endpoint(max(told), size)
            listener = endpoint.listen()
        except HvdDebugError as error:
            self._is_alone = True
            say(f"this host's ranks are watched on their own. {error}")
            return
        if listener is None:
            if route := endpoint.join():
                _log.info("following the leader on %s", endpoint.host)
                self._follow(route)
            return
        from .tls import reserve

        self._is_leading, port = True, reserve()
        serve_other_hosts(self._registry, port)
        _log.info("leading the other hosts, which call port %d", endpoint.port)
        endpoint.serve(listener, port.number, port.certificate, lambda: self._registry.is_complete)

    def _follow(self, route: Route) -> None:
        """Reports are redacted as for a bundle: the leader is known only by its address."""

        def on_notice(notice: ReportRequest) -> None:
            self._registry.notify(notice, here_too=False)
            self._on_notice(notice)

        open_port = partial(open_relay_port, self._registry)
        self._uplink = HostUplink(
            self._registry, route, on_notice, open_port, lambda seen: redact(seen).snapshot
        )
