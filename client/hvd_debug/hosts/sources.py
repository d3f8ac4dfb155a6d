"""What is asked for reports, and the one such source that needs no link: a rank on this host."""

from __future__ import annotations

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING

from hvd_debug_daemon.background import in_background
from hvd_debug_daemon.collect.naming import identify
from hvd_debug_daemon.inrank import runtime_dir
from hvd_debug_daemon.sidecar.watch import depth_for, snapshot_of
from hvd_debug_proto.agent_pb2 import AgentRequest
from hvd_debug_proto.report_pb2 import Gap, Identity, RankReport
from hvd_debug_proto.service_pb2 import ReportRequest
from hvd_debug_proto.snapshot_pb2 import Absence, Snapshot

from ..discovery import RankProcess

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from hvd_debug_daemon.collect.rank import Rank

_log = logging.getLogger(__name__)

ANSWER_S = 15.0
DIRECT_S = 40.0  # for a rank that we read ourselves, under the probes' own deadlines
LATE = "it did not answer in time"


class NoAnswer(Exception):
    """A source has no report. The message says why."""


class Source(ABC):
    size = 1  # in ranks
    is_remote = False
    # How long it is waited for when others have answered: before it acknowledges, and after.
    ack_s, patience_s = 0.0, ANSWER_S

    @abstractmethod
    def look(self, request: AgentRequest) -> Future[Snapshot]:
        """Returns at once. The future may fail with `NoAnswer`, or never finish."""

    @abstractmethod
    def complete(self, answer: Snapshot, why: str) -> None:
        """Makes the answer account for its ranks. If none came, it is empty and `why` is not."""

    def other_ways(self) -> Sequence[Source]:
        """Called when no answer came. Gives the sources to ask in its place, if there are any."""
        return ()


def absent(cause: Absence.Cause.ValueType, why: str, remedy: str, host: str = "") -> Absence:
    return Absence(cause=cause, host=host, gap=Gap(what="report", why=why, remedy=remedy))


def silent(identity: Identity, why: str) -> Absence:
    remedy = f"Check that {identity.host} is up and can be reached."
    absence = absent(Absence.SILENT, why, remedy, identity.host)
    absence.rank = identity.rank
    return absence


def open_rank(process: RankProcess, job: str, loop: AbstractEventLoop | None = None) -> Rank:
    """A reader of the rank, for use without its sidecar."""
    from hvd_debug_daemon.collect.rank import Rank  # a job with sidecars never needs the probes

    folder = Path(process.folder) if process.folder else None
    return Rank(process.root, process.started, _identity_of(process, job), folder, loop)


def _identity_of(process: RankProcess, job: str) -> Identity:
    identity = identify(process.rank, process.world_size, job, process.uid)
    identity.inferred_from = process.inferred_from
    return identity


class LocalRank(Source):
    """A rank on this host: asked through its sidecar if that answers, or else read directly."""

    def __init__(self, process: RankProcess, job: str) -> None:
        self.identity, self._process = _identity_of(process, job), process
        self.is_direct = False
        if not (
            process.folder and os.path.exists(os.path.join(process.folder, runtime_dir.SOCKET))
        ):
            self._read_directly()

    def look(self, request: AgentRequest) -> Future[Snapshot]:
        depth = depth_for(self.identity.rank, request.look)
        return in_background(lambda: snapshot_of(self.report(ReportRequest(depth=depth))))

    def complete(self, answer: Snapshot, why: str) -> None:
        if why:
            answer.absences.append(silent(self.identity, why))

    def other_ways(self) -> Sequence[Source]:
        if self.is_direct:
            return ()
        _log.info("rank %d gave no report; reading it directly", self.identity.rank)
        self._read_directly()
        return [self]

    def _read_directly(self) -> None:
        self._rank = open_rank(self._process, self.identity.job)
        self.is_direct, self.ack_s, self.patience_s = True, DIRECT_S, DIRECT_S

    def report(self, request: ReportRequest) -> RankReport:
        if self.is_direct:
            return self._rank.report(request.depth)
        import grpc  # slow to load, and a job without sidecars never needs it

        from hvd_debug_daemon.rpc import channels
        from hvd_debug_proto.service_pb2_grpc import SidecarStub

        try:
            with channels.to_folder(self._process.folder or "") as channel:
                report: RankReport = SidecarStub(channel).GetReport(request, timeout=ANSWER_S)
        except grpc.RpcError as error:
            raise NoAnswer(f"its sidecar failed ({error.code().name})") from None
        report.identity.job = self.identity.job
        return report
