"""The far end of a link. It tells the controller of its ranks, and answers for them."""

from __future__ import annotations

import logging
import math
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import NamedTuple

from hvd_debug_proto import parts
from hvd_debug_proto.agent_pb2 import AgentMessage, AgentRequest, News, Status
from hvd_debug_proto.report_pb2 import Parts, RankReport
from hvd_debug_proto.service_pb2 import Hello
from hvd_debug_proto.snapshot_pb2 import Snapshot

from ..background import in_background

_log = logging.getLogger(__name__)

STATUS_PERIOD_S = 5.0  # how often the age of a wait is repeated

Send = Callable[["AgentMessage | None"], object]  # from any thread; None closes the link


class LastReport(NamedTuple):
    report: RankReport
    parts: Parts  # shared with the other last reports that came on the same link
    received_at: float

    def as_of_now(self) -> RankReport:
        report, age_s = deepcopy(self.report), time.monotonic() - self.received_at
        report.sampled_ago_s += age_s
        if report.HasField("ending"):
            report.ending.age_s += age_s
        if report.HasField("history"):
            report.history.age_s += age_s
        return report


def add_last_reports(snapshot: Snapshot, ended: Sequence[LastReport]) -> None:
    snapshot.reports.extend(last.as_of_now() for last in ended)
    for shared in {id(last.parts): last.parts for last in ended}.values():
        snapshot.parts.MergeFrom(shared)


@dataclass(eq=False)
class Member:
    """A rank that is spoken for. To change its `hello`, replace it."""

    hello: Hello
    last: LastReport | None = None
    is_lost: bool = False  # it can no longer be asked


@dataclass
class _Told:
    """What one link has carried."""

    send: Send
    members: dict[Member, tuple[Hello, LastReport | None]] = field(default_factory=dict)
    parts: set[str] = field(default_factory=set)
    status: Status = field(default_factory=Status)
    status_at: float = -math.inf
    is_closed: bool = False


class Speaker(ABC):
    """Says nothing until it is welcomed, and then tells each new link everything afresh."""

    def __init__(self) -> None:
        self.is_linked = False
        self.salt = ""
        self._told = _Told(lambda _: None)
        self._is_closing = False
        self._lock = threading.Lock()

    @abstractmethod
    def look(self, request: AgentRequest) -> Snapshot:
        """The reports of our ranks. Called on a thread of its own."""

    def members(self) -> Iterable[Member]:
        return ()

    def status(self) -> Status:
        return Status()

    def obey(self, order: AgentRequest) -> None:  # noqa: B027
        """Carries out an order, without blocking."""

    def clean(self, snapshot: Snapshot) -> Snapshot:
        """Takes out of the last reports whatever must not pass on this link."""
        return snapshot

    def connect(self, send: Send) -> None:
        self._told = _Told(send)

    def disconnect(self) -> None:
        self.is_linked = False

    def send(self, message: AgentMessage) -> None:
        self._told.send(message)

    def receive(self, request: AgentRequest) -> None:
        if request.HasField("welcome"):
            self.salt, self.is_linked = request.welcome, True
            in_background(self.tell)
        if request.HasField("order"):
            self.obey(request)
        else:
            send = self._told.send
            send(AgentMessage(answers=request.id))  # so that a busy host is not taken for dead
            in_background(lambda: self._answer(request, send))

    def close(self) -> None:
        self._is_closing = True
        self.tell()

    def tell(self) -> None:
        """Sends whatever has changed since the last call."""
        with self._lock:
            told, is_closing = self._told, self._is_closing
            if not self.is_linked or told.is_closed:
                return
            news = self._news_of_members(told)
            if status := self._status_if_due(told):
                news.status.CopyFrom(status)
            if news.ListFields():
                news.host = os.uname().nodename
                told.send(AgentMessage(news=news))
            if is_closing:
                told.is_closed = True
                told.send(None)

    def _answer(self, request: AgentRequest, send: Send) -> None:
        try:
            snapshot = self.look(request)
        except Exception:  # noqa: BLE001
            _log.exception("cannot look at our ranks")
            snapshot = Snapshot()
        send(AgentMessage(snapshot=snapshot, answers=request.id))

    def _news_of_members(self, told: _Told) -> News:
        known = {
            one: (one.hello, one.last) for one in self.members() if one.last or not one.is_lost
        }
        changed = [state for one, state in known.items() if state != told.members.get(one)]
        news = News(
            hellos=[hello for hello, _ in changed],
            lost=[one.hello.sender for one in told.members if one not in known],
        )
        if ended := [(hello.sender, last) for hello, last in changed if last]:
            snapshot = Snapshot()
            add_last_reports(snapshot, [last for _, last in ended])
            snapshot = self.clean(snapshot)
            for (sender, _), report in zip(ended, snapshot.reports):
                news.last_reports.add(sender=sender, report=report)
            parts.leave_out(snapshot.parts, told.parts)
            news.parts.CopyFrom(snapshot.parts)
            told.parts.update(parts.keys(news.parts))
        told.members = known
        return news

    def _status_if_due(self, told: _Told) -> Status | None:
        """The controller lets a wait age by itself, so only a start, an end or a jump is urgent."""
        status, since_s = self.status(), time.monotonic() - told.status_at
        expected_s = told.status.waiting_s + since_s if told.status.waiting_s else 0.0
        has_jumped = abs(status.waiting_s - expected_s) >= min(1.0, expected_s or 0.1)
        is_routine = since_s >= STATUS_PERIOD_S and (status.waiting_s or status != told.status)
        if not (has_jumped or is_routine):
            return None
        told.status, told.status_at = status, time.monotonic()
        return status
