"""The controller's record of one rank of the job under `run`, and its stream if it has its own."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol

from hvd_debug_proto.agent_pb2 import Status
from hvd_debug_proto.report_pb2 import Horovod, RankReport
from hvd_debug_proto.service_pb2 import Hello, Pace, ReportRequest, SidecarMessage

from ...network import is_this_host
from ..sources import LocalRank, NoAnswer

_NOTICE_LASTS_S = 5.0  # a waiting sidecar repeats it every second
_NO_PACE = Pace()


class Carrier(Protocol):
    """The link of the collector that speaks for a rank."""

    is_silent: bool


class RankConnection:
    """A rank that is asked through its sidecar's stream, through a collector, or directly.

    `address` is empty for a rank on this host. Such a rank is *proven* to be the job's, since only
    the job's owner can open the Unix socket.
    """

    def __init__(
        self, hello: Hello, address: str, find_here: Callable[[int], LocalRank | None]
    ) -> None:
        self.hello, self.identity, self.address = hello, hello.identity, address
        self.is_proven = not address
        self.has_key = False
        self.send: Callable[[ReportRequest], object] | None = None
        self.carrier: Carrier | None = None  # the latest, even if it is gone
        self.is_carried = False
        self.local: LocalRank | None = None
        self.joined_at = time.monotonic()
        self.pace = _NO_PACE
        # What its latest report said.
        self.idle_s = 0.0
        self.is_standing_by = hello.elastic
        self._find_here = find_here
        self._ids = itertools.count(1)
        self._asked: dict[int, Future[RankReport]] = {}
        self._is_silent = False
        self._waiting = (0.0, 0.0)  # an age, and when we were told of it
        self._last: tuple[RankReport, float] | None = None

    @property
    def has_ended(self) -> bool:
        if self._last:
            return self._last[0].ending.gone
        return self.local is not None and self.local.rank.wait_for_end(0)

    @property
    def has_last_report(self) -> bool:
        return self._last is not None

    @property
    def is_connected(self) -> bool:
        return self.is_carried or self.send is not None

    @property
    def has_left(self) -> bool:
        """It has ended, or there is no way left to see it."""
        return not (self.is_proven or self.is_connected) or self.has_ended

    @property
    def is_direct(self) -> bool:
        return self.local is not None and (self.send is None or self._is_silent)

    @property
    def is_covered(self) -> bool:
        """We have a way to read it, or know that it has ended."""
        return self.is_connected or self.local is not None or self.has_ended

    @property
    def is_silent(self) -> bool:
        is_mute = self.carrier.is_silent if self.carrier else self._is_silent
        return not self.has_ended and self.local is None and (is_mute or not self.is_connected)

    def status(self) -> Status:
        age_s, told_at = self._waiting
        since, pace, is_live = time.monotonic() - told_at, self.pace, not self.has_ended
        share = pace.waiting if is_live and pace.HasField("waiting") else None
        return Status(
            waiting_s=age_s + since if age_s and since < _NOTICE_LASTS_S and is_live else 0.0,
            least_waiting=share,
            most_waiting=share,
            operations=pace.operations,
            is_working=pace.is_working and is_live and not self.is_silent,
        )

    def note_waiting(self, age_s: float) -> None:
        self._waiting = (age_s, time.monotonic())

    def note_last_report(self, report: RankReport) -> None:
        self._last = (self.with_own_identity(report), time.monotonic())

    def note_report(self, report: RankReport) -> None:
        self.idle_s = math.inf if report.HasField("ending") else report.progress.idle_s
        self.is_standing_by = self.hello.elastic and report.horovod.phase != Horovod.RUNNING

    def last_report(self) -> RankReport:
        """A copy, with its ages as of now."""
        assert self._last
        report, age_s = RankReport(), time.monotonic() - self._last[1]
        report.CopyFrom(self._last[0])
        report.sampled_ago_s += age_s
        if report.HasField("ending"):
            report.ending.age_s += age_s
        if report.HasField("history"):
            report.history.age_s += age_s
        return report

    def connect(self, send: Callable[[ReportRequest], object]) -> None:
        self.disconnect()
        self.send, self._is_silent, self.carrier, self.is_carried = send, False, None, False

    def disconnect(self) -> None:
        self.send = None
        while self._asked:
            self._answer_without_stream(self._asked.popitem()[1])

    def receive(self, message: SidecarMessage) -> None:
        self._is_silent = False
        body = message.WhichOneof("body")
        if body == "hello":
            self.identity = message.hello.identity
            if self.is_proven:  # it may have been adopted before its sidecar called
                message.hello.sender = self.hello.sender
                self.hello = message.hello
        elif body == "waiting_s":
            self.note_waiting(message.waiting_s)
        elif body == "pace":
            self.pace = message.pace
        elif body == "last_report":
            self.note_last_report(message.last_report)
        elif body == "report":
            if future := self._asked.pop(message.answers, None):
                future.set_result(self.with_own_identity(message.report))
        elif (future := self._asked.get(message.answers)) and not future.running():
            future.set_running_or_notify_cancel()

    def ask(self, request: ReportRequest) -> Future[RankReport]:
        future = self._ask(request)
        future.add_done_callback(self._note_answer)
        return future

    def try_another_way(self) -> bool:
        """Switches to direct reads. The sidecar is not waited for again until it speaks."""
        was_direct, self._is_silent = self.is_direct, True
        self._asked.clear()
        if self.local is None and self.is_proven and is_this_host(self.identity.host):
            self.local = self._find_here(self.hello.root_pid)
        return self.is_direct and not was_direct

    def with_own_identity(self, report: RankReport) -> RankReport:
        """Makes a report from another host speak only for the rank that its sender claimed."""
        if not self.is_proven:
            if self.hello.elastic:  # a reset may have come since its last Hello
                self.identity.rank = report.identity.rank
                self.identity.world_size = report.identity.world_size
            report.identity.CopyFrom(self.identity)
        return report

    def _ask(self, request: ReportRequest) -> Future[RankReport]:
        if self.local and self.is_direct and not (self._last and self.has_ended):
            return self.local.ask(request)
        future: Future[RankReport] = Future()
        if (send := self.send) and not self._is_silent and not self._last:
            # With the hashes of other ranks' parts, a stranger could guess secrets offline.
            known = request.known_parts if self.is_proven or self.has_key else ()
            numbered = ReportRequest(id=next(self._ids), depth=request.depth, known_parts=known)
            self._asked[numbered.id] = future
            send(numbered)
        else:
            self._answer_without_stream(future)
        return future

    def _note_answer(self, answer: Future[RankReport]) -> None:
        if answer.exception() is None:
            self.note_report(answer.result())

    def _answer_without_stream(self, future: Future[RankReport]) -> None:
        if self._last:
            future.set_result(self.last_report())
        else:
            why = "it did not answer in time" if self.send else "its sidecar's connection is gone"
            future.set_exception(NoAnswer(why))
