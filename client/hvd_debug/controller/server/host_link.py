"""The controller's end of a collector's stream, which speaks for all the ranks of a host."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future

from hvd_debug_proto.agent_pb2 import AgentMessage, AgentRequest, News, Relay, Status
from hvd_debug_proto.report_pb2 import Parts
from hvd_debug_proto.service_pb2 import Hello
from hvd_debug_proto.snapshot_pb2 import Absence, Snapshot

from .. import absences
from ..poll import AnySource
from ..sources import HostSource, NoAnswer
from .connection import RankConnection

STATUS_PERIOD_S = 5.0  # a collector repeats the age of a wait this often
_STATUS_LASTS_S = 3 * STATUS_PERIOD_S

_Asked = tuple["Future[Snapshot]", Snapshot, Callable[[Snapshot], Snapshot]]


class HostLink:
    def __init__(
        self,
        send: Callable[[AgentRequest], object],
        admit: Callable[[Hello], RankConnection],
        *,
        has_key: bool,
    ) -> None:
        self.send, self._admit, self.has_key = send, admit, has_key
        self.host = ""
        self.ranks: dict[bytes, RankConnection] = {}  # by `Hello.sender`
        self.parts = Parts()  # of its ranks' last reports
        self.relay: Relay | None = None
        self.is_silent = False
        self.closed_at: float | None = None
        self._status = (Status(), 0.0)
        self._ids = itertools.count(1)
        self._asked: dict[int, _Asked] = {}

    def status(self) -> Status:
        status, since = Status(), time.monotonic() - self._status[1]
        status.CopyFrom(self._status[0])
        is_waiting = status.waiting_s and since < _STATUS_LASTS_S
        status.waiting_s = status.waiting_s + since if is_waiting else 0.0
        status.is_working &= not self.is_silent
        return status

    def receive(self, message: AgentMessage) -> None:
        self.is_silent = False
        body = message.WhichOneof("body")
        if body == "news":
            self._learn(message.news)
        elif body == "relay":
            self.relay = message.relay
        elif asked := self._asked.get(message.answers):
            future, earlier, sift = asked
            if message.more:
                earlier.MergeFrom(message.snapshot)
            elif body == "snapshot":
                self._asked.pop(message.answers, None)
                message.snapshot.MergeFrom(earlier)
                future.set_result(sift(message.snapshot))
            elif not future.running():
                future.set_running_or_notify_cancel()

    def close(self) -> None:
        self.closed_at = time.monotonic()
        self._release(self.ranks)
        while self._asked:
            self._asked.popitem()[1][0].set_exception(NoAnswer("its host's connection is gone"))

    def ask(self, request: AgentRequest, sift: Callable[[Snapshot], Snapshot]) -> Future[Snapshot]:
        future: Future[Snapshot] = Future()
        if self.closed_at is not None:
            future.set_exception(NoAnswer("its host's connection is gone"))
        elif self.is_silent:
            future.set_exception(NoAnswer("it did not answer in time"))
        else:
            numbered = AgentRequest(id=next(self._ids))
            numbered.MergeFrom(request)
            if not self.has_key:  # with other ranks' hashes, a stranger could guess secrets offline
                numbered.ClearField("known_parts")
            self._asked[numbered.id] = (future, Snapshot(), sift)
            self.send(numbered)
        return future

    def give_up(self) -> None:
        """It is not waited for again until it speaks."""
        self.is_silent = True
        self._asked.clear()

    def _learn(self, news: News) -> None:
        self.host = news.host or self.host
        for hello in news.hellos:
            own = Hello.FromString(hello.SerializeToString())  # or it keeps all of `news` alive
            connection = self.ranks[own.sender] = self._admit(own)
            connection.identity, connection.has_key = own.identity, self.has_key
            connection.carrier, connection.is_carried = self, True
        self.parts.MergeFrom(news.parts)
        for last in news.last_reports:
            if last.sender in self.ranks:
                self.ranks[last.sender].note_last_report(last.report)
        self._release(news.lost)
        if news.HasField("status"):
            self._status = (news.status, time.monotonic())

    def _release(self, senders: Iterable[bytes]) -> None:
        for sender in senders:
            if (connection := self.ranks.get(sender)) and connection.carrier is self:
                connection.is_carried = False


def sources_of(ranks: Sequence[RankConnection]) -> list[AnySource]:
    """One source for the living ranks of each collector, and one for those that have ended."""
    sources: list[AnySource] = []
    carried: dict[tuple[HostLink, bool], list[RankConnection]] = {}
    for rank in ranks:
        if isinstance(rank.carrier, HostLink):
            carried.setdefault((rank.carrier, rank.has_last_report), []).append(rank)
        else:
            sources.append(rank)
    for (link, has_ended), members in carried.items():
        sources.append((_EndedRanks if has_ended else _LivingRanks)(link, members))
    return sources


class _LivingRanks(HostSource):
    def __init__(self, link: HostLink, ranks: list[RankConnection]) -> None:
        self._link, self._ranks, self.size = link, ranks, len(ranks)

    def ask(self, request: AgentRequest) -> Future[Snapshot]:
        return self._link.ask(request, self._sift)

    def try_another_way(self) -> bool:
        self._link.give_up()
        return False

    def absences(self, why: str) -> Iterator[Absence]:
        host = self._link.host
        for rank in self._ranks:
            is_behind = self._link.relay is not None and rank.identity.host != host
            yield absences.silent(rank.identity, why, relay=host * is_behind)

    def _sift(self, answer: Snapshot) -> Snapshot:
        """Keeps the reports of these ranks alone, and accounts for each of them."""
        unseen = {rank.identity.rank: rank for rank in self._ranks}
        by_number = dict(unseen)
        is_elastic = self._ranks[0].hello.elastic  # a reset may have come since its last Hello
        strays = []
        for index, report in enumerate(answer.reports):
            rank = by_number.get(report.identity.rank)
            unseen.pop(report.identity.rank, None)
            if rank and (is_elastic or not self._link.has_key):
                rank.note_report(rank.with_own_identity(report))
            if not rank and (report.ending.gone or not is_elastic):
                strays.append(index)
        for index in reversed(strays):
            del answer.reports[index]
        told = {one.rank: one for one in answer.absences if one.rank in unseen}
        why = "its sidecar's connection is gone"
        missing = [told.get(n) or absences.silent(rank.identity, why) for n, rank in unseen.items()]
        kept = Snapshot(absences=missing)
        del answer.absences[:]
        answer.absences.extend(kept.absences)
        return answer


class _EndedRanks(HostSource):
    def __init__(self, link: HostLink, ranks: list[RankConnection]) -> None:
        self._link, self._ranks, self.size = link, ranks, len(ranks)

    def ask(self, request: AgentRequest) -> Future[Snapshot]:
        future: Future[Snapshot] = Future()
        reports = [rank.last_report() for rank in self._ranks]
        future.set_result(Snapshot(reports=reports, parts=self._link.parts))
        return future

    def absences(self, why: str) -> tuple[Absence, ...]:
        return ()
