"""Follows one rank through its life: which of its processes trains, and how it ends."""

from __future__ import annotations

import logging
import os
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING

from hvd_debug_proto.report_pb2 import Identity, RankReport
from hvd_debug_proto.service_pb2 import Depth, Pace

from ..probes.death import Death
from . import rank_process
from .reader import RankReader

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

_log = logging.getLogger(__name__)

_SEARCH_S = 5.0


class Rank:
    """`root` may be a wrapper script that runs other programs before and after the training."""

    def __init__(
        self,
        root: int,
        started: int,
        identity: Identity,
        folder: Path | None,
        loop: AbstractEventLoop | None = None,
    ) -> None:
        """With an event loop, waiting for the rank's end takes no thread."""
        self.root, self.identity = root, identity
        self._folder, self._loop = folder, loop
        self._lock = threading.Lock()
        self._root_death = self._death = Death(root, started, loop, folder)
        self._reader = RankReader(root, started, identity, folder)
        self._trains = False
        self._searched_at = 0.0

    def wait_for_end(self, seconds: float) -> bool:
        """Waits up to `seconds`. Returns True once the root and the training process are gone."""
        if not self._root_death.happened.is_set():
            self._root_death.happened.wait(seconds)
            seconds = 0.05
        return self._root_death.happened.is_set() and self._death.happened.wait(seconds)

    @property
    def is_working(self) -> bool:
        return self._reader.is_working

    def pace(self) -> Pace:
        return self._reader.pace()

    def tick_period_s(self, stall_after_s: float) -> float:
        return self._reader.tick_period_s(stall_after_s)

    def tick(self, stall_after_s: float) -> float:
        if time.monotonic() - self._searched_at >= min(_SEARCH_S, stall_after_s / 8):
            self._search()
        return self._reader.tick(stall_after_s)

    def report(self, depth: Depth.ValueType) -> RankReport:
        self._search()
        with self._lock:
            reader, death = self._reader, self._death
        report = reader.report(depth)
        if report.ending.gone or death.happened.is_set():
            death.happened.wait(1)
            report.ending.gone = True
            if death.at:
                report.ending.age_s = max(report.ending.age_s, time.monotonic() - death.at)
            if death.status is not None:
                code = os.waitstatus_to_exitcode(death.status)
                setattr(report.ending, "signal" if code < 0 else "exit_code", abs(code))
        return report

    def _search(self) -> None:
        """Switches to another process of the rank's tree, if that is now the one that trains."""
        with self._lock:
            self._searched_at = time.monotonic()
            if self._root_death.happened.is_set() or (self._trains and self._reader.alive):
                return
            best = rank_process.choose([self.root, *rank_process.descendants(self.root)])
            # A wrapper that lives on after the training has died must not hide that death.
            if best is None or (self._trains and not rank_process.communicates(best)):
                return
            self._trains = rank_process.communicates(best)
            if best.pid != self._reader.pid:
                _log.info("rank %d now runs in pid %d", self.identity.rank, best.pid)
                self._reader = RankReader(best.pid, best.started, self.identity, self._folder)
                self._death = Death(best.pid, best.started, self._loop)
