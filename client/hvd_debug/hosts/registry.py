"""The ranks that a controller has been told of, and the link through which each is asked."""

from __future__ import annotations

import logging
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from copy import deepcopy

from hvd_debug_daemon.background import in_background
from hvd_debug_daemon.rpc import event_loop
from hvd_debug_daemon.rpc.speaker import LastReport, Member, add_last_reports
from hvd_debug_daemon.sidecar.watch import RankSpeaker, depth_for, sender_of
from hvd_debug_proto.agent_pb2 import AgentRequest, News, Notice, Status
from hvd_debug_proto.report_pb2 import RankReport
from hvd_debug_proto.service_pb2 import IDENTITY, Hello
from hvd_debug_proto.snapshot_pb2 import Absence, Snapshot

from ..discovery import RankProcess, find_jobs
from .link import GONE, HostLink
from .sources import DIRECT_S, Source, open_rank, silent

_log = logging.getLogger(__name__)

_MOST_LEFT = 2048  # sequential launches and restarts leave many, and the oldest matter least
_TAKEOVER_S = 5.0


class KnownRank(Member):
    """It is lost once it has ended, or its link has closed or let it go."""

    def __init__(self, hello: Hello, link: HostLink) -> None:
        super().__init__(hello)
        self.link, self.has_ended = link, False
        self.number, self.world_size = hello.identity.rank, hello.identity.world_size

    @property
    def is_silent(self) -> bool:
        return not self.has_ended and (self.is_lost or self.link.is_silent)


class _DirectLink(HostLink):
    """To a speaker in this very process, for a rank whose sidecar is missing or silent."""

    patience_s = DIRECT_S


class RankRegistry:
    def __init__(
        self, job_id: str, find_local_ranks: Callable[[], Iterable[RankProcess]] | None = None
    ) -> None:
        self.job_id, self.salt = job_id, secrets.token_hex(8)
        self._find_local_ranks = find_local_ranks or self._ranks_with_our_id
        self.changed = threading.Event()  # set on any news
        self.joined_at = time.monotonic()  # when the latest rank did
        self._lock = threading.Lock()
        self._ranks: dict[bytes, KnownRank] = {}  # by `Hello.sender`
        self._links: dict[HostLink, set[KnownRank]] = {}  # with every rank that each has claimed
        self._past_operations = 0
        self._prune_at = _MOST_LEFT

    def add_link(self, link: HostLink) -> None:
        with self._lock:
            self._links[link] = set()
        link.send(AgentRequest(welcome=self.salt))

    def close_link(self, link: HostLink) -> None:
        with self._lock:
            claimed = self._links.pop(link)
            for rank in claimed:
                rank.is_lost = rank.is_lost or rank.link is link
            if all(rank.has_ended for rank in claimed):  # or else another link counts them again
                self._past_operations += link.status().operations
        link.close()
        self.changed.set()

    def learn(self, link: HostLink, news: News) -> None:
        with self._lock:
            if not (link.is_remote or isinstance(link, _DirectLink)):
                for rank in self._links[link]:  # a sidecar that speaks again takes its rank back
                    rank.link = link
            for hello in news.hellos:
                self._claim(link, deepcopy(hello))  # or it would keep all of `news` alive
            for last in news.last_reports:
                if not (rank := self._ranks[last.sender]).has_ended:
                    rank.last = LastReport(last.report, link.parts, time.monotonic())
                    rank.has_ended, rank.is_lost = last.report.ending.gone, True
            for sender in news.lost:
                if sender in self._ranks and self._ranks[sender].link is link:
                    self._ranks[sender].is_lost = True
            if len(self._ranks) > self._prune_at:
                self._forget_oldest()
        self.changed.set()

    def links(self) -> list[HostLink]:
        with self._lock:
            return list(self._links)

    def status(self) -> Status:
        """That of all ranks together. Its cost grows with the links, and not with their ranks."""
        each = [link.status() for link in self.links()]
        paced = [one for one in each if one.HasField("most_waiting")]
        return Status(
            waiting_s=max((one.waiting_s for one in each), default=0.0),
            least_waiting=min((one.least_waiting for one in paced), default=None),
            most_waiting=max((one.most_waiting for one in paced), default=None),
            operations=(self._past_operations + sum(one.operations for one in each)) % 2**64,
            is_working=any(one.is_working for one in each),
        )

    def notify(self, notice: Notice, *, here_too: bool) -> bool:
        """Sends a notice to the other hosts. Returns whether anyone was sent it."""
        links = [link for link in self.links() if here_too or link.is_remote]
        for link in links:
            link.send(AgentRequest(notice=notice))
        return bool(links)

    def wait_for_takeover(self) -> None:
        """Gives the ranks of a collector that has just gone a moment to be heard of again."""
        for rank in self.everyone():
            if rank.link.is_remote and (closed_at := rank.link.closed_at):
                while rank.is_silent and time.monotonic() < closed_at + _TAKEOVER_S:
                    time.sleep(0.05)

    def everyone(self) -> list[KnownRank]:
        """Oldest first, whether or not they fit the job."""
        with self._lock:
            return list(self._ranks.values())

    def ranks(self) -> list[KnownRank]:
        """The job's ranks now. One that is lost is replaced by its restarted successor."""
        everyone = self.everyone()
        size = world_size([rank for rank in everyone if not rank.is_lost])
        if size and not is_elastic(everyone):  # an unknown launcher's own task gives another size
            everyone = [rank for rank in everyone if rank.world_size in (0, size)]
        present = [rank for rank in everyone if not rank.is_lost]
        taken = {rank.number for rank in present}
        lost = {
            rank.number: rank
            for rank in everyone
            if rank.number not in taken and not (rank.world_size and 0 < size <= rank.number)
        }
        return present + list(lost.values())

    def sources(self, ranks: Sequence[KnownRank]) -> list[Source]:
        by_link: dict[HostLink, list[KnownRank]] = {}
        for rank in ranks:
            by_link.setdefault(rank.link, []).append(rank)
        return [_LinkedRanks(self, link, some) for link, some in by_link.items()]

    def adopt_local_ranks(self) -> None:
        """Reads the local ranks whose sidecar is silent, dead or absent, as under `python -I`."""
        for process in self._find_local_ranks():
            known = self._ranks.get(sender_of(socket.gethostname(), process.root, process.started))
            is_being_read = known and isinstance(known.link, _DirectLink) and not known.is_lost
            if known is None or (known.is_silent and not is_being_read):
                _log.info("rank %d has no sidecar that answers, and is read directly", process.rank)
                self._read_directly(process)

    def _ranks_with_our_id(self) -> list[RankProcess]:
        return [rank for job in find_jobs() if job.id == self.job_id for rank in job.ranks]

    def _read_directly(self, process: RankProcess) -> None:
        rank = open_rank(process, self.job_id, event_loop.get())
        speaker = RankSpeaker(rank, process.started, process.environment)
        link = _DirectLink(speaker.receive, self.learn, is_remote=False)
        speaker.connect(lambda said: self.close_link(link) if said is None else link.receive(said))
        self.add_link(link)
        speaker.tell()

        def watch_until_a_sidecar_does() -> None:
            try:
                while any(one.link is link and not one.is_lost for one in self._links[link]):
                    if not speaker.watch():
                        speaker.take_last_report()
                        break
            finally:
                speaker.close()

        in_background(watch_until_a_sidecar_does)

    def _claim(self, link: HostLink, hello: Hello) -> None:
        """The latest link to tell of a rank speaks for it, but we never displace a live speaker."""
        rank = self._ranks.get(hello.sender)
        if rank is None:
            rank = self._ranks[hello.sender] = KnownRank(hello, link)
            self.joined_at = time.monotonic()
            _log.debug("rank %d on %s registered", rank.number, hello.identity.host)
        elif rank.has_ended or (
            isinstance(link, _DirectLink) and rank.link is not link and not rank.is_silent
        ):
            return
        rank.hello, rank.link, rank.last, rank.is_lost = hello, link, None, False
        rank.number, rank.world_size = hello.identity.rank, hello.identity.world_size
        self._links[link].add(rank)

    def _forget_oldest(self) -> None:
        lost = [sender for sender, rank in self._ranks.items() if rank.is_lost]
        for sender in lost[: -_MOST_LEFT - world_size(list(self._ranks.values()))]:
            del self._ranks[sender]
        self._prune_at = 2 * len(self._ranks) + _MOST_LEFT


