"""A job that `run` has launched: its sidecars call, and it may be restarted or cancelled."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import TYPE_CHECKING

from hvd_debug_daemon.inrank import runtime_dir, variables
from hvd_debug_daemon.sidecar import cleanup
from hvd_debug_proto.agent_pb2 import Notice
from hvd_debug_proto.service_pb2 import Depth
from hvd_debug_proto.snapshot_pb2 import Absence, Snapshot

from ..hosts.registry import RankRegistry, is_complete
from ..hosts.server import serve_this_host
from ..messages import say
from .launcher_state import LauncherState
from .other_hosts import OtherHosts
from .output import Output
from .report_server import serve_reports
from .restarts import first_failure
from .settings import Settings
from .watched_job import WatchedJob

if TYPE_CHECKING:
    from ..hosts.tls import Port


class LaunchedJob(WatchedJob):
    def __init__(
        self,
        settings: Settings,
        job_id: str,
        port: Port | None,
        output: Output,
        launcher: LauncherState,
    ) -> None:
        super().__init__(settings, RankRegistry(job_id), output)
        self.launcher, self.hosts = launcher, OtherHosts(self._registry, settings.command, port)
        self._first_failure: str | None = None

    def serve(self, folder: str, on_notice: Callable[[Notice], None]) -> None:
        self.hosts.meet(folder, on_notice)
        with suppress(FileNotFoundError):  # there is none, or a script has emptied /dev/shm
            cleanup.hold(folder)
            serve_reports(folder, self.description.id, self.look)
            if not serve_this_host(self._registry, folder, self.look) and os.path.isdir(folder):
                remedy = f"Set {variables.RUNTIME_DIR} to a local folder."
                say(f"cannot listen for sidecars in {folder}, so ranks are read directly. {remedy}")

    def look(self, depth: Depth.ValueType, suspects: Collection[int] = ()) -> Snapshot:
        launcher = self.launcher
        if not (launcher.cancelled_by or launcher.has_ended):
            self.hosts.wait_for_callers()
        snapshot = super().look(depth, suspects)
        if launcher.cancelled_by:  # perhaps while the ranks were answering
            snapshot.job.cancelled_by = launcher.cancelled_by
            snapshot.job.cancelled_ago_s = time.monotonic() - launcher.cancelled_at
        if launcher.has_ended:
            snapshot.job.exit_status = launcher.status
        return snapshot

    def why_ranks_are_missing(self) -> Absence:
        return self.hosts.why_ranks_are_missing()

    @property
    def has_ranks(self) -> bool:
        return bool(self._registry.ranks())

    def _review(self, now: float) -> None:
        super()._review(now)
        if not is_complete(self._ranks):
            self.hosts.investigate()
        self.tell_first_failure()

    def tell_first_failure(self) -> None:
        """After a restart, says once why the first attempt failed, and keeps that for verdicts."""
        if self._first_failure is None:
            self._first_failure = first_failure(self._registry, self.launcher.has_succeeded)
            if self._first_failure:
                self.description.first_failure = self._first_failure
                say(f"the first attempt failed: {self._first_failure}")

    def expects_last_reports(self) -> bool:
        ranks = self._registry.ranks()
        if not ranks:  # the job may have failed sooner than its sidecars could start
            base = runtime_dir.base(dict(os.environ))
            return bool(cleanup.folders_of_job(base, self.description.id))
        has_all = is_complete(ranks) or self.hosts.peers.has_leader
        return not (has_all and all(rank.has_ended for rank in ranks))
