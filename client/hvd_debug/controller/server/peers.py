"""Joins the `run`s of several hosts into one job: one leads, the others forward their ranks."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial

from hvd_debug_daemon.background import in_background
from hvd_debug_daemon.rpc.channels import Route
from hvd_debug_daemon.sidecar.uplink import Uplink
from hvd_debug_proto.report_pb2 import RankReport
from hvd_debug_proto.service_pb2 import COUNTERS, ReportRequest, SidecarMessage
from hvd_debug_proto.snapshot_pb2 import Snapshot

from ...errors import HvdDebugError
from ...messages import say
from ...privacy import redact
from ..sources import ANSWER_S
from .connection import RankConnection
from .leader_discovery import LeaderEndpoint, leader_endpoint
from .registry import RankRegistry, world_size
from .service import serve_other_hosts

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
        self._is_leading = self._has_sent_last_report = False
        self._is_alone = is_alone
        self._search: Future[None] | None = None
        self._next_search = 0.0
        self._route: Route | None = None
        self._uplinks: dict[RankConnection, Uplink] = {}
        self._closed: set[RankConnection] = set()
        self._waiting: set[RankConnection] = set()

    @property
    def is_following(self) -> bool:
        """True while the leader watches our ranks. Without it, this `run` judges them itself."""
        return any(uplink.is_connected for uplink in self._uplinks.values())

    @property
    def has_leader(self) -> bool:
        return self._route is not None

    @property
    def advice(self) -> str:
        """Advice about a missing rank. Empty unless the job has a `run` on each host."""
        if self.endpoint is None:
            return ""
        if self._route:
            return f"The one on {self.endpoint.host} sees all the ranks: take the snapshot there."
        return f"They must reach port {self.endpoint.port} of {self.endpoint.host}."

    def step(self) -> None:
        is_searching = self._search is not None and not self._search.done()
        is_due = time.monotonic() >= self._next_search and not is_searching
        if is_due and not (self._is_leading or self._is_alone or self._route):
            self._search = in_background(self._find_leader)
        if self._route:
            for connection in self._registry.ranks():
                if connection not in self._closed:
                    self._forward(connection, self._route)

    def finish(self) -> bool:
        """Sends the last reports. True if the leader was there to take them."""
        self.step()
        was_following = self.is_following or self._has_sent_last_report
        deadline = time.monotonic() + _LAST_REPORTS_S
        for connection in self._closed if was_following else ():
            self._uplinks[connection].wait_until_closed(max(deadline - time.monotonic(), 0))
        return was_following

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
            self._route = endpoint.join()
            _log.debug("leader on %s found: %s", endpoint.host, bool(self._route))
            return
        from .tls import reserve

        self._is_leading, port = True, reserve()
        serve_other_hosts(self._registry, port)
        _log.info("leading the other hosts, which call port %d", endpoint.port)
        endpoint.serve(listener, port.number, port.certificate, lambda: self._registry.is_complete)

    def _forward(self, connection: RankConnection, route: Route) -> None:
        if connection not in self._uplinks:
            report = partial(_report, connection)
            self._uplinks[connection] = Uplink(route, connection.hello, report, self._on_notice)
        uplink = self._uplinks[connection]
        uplink.identify(connection.identity)
        if connection.has_ended:
            self._closed.add(connection)
            self._has_sent_last_report = uplink.is_connected
            uplink.close(_report(connection, ReportRequest(depth=COUNTERS)))
        elif uplink.is_connected and (connection.waiting_s or connection in self._waiting):
            (self._waiting.add if connection.waiting_s else self._waiting.discard)(connection)
            uplink.send(SidecarMessage(waiting_s=connection.waiting_s))


def _report(connection: RankConnection, request: ReportRequest) -> RankReport | None:
    """The rank's report, redacted as for a bundle: the leader is known only by its address."""
    for _ in range(2):
        answer = connection.ask(request)
        if wait([answer], ANSWER_S / 2).done and not answer.exception():
            cleaned = redact(Snapshot(reports=[answer.result()])).snapshot
            cleaned.reports[0].parts.CopyFrom(cleaned.parts)
            return cleaned.reports[0]
        if not connection.try_another_way():
            break
    return None
