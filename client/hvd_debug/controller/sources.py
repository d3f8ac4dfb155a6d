"""The ways to get one rank's report."""

from __future__ import annotations

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from concurrent.futures import Future
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from hvd_debug_daemon.background import in_background
from hvd_debug_daemon.collect.naming import identify
from hvd_debug_daemon.inrank import runtime_dir
from hvd_debug_proto.agent_pb2 import AgentRequest
from hvd_debug_proto.report_pb2 import Identity, RankReport
from hvd_debug_proto.service_pb2 import ReportRequest
from hvd_debug_proto.snapshot_pb2 import Absence, Snapshot

from ..discovery import RankProcess

_log = logging.getLogger(__name__)

if TYPE_CHECKING:
    from hvd_debug_daemon.collect.rank import Rank

ANSWER_S = 15.0


class NoAnswer(Exception):
    """A source has no report. The message says why."""


class Source(Protocol):
    identity: Identity

    def ask(self, request: ReportRequest) -> Future[RankReport]:
        """Returns at once. The future may fail with `NoAnswer`, or never finish."""

    def try_another_way(self) -> bool:
        """Called when it gave no report. True if it is worth asking again."""

    @property
    def is_direct(self) -> bool:
        """True if we read the rank ourselves, under the probes' own deadlines."""


class HostSource(ABC):
    """Answers for several ranks at once: those of a host, or of a relay's hosts."""

    size: int
    is_direct = False

    @abstractmethod
    def ask(self, request: AgentRequest) -> Future[Snapshot]:
        """Returns at once. The future may fail with `NoAnswer`, or never finish."""

    @abstractmethod
    def absences(self, why: str) -> Iterable[Absence]:
        """One for each of its ranks, when it gave no answer."""

    def try_another_way(self) -> bool:
        return False


class LocalRank:
    """A rank on this host: asked through its sidecar if that answers, or else read directly."""

    def __init__(self, process: RankProcess, job: str, *, use_sidecar: bool = True) -> None:
        self.identity = identify(process.rank, process.world_size, job, process.uid)
        self.identity.inferred_from = process.inferred_from
        self._process = process
        socket = os.path.join(process.folder or "", runtime_dir.SOCKET)
        self.is_direct = not (use_sidecar and process.folder and os.path.exists(socket))

    @cached_property
    def rank(self) -> Rank:
        from hvd_debug_daemon.collect.rank import Rank  # a job with sidecars never needs the probes

        folder = Path(self._process.folder) if self._process.folder else None
        return Rank(self._process.root, self._process.started, self.identity, folder)

    def ask(self, request: ReportRequest) -> Future[RankReport]:
        if self.is_direct:
            rank = self.rank
            return in_background(lambda: rank.report(request.depth))
        return in_background(lambda: self._ask_sidecar(request))

    def try_another_way(self) -> bool:
        was_direct, self.is_direct = self.is_direct, True
        if not was_direct:
            _log.info("rank %d gave no report; reading it directly", self.identity.rank)
        return not was_direct

    def _ask_sidecar(self, request: ReportRequest) -> RankReport:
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
