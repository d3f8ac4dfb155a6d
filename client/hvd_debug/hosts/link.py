"""The controller's end of a link, at whose other end a speaker answers for some ranks."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from concurrent.futures import Future
from copy import deepcopy

from hvd_debug_daemon.rpc.speaker import STATUS_PERIOD_S
from hvd_debug_proto.agent_pb2 import AgentMessage, AgentRequest, News, Relay, Status
from hvd_debug_proto.report_pb2 import Parts
from hvd_debug_proto.snapshot_pb2 import Snapshot

from .sources import ANSWER_S, LATE, NoAnswer

GONE = "its sidecar's connection is gone"
_STATUS_LASTS_S = 3 * STATUS_PERIOD_S


class HostLink:
    """`send` must not block. `on_news` also gets empty news when a silent speaker is back."""

    patience_s = ANSWER_S  # see `Source`

    def __init__(
        self,
        send: Callable[[AgentRequest], object],
        on_news: Callable[[HostLink, News], object],
        is_remote: bool,
    ) -> None:
        self.send, self._on_news, self.is_remote = send, on_news, is_remote
        self.host = self.address = ""
        self.parts = Parts()  # of its ranks' last reports
        self.relay: Relay | None = None
        self.is_silent = False
        self.closed_at: float | None = None
        self._status, self._status_at = Status(), 0.0
        self._ids = itertools.count(1)
        self._asked: dict[int, Future[Snapshot]] = {}

    def status(self) -> Status:
        status, since_s = deepcopy(self._status), time.monotonic() - self._status_at
        is_waiting = status.waiting_s and since_s < _STATUS_LASTS_S
        status.waiting_s = status.waiting_s + since_s if is_waiting else 0.0
        status.is_working = status.is_working and not self.is_silent
        return status

    def receive(self, message: AgentMessage) -> None:
        was_silent, self.is_silent = self.is_silent, False
        body, news = message.WhichOneof("body"), message.news
        if body == "news":
            self.host = news.host or self.host
            self.parts.MergeFrom(news.parts)
            if news.HasField("status"):
                self._status, self._status_at = deepcopy(news.status), time.monotonic()
        elif body == "relay":
            self.relay = message.relay
        elif body == "snapshot":
            if future := self._asked.pop(message.answers, None):
                future.set_result(message.snapshot)
        elif (future := self._asked.get(message.answers)) and not future.running():
            future.set_running_or_notify_cancel()
        if body == "news" or was_silent:
            self._on_news(self, news)

    def ask(self, request: AgentRequest) -> Future[Snapshot]:
        """The future is running once the speaker has acknowledged the request."""
        future: Future[Snapshot] = Future()
        numbered = AgentRequest(id=next(self._ids))
        numbered.MergeFrom(request)
        self._asked[numbered.id] = future
        if self.closed_at is None and not self.is_silent:
            self.send(numbered)
        elif self._asked.pop(numbered.id, None):
            future.set_exception(NoAnswer(LATE if self.closed_at is None else GONE))
        return future

    def give_up(self) -> None:
        """It is not waited for again until it speaks."""
        self.is_silent = True
        self._asked.clear()

    def close(self) -> None:
        self.closed_at = time.monotonic()
        for number in list(self._asked):
            if future := self._asked.pop(number, None):
                future.set_exception(NoAnswer(GONE))
