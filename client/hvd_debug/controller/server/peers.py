"""Makes one job of the `run`s on several hosts: one leads, and the others lend it their ranks."""

from __future__ import annotations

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
from ...privacy import redact
from ...run.announce import say
from ..sources import ANSWER_S
from .connection import RankConnection
from .leader_discovery import Meeting, meeting_at
from .registry import RankRegistry, world_size
from .service import serve_other_hosts

_SETTLE_S = 1.5  # for the other sidecars of this host to call
_LONGEST_PAUSE_S = 5.0
_LAST_REPORTS_S = 1.5


class Peers:
    def __init__(
        self, roster: RankRegistry, on_notice: Callable[[ReportRequest], None], is_alone: bool
    ) -> None:
        self.meeting: Meeting | None = None
        self._roster, self._on_notice = roster, on_notice
        self._is_leading = self._has_handed_in = False
        self._is_alone = is_alone
        self._search: Future[None] | None = None
        self._next_search = 0.0
        self._route: Route | None = None
        self._uplinks: dict[RankConnection, Uplink] = {}
        self._closed: set[RankConnection] = set()
        self._waiting: set[RankConnection] = set()

    @property
    def is_following(self) -> bool:
        """The leader watches our ranks. When it is lost, this `run` judges what it can see."""
        return any(uplink.is_connected for uplink in self._uplinks.values())

    @property
    def has_leader(self) -> bool:
        return self._route is not None

    @property
    def advice(self) -> str:
        """For a rank that is missing; empty if this is no job with a `run` on each host."""
        if self.meeting is None:
            return ""
        if self._route:
            return f"The one on {self.meeting.host} sees all the ranks: take the snapshot there."
        return f"They must reach port {self.meeting.port} of {self.meeting.host}."

    def step(self) -> None:
        is_searching = self._search is not None and not self._search.done()
        is_due = time.monotonic() >= self._next_search and not is_searching
        if is_due and not (self._is_leading or self._is_alone or self._route):
            self._search = in_background(self._meet)
        if self._route:
            for member in self._roster.members():
                if member not in self._closed:
                    self._lend(member, self._route)

    def finish(self) -> bool:
        """Hands in the last reports. True if the leader was there to take them."""
        self.step()
        was_following = self.is_following or self._has_handed_in
        deadline = time.monotonic() + _LAST_REPORTS_S
        for member in self._closed if was_following else ():
            self._uplinks[member].wait_until_closed(max(deadline - time.monotonic(), 0))
        return was_following

    def _meet(self) -> None:
        everyone = self._roster.everyone()
        present = [member for member in everyone if not member.has_ended]
        if not present:
            return
        if not all(member.is_proven for member in everyone) or self._roster.is_complete:
            self._next_search = time.monotonic() + _SETTLE_S
            return
        age_s = time.monotonic() - max(member.joined_at for member in present)
        size = world_size(present)
        told = [m.hello.rendezvous for m in present if m.identity.world_size == size]
        if age_s < _SETTLE_S or not any(told):
            return
        self._next_search = time.monotonic() + min(age_s / 8, _LONGEST_PAUSE_S)
        try:
            self.meeting = meeting = meeting_at(max(told), size)
            listener = meeting.open()
        except HvdDebugError as error:
            self._is_alone = True
            say(f"this host's ranks are watched on their own. {error}")
            return
        if listener is None:
            self._route = meeting.join()
            return
        from .tls import reserve

        self._is_leading, port = True, reserve()
        serve_other_hosts(self._roster, port)
        meeting.invite(listener, port.number, port.certificate, lambda: self._roster.is_complete)

    def _lend(self, member: RankConnection, route: Route) -> None:
        if member not in self._uplinks:
            report = partial(_report, member)
            self._uplinks[member] = Uplink(route, member.hello, report, self._on_notice)
        uplink = self._uplinks[member]
        uplink.identify(member.identity)
        if member.has_ended:
            self._closed.add(member)
            self._has_handed_in = uplink.is_connected
            uplink.close(_report(member, ReportRequest(depth=COUNTERS)))
        elif uplink.is_connected and (member.waiting_s or member in self._waiting):
            (self._waiting.add if member.waiting_s else self._waiting.discard)(member)
            uplink.send(SidecarMessage(waiting_s=member.waiting_s))


def _report(member: RankConnection, request: ReportRequest) -> RankReport | None:
    """Cleaned of secrets as for a bundle, since the leader is known only by its address."""
    for _ in range(2):
        answer = member.ask(request)
        if wait([answer], ANSWER_S / 2).done and not answer.exception():
            cleaned = redact(Snapshot(reports=[answer.result()])).snapshot
            cleaned.reports[0].parts.CopyFrom(cleaned.parts)
            return cleaned.reports[0]
        if not member.try_another_way():
            break
    return None
