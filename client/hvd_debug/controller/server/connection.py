"""The controller's connection to one rank of the job under `run`."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future

from hvd_debug_proto.report_pb2 import Horovod, RankReport
from hvd_debug_proto.service_pb2 import Hello, Pace, ReportRequest, SidecarMessage

from ...network import is_this_host
from ..sources import LocalRank, NoAnswer

_NOTICE_LASTS_S = 5.0  # a waiting sidecar repeats it every second


class RankConnection:
    """A rank that is asked through its sidecar's stream or, failing that, read directly.

    `address` is empty for a rank on this host. Such a rank is *proven* to be the job's, since only
    the job's owner can open the Unix socket. A caller from another host only claims to be a rank.
    """

    def __init__(
        self, hello: Hello, address: str, find_here: Callable[[int], LocalRank | None]
    ) -> None:
        self.hello, self.identity, self.address = hello, hello.identity, address
        self.send: Callable[[ReportRequest], object] | None = None
        self.local: LocalRank | None = None
        self.joined_at = time.monotonic()
        # What its latest report said.
        self.idle_s = 0.0
        self.pace = Pace()
        self.is_standing_by = hello.elastic
        self._find_here = find_here
        self._ids = itertools.count(1)
        self._asked: dict[int, Future[RankReport]] = {}
        self._known: dict[int, set[str]] = {}  # by request, for a rank that is not proven
        self._is_silent = False
        self._waiting = (0.0, 0.0)  # an age, and when we were told of it
        self._last: tuple[RankReport, float] | None = None

    @property
    def is_proven(self) -> bool:
        return not self.address

    @property
    def has_ended(self) -> bool:
        if self._last:
            return self._last[0].ending.gone
        return self.local is not None and self.local.rank.wait_for_end(0)

    @property
    def has_left(self) -> bool:
        """It has ended, or there is no way left to see it."""
        return self.has_ended or not (self.is_proven or self.send)

    @property
    def is_direct(self) -> bool:
        return self.local is not None and (self.send is None or self._is_silent)

    @property
    def is_covered(self) -> bool:
        """We have a way to read it, or know that it has ended."""
        return self.send is not None or self.local is not None or self.has_ended

    @property
    def is_silent(self) -> bool:
        return not self.has_ended and self.local is None and (self._is_silent or not self.send)

    @property
    def waiting_s(self) -> float:
        age_s, told_at = self._waiting
        since = time.monotonic() - told_at
        return age_s + since if age_s and since < _NOTICE_LASTS_S and not self.has_ended else 0.0

    def note_waiting(self, age_s: float) -> None:
        self._waiting = (age_s, time.monotonic())

    def connect(self, send: Callable[[ReportRequest], object]) -> None:
        self.disconnect()
        self.send, self._is_silent = send, False

    def disconnect(self) -> None:
        self.send = None
        self._known.clear()
        while self._asked:
            self._answer_without_stream(self._asked.popitem()[1])

    def receive(self, message: SidecarMessage) -> None:
        self._is_silent = False
        body = message.WhichOneof("body")
        if body == "hello":
            self.identity = message.hello.identity
            if self.is_proven:  # it may have been adopted before its sidecar called
                self.hello = message.hello
        elif body == "waiting_s":
            self.note_waiting(message.waiting_s)
        elif body == "pace":
            self.pace = message.pace
        elif body == "last_report":
            self._last = (self._with_own_identity(message.last_report), time.monotonic())
        elif body == "offer":
            self._accept(message.answers, message.offer.keys)
        elif body == "report":
            self._known.pop(message.answers, None)
            if future := self._asked.pop(message.answers, None):
                future.set_result(self._with_own_identity(message.report))
        elif (future := self._asked.get(message.answers)) and not future.running():
            future.set_running_or_notify_cancel()

    def known_parts(self, request_id: int) -> Collection[str]:
        """The parts that its answer to this request may refer to without sending them."""
        return self._known.get(request_id, ())

    def ask(self, request: ReportRequest) -> Future[RankReport]:
        future = self._ask(request)
        future.add_done_callback(self._note_state)
        return future

    def try_another_way(self) -> bool:
        """Switches to direct reads. The sidecar is not waited for again until it speaks."""
        was_direct, self._is_silent = self.is_direct, True
        self._asked.clear()
        if self.local is None and self.is_proven and is_this_host(self.identity.host):
            self.local = self._find_here(self.hello.root_pid)
        return self.is_direct and not was_direct

    def _ask(self, request: ReportRequest) -> Future[RankReport]:
        if self.local and self.is_direct and not (self._last and self.has_ended):
            return self.local.ask(request)
        future: Future[RankReport] = Future()
        if (send := self.send) and not self._is_silent and not self._last:
            numbered = ReportRequest(id=next(self._ids), depth=request.depth)
            if self.is_proven:
                numbered.known_parts.extend(request.known_parts)
            elif request.known_parts:
                # It must offer its hashes first: with ours, it could guess secrets offline.
                numbered.step = ReportRequest.OFFER
                self._known[numbered.id] = set(request.known_parts)
            self._asked[numbered.id] = future
            send(numbered)
        else:
            self._answer_without_stream(future)
        return future

    def _accept(self, request_id: int, offered: Iterable[str]) -> None:
        """Says which offered parts we hold. The rest are forgotten, against a second offer."""
        if request_id in self._known and self.send:
            known = self._known[request_id] = self._known[request_id].intersection(offered)
            self.send(ReportRequest(id=request_id, step=ReportRequest.ACCEPT, known_parts=known))

    def _with_own_identity(self, report: RankReport) -> RankReport:
        """Makes a report from another host speak only for the rank that its sender claimed."""
        if not self.is_proven:
            if self.hello.elastic:  # a reset may have come since its last Hello
                self.identity.rank = report.identity.rank
                self.identity.world_size = report.identity.world_size
            report.identity.CopyFrom(self.identity)
        return report

    def _note_state(self, answer: Future[RankReport]) -> None:
        if answer.exception() is None:
            report = answer.result()
            self.idle_s = math.inf if report.HasField("ending") else report.progress.idle_s
            self.is_standing_by = self.hello.elastic and report.horovod.phase != Horovod.RUNNING

    def _answer_without_stream(self, future: Future[RankReport]) -> None:
        if self._last is None:
            why = "it did not answer in time" if self.send else "its sidecar's connection is gone"
            future.set_exception(NoAnswer(why))
            return
        report, age_s = RankReport(), time.monotonic() - self._last[1]
        report.CopyFrom(self._last[0])
        report.sampled_ago_s += age_s
        if report.HasField("ending"):
            report.ending.age_s += age_s
        future.set_result(report)
