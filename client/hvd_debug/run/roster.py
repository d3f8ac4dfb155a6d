"""The ranks of the job under `run`, as their sidecars report in and drop out."""

from __future__ import annotations

import itertools
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from hvd_debug_daemon import threshold
from hvd_debug_proto.report_pb2 import RankReport
from hvd_debug_proto.service_pb2 import Hello, ReportRequest, SidecarMessage

from ..controller.sources import LocalRank, NoAnswer, in_background
from ..discovery import RankProcess, find_jobs

_NOTICE_LASTS_S = 5.0  # a waiting sidecar repeats it every second


class Member:
    """One rank. It is asked through its sidecar's stream or, failing that, read directly."""

    def __init__(self, hello: Hello, find_here: Callable[[int], LocalRank | None]) -> None:
        self.identity, self.stall_after_s = hello.identity, hello.stall_after_s
        self.send: Callable[[ReportRequest], object] | None = None
        self.local: LocalRank | None = None
        self._root, self._find_here = hello.root_pid, find_here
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
    def is_direct(self) -> bool:
        return self.local is not None and (self.send is None or self._is_silent)

    @property
    def is_covered(self) -> bool:
        return self.send is not None or self.local is not None or self.has_ended

    @property
    def waiting_s(self) -> float:
        age_s, told_at = self._waiting
        since = time.monotonic() - told_at
        return age_s + since if age_s and since < _NOTICE_LASTS_S and not self.has_ended else 0.0

    def note_waiting(self, age_s: float) -> None:
        self._waiting = (age_s, time.monotonic())

    def receive(self, message: SidecarMessage) -> None:
        self._is_silent = False
        body = message.WhichOneof("body")
        if body == "hello":
            self.identity = message.hello.identity
        elif body == "waiting_s":
            self.note_waiting(message.waiting_s)
        elif body == "last_report":
            self._last = (message.last_report, time.monotonic())
        elif future := self._asked.pop(message.answers, None):
            future.set_result(message.report)

    def disconnect(self) -> None:
        self.send = None
        while self._asked:
            self._answer_without_stream(self._asked.popitem()[1])

    def ask(self, request: ReportRequest) -> Future[RankReport]:
        if self.local and self.is_direct and not (self._last and self.has_ended):
            return self.local.ask(request)
        future: Future[RankReport] = Future()
        if (send := self.send) and not self._is_silent and not self._last:
            numbered = ReportRequest(id=next(self._ids))
            numbered.MergeFrom(request)
            self._asked[numbered.id] = future
            send(numbered)
        else:
            self._answer_without_stream(future)
        return future

    def try_another_way(self) -> bool:
        """A silent sidecar costs one deadline: it is not waited for again until it speaks."""
        was_direct, self._is_silent = self.is_direct, True
        self._asked.clear()
        if self.local is None and self.identity.host == socket.gethostname():
            self.local = self._find_here(self._root)
        return self.is_direct and not was_direct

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


class Roster:
    def __init__(self, job_id: str) -> None:
        self._job_id = job_id
        self._lock = threading.Lock()
        self._members: dict[tuple[str, int], Member] = {}
        self._ticks: dict[Member, Future[None]] = {}

    def admit(self, hello: Hello) -> Member:
        with self._lock:
            key = (hello.identity.host, hello.root_pid)
            if key not in self._members or self._members[key].has_ended:
                self._members[key] = Member(hello, self._find_here)
            return self._members[key]

    def members(self) -> list[Member]:
        """Of two with one number, an ended one gives way: the rank was restarted."""
        with self._lock:
            everyone = list(self._members.values())
        living = [member for member in everyone if not member.has_ended]
        size = max((member.identity.world_size for member in living), default=0)
        taken = {member.identity.rank for member in living}
        ended = {
            member.identity.rank: member
            for member in everyone
            if member.has_ended and member.identity.rank not in taken
            if not size or member.identity.rank < size
        }
        # A sidecar beside a launcher that we did not know has counted fewer ranks.
        return [m for m in living if m.identity.world_size in (0, size)] + list(ended.values())

    @property
    def is_complete(self) -> bool:
        covered = [member for member in self.members() if member.is_covered]
        return bool(covered) and len(covered) >= max(m.identity.world_size for m in covered)

    def adopt_local_ranks(self) -> None:
        """Ranks here whose sidecar has died or never started, as under `python -I`."""
        for process in self._local_ranks():
            local = LocalRank(process, self._job_id, use_sidecar=False)
            hello = Hello(
                identity=local.identity,
                root_pid=process.root,
                stall_after_s=threshold.of(process.environment),
            )
            member = self.admit(hello)
            if not member.is_covered:
                member.local = local

    def tick_direct_ranks(self) -> None:
        """What their sidecars would do."""
        for member in self.members():
            busy = member in self._ticks and not self._ticks[member].done()
            if member.local and member.is_direct and not member.has_ended and not busy:
                self._ticks[member] = _tick(member, member.local)

    def _local_ranks(self) -> list[RankProcess]:
        return [rank for job in find_jobs() if job.id == self._job_id for rank in job.ranks]

    def _find_here(self, root: int) -> LocalRank | None:
        found = (rank for rank in self._local_ranks() if rank.root == root)
        return next((LocalRank(rank, self._job_id, use_sidecar=False) for rank in found), None)


def _tick(member: Member, local: LocalRank) -> Future[None]:
    rank = local.rank
    return in_background(lambda: member.note_waiting(rank.tick(member.stall_after_s)))
