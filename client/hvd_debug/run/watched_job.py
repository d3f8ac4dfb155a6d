"""The supervisor's view of the job: its ranks here and on other hosts, and its output."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from hvd_debug_daemon.inrank import runtime_dir
from hvd_debug_daemon.sidecar import cleanup, threshold
from hvd_debug_proto.agent_pb2 import Status
from hvd_debug_proto.service_pb2 import Depth, ReportRequest
from hvd_debug_proto.snapshot_pb2 import Job, Snapshot

from .. import launcher_args
from ..controller import elastic
from ..controller.poll import poll
from ..controller.server import trust
from ..controller.server.host_link import sources_of
from ..controller.server.missing import MissingRanks
from ..controller.server.peers import Peers
from ..controller.server.registry import RankRegistry, is_complete, is_elastic, world_size
from ..controller.server.relays import Relays
from ..controller.server.service import serve, serve_other_hosts
from ..messages import say, say_once
from . import restarts
from .output import Output
from .settings import Settings

if TYPE_CHECKING:
    from ..controller.server.tls import Port

_REFRESH_S = 1.0
_COST_FACTOR = 30
_SEARCH_S = 4.0
_NOTICE_S = 0.5  # for a notice to reach the other hosts before what it announces
_DISPUTE_S = 3.0  # a restarted rank may call a moment before the old one's last report


class WatchedJob:
    def __init__(self, settings: Settings, job_id: str, port: Port | None, output: Output) -> None:
        self._settings, self._port, self.output = settings, port, output
        command = [os.fsencode(word).decode(errors="replace") for word in settings.command]
        self.description = Job(id=job_id, command=command)
        self.cancelled_at: float | None = None
        self.threshold_s = settings.stall_after_s or threshold.of(os.environ)
        self.on_notice: Callable[[ReportRequest], None] = lambda _: None
        self._registry = RankRegistry(job_id)
        self.peers = Peers(
            self._registry,
            lambda notice: self.on_notice(notice),
            launcher_args.starts_every_rank(settings.command),
        )
        self._missing = MissingRanks(settings.command, port.number if port else None)
        self._ranks = self._registry.ranks()  # as of the last refresh
        self._undisputed_at = self._next_tick = self._next_review = time.monotonic()
        self._next_search = time.monotonic() + _SEARCH_S
        self._has_seen_restart = False
        self.status = Status()
        self._relays = Relays()

    def serve(self, folder: str | None) -> None:
        if folder:
            cleanup.hold(folder)
            serve(self._registry, self.look, folder)
        if self._port:
            serve_other_hosts(self._registry, self._port)

    def look(self, depth: Depth.ValueType, suspects: Collection[int] = ()) -> Snapshot:
        if self.cancelled_at is None and not self.description.HasField("exit_status"):
            self._registry.wait_for_takeover()
        ranks = self._registry.ranks()
        if not is_complete(ranks):  # a rank that is still starting has no sidecar yet
            self._registry.adopt_local_ranks()
            ranks = self._registry.ranks()
        self.description.world_size = world_size(ranks)
        missing = self._missing.explain(ranks, self.peers.advice)
        snapshot = poll(sources_of(ranks), self.description, depth, suspects, missing=missing)
        elastic.settle(snapshot)
        if self.cancelled_at is not None:  # perhaps while the ranks were answering
            snapshot.job.cancelled_by = self.description.cancelled_by
            snapshot.job.cancelled_ago_s = time.monotonic() - self.cancelled_at
        self.output.add_to(snapshot)
        return snapshot

    @property
    def has_ranks(self) -> bool:
        return bool(self._registry.ranks())

    @property
    def rank_count(self) -> int:
        return len(self._ranks)

    def refresh(self) -> None:
        """Takes in the sidecars' news, and watches the ranks that have no sidecar."""
        self.status, now = self._registry.status(), time.monotonic()
        if now >= self._next_tick:
            self._next_tick = now + _REFRESH_S
            self._registry.tick_direct_ranks()
            self._relays.arrange(self._registry.links())
        if now >= self._next_review:
            began = time.thread_time()
            self._review(now)
            self._next_review = now + max(_REFRESH_S, _COST_FACTOR * (time.thread_time() - began))

    def _review(self, now: float) -> None:
        """Goes through every rank, and so is done less often in a large job."""
        self._ranks = self._registry.ranks()
        chosen_s = self._settings.stall_after_s or trust.stall_after_s(self._ranks)
        self.threshold_s = chosen_s or threshold.of(os.environ)
        connections = self._registry.connections()
        if not is_complete(self._ranks):
            self._missing.investigate(connections)
            if now >= self._next_search:
                self._next_search = now + max(_SEARCH_S, min(self.threshold_s / 4, 15))
                self._registry.adopt_local_ranks()
        self.tell_first_failure()
        if is_elastic(connections) or not (dispute := trust.dispute(connections)):
            self._undisputed_at = now
        elif now - self._undisputed_at >= _DISPUTE_S:
            say_once("dispute", f"{dispute}, so neither is believed")

    def tell_first_failure(self, has_succeeded: bool = False) -> None:
        """After a restart, says once why the first attempt failed, and keeps that for verdicts."""
        if self._has_seen_restart:
            return
        connections = self._registry.connections()
        if ranks := restarts.ended_first_attempt(connections, has_succeeded):
            self._has_seen_restart = True
            has_seen_another = len(ranks) < len(connections)
            if failure := restarts.describe_failure(ranks, has_seen_another=has_seen_another):
                self.description.first_failure = failure
                say(f"the first attempt failed: {failure}")

    def doubt_about_abort(self) -> str | None:
        is_chosen = bool(self._settings.stall_after_s)
        return trust.doubt_about_abort(self._registry.connections(), self.threshold_s, is_chosen)

    def working_here(self) -> str | None:
        return trust.working_here(self._registry.ranks(), self.threshold_s)

    def silent_hosts(self) -> list[str]:
        return sorted({rank.identity.host for rank in self._registry.ranks() if rank.is_silent})

    def notify_other_hosts(self, notice: ReportRequest) -> None:
        if self._registry.notify(notice, here_too=False):
            time.sleep(_NOTICE_S)

    def expects_last_reports(self) -> bool:
        ranks = self._registry.ranks()
        if not ranks:  # the job may have failed sooner than its sidecars could start
            return bool(cleanup.folders_of_job(_runtime_base(), self.description.id))
        has_all = is_complete(ranks) or self.peers.has_leader
        return not (has_all and all(rank.has_ended for rank in ranks))

    def remove_folders(self) -> None:
        cleanup.sweep(_runtime_base(), job=self.description.id)


def _runtime_base() -> str:
    return runtime_dir.base(dict(os.environ))