class _LinkedRanks(Source):
    def __init__(self, registry: RankRegistry, link: HostLink, ranks: list[KnownRank]) -> None:
        self._registry, self._link, self._ranks = registry, link, ranks
        self.size, self.is_remote, self.patience_s = len(ranks), link.is_remote, link.patience_s

    def look(self, request: AgentRequest) -> Future[Snapshot]:
        """Asks only if there is more to learn than we have been told."""
        living = [rank for rank in self._ranks if not rank.last]
        if any(depth_for(rank.number, request.look) != IDENTITY for rank in living):
            return self._link.ask(request)
        future: Future[Snapshot] = Future()
        future.set_result(Snapshot(reports=[RankReport(identity=r.hello.identity) for r in living]))
        return future

    def other_ways(self) -> Sequence[Source]:
        self._link.give_up()
        if self.is_remote or isinstance(self._link, _DirectLink):
            return ()
        self._registry.adopt_local_ranks()
        return self._registry.sources([rank for rank in self._ranks if rank.link is not self._link])

    def complete(self, answer: Snapshot, why: str) -> None:
        """The speaker may know of more ranks than belong to the job now, and of fewer."""
        lasts = [(rank, rank.last) for rank in self._ranks]
        asked = {rank.number: rank for rank, last in lasts if not last}
        # A rank may have a new number that we have not been told of yet.
        may_be_renumbered = asked and (not self.is_remote or self._ranks[0].hello.elastic)
        unseen = dict(asked)
        for index, report in reversed(list(enumerate(answer.reports))):
            unseen.pop(number := report.identity.rank, None)
            if number not in asked and (report.ending.gone or not may_be_renumbered):
                del answer.reports[index]
        for index, absence in reversed(list(enumerate(answer.absences))):
            if unseen.pop(absence.rank, None) is None:
                del answer.absences[index]
        answer.absences.extend(
            self._absence(rank, why or GONE) for rank in unseen.values() if why or rank.is_lost
        )
        add_last_reports(answer, [last for _, last in lasts if last])

    def _absence(self, rank: KnownRank, why: str) -> Absence:
        """If only its relay is silent, that says nothing of the rank."""
        absence = silent(rank.hello.identity, why)
        if self._link.relay is not None and absence.host != self._link.host:
            absence.cause = Absence.ELSEWHERE
            absence.gap.why = f"its reports pass through {self._link.host}, which does not answer"
            absence.gap.remedy = "Try again in 30 s, when its host has called anew."
        return absence


def world_size(ranks: Sequence[KnownRank]) -> int:
    return max((rank.world_size for rank in ranks), default=0)


def is_complete(ranks: Sequence[KnownRank]) -> bool:
    """Whether every rank of the job can be asked, or is known to have ended."""
    covered = [rank for rank in ranks if rank.has_ended or not rank.is_lost]
    return bool(covered) and {rank.number for rank in covered} >= set(range(world_size(covered)))


def is_elastic(ranks: Sequence[KnownRank]) -> bool:
    return bool(ranks) and all(rank.hello.elastic for rank in ranks)
