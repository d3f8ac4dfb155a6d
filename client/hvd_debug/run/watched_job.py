"""A controller's view of a job that it keeps watching: its ranks, and its output."""

from __future__ import annotations

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Collection

from hvd_debug_daemon.sidecar import threshold
from hvd_debug_proto.agent_pb2 import Status
from hvd_debug_proto.service_pb2 import Depth
from hvd_debug_proto.snapshot_pb2 import Absence, Job, Snapshot

from ..controller.poll import poll
from ..controller.values import allowed_depth
from ..hosts.registry import RankRegistry, is_complete, world_size
from ..hosts.relays import Relays
from .output import Output
from .settings import Settings

_REFRESH_S = 1.0
_COST_FACTOR = 30
_SEARCH_S = 4.0


class WatchedJob(ABC):
    def __init__(self, settings: Settings, registry: RankRegistry, output: Output) -> None:
        self._settings, self._registry, self.output = settings, registry, output
        command = [os.fsencode(word).decode(errors="replace") for word in settings.command]
        self.description = Job(id=registry.job_id, command=command)
        self.threshold_s = settings.stall_after_s or threshold.of(os.environ)
        self.status = Status()
        self._ranks = registry.ranks()  # as of the last refresh
        self._next_review = time.monotonic()
        self._next_search = time.monotonic() + _SEARCH_S
        self._relays = Relays()

    @abstractmethod
    def why_ranks_are_missing(self) -> Absence:
        """For those that nobody has told of."""

    def look(self, depth: Depth.ValueType, suspects: Collection[int] = ()) -> Snapshot:
        depth = allowed_depth(depth, self._settings.values)  # also for another terminal's look
        ranks = self._registry.ranks()
        if not is_complete(ranks):  # a rank that is still starting has no sidecar yet
            self._registry.adopt_local_ranks()
            ranks = self._registry.ranks()
        self.description.world_size = world_size(ranks)
        missing = self.why_ranks_are_missing()
        sources = self._registry.sources(ranks)
        snapshot = poll(sources, self.description, depth, suspects, missing=missing)
        self.output.add_to(snapshot)
        return snapshot

    @property
    def rank_count(self) -> int:
        return len(self._ranks)

    def refresh(self) -> None:
        """Takes in the speakers' news, and looks for ranks that have none."""
        self.status, now = self._registry.status(), time.monotonic()
        if now >= self._next_review:
            began = time.thread_time()
            self._review(now)
            self._next_review = now + max(_REFRESH_S, _COST_FACTOR * (time.thread_time() - began))

    def _review(self, now: float) -> None:
        """Goes through every rank, and so is done less often in a large job."""
        self._relays.arrange(self._registry.links())
        self._ranks = self._registry.ranks()
        # A launcher may not pass Horovod's settings on to other hosts, so this host's come first.
        here = [rank for rank in self._ranks if not rank.link.is_remote]
        told_s = min((rank.hello.stall_after_s for rank in here or self._ranks), default=None)
        self.threshold_s = self._settings.stall_after_s or told_s or threshold.of(os.environ)
        if not is_complete(self._ranks) and now >= self._next_search:
            self._next_search = now + max(_SEARCH_S, min(self.threshold_s / 4, 15))
            self._registry.adopt_local_ranks()
