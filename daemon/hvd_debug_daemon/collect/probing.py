"""Runs the probes of one process, and keeps why each has failed."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TypeVar

from hvd_debug_proto.report_pb2 import Gap

from ..probes import process
from ..probes.deadline import Prober
from ..probes.errors import Unreadable
from ..probes.native_protocol import NEEDS_A_PAUSE

T = TypeVar("T")
_log = logging.getLogger(__name__)

_QUICK_S = 3.0
SLOW_S = 10.0  # for a probe that samples, or starts a process


class Probing(Prober):
    def __init__(self, pid: int, started: int, while_waiting: Callable[[], None]) -> None:
        super().__init__(while_waiting)
        self.pid, self._started = pid, started
        self.gaps: dict[str, Gap] = {}
        self.has_evidence = False  # so its end, which fails any read under way, leaves no gap

    @property
    def alive(self) -> bool:
        return process.is_running(self.pid, self._started)

    @property
    def needs_a_pause(self) -> bool:
        """Whether the last read missed the rank's call, because it was not allowed to pause it."""
        return any(gap.why == NEEDS_A_PAUSE for gap in list(self.gaps.values()))

    def __call__(self, what: str, probe: Callable[[], T], seconds: float = _QUICK_S) -> T | None:
        """The probe's result. None if the process has ended, or if it fails: that is then a gap."""
        if not self.alive:
            return None
        try:
            result = self.run(what, self.pid, probe, seconds)
        except Unreadable as error:
            if what not in self.gaps:
                _log.info("cannot read the %s of pid %d: %s", what, self.pid, error.why)
            if self.alive or not self.has_evidence:
                self.gaps[what] = error.gap(what)
            return None
        self.gaps.pop(what, None)
        return result

    def without_gap(self, what: str, probe: Callable[[], T]) -> T | None:
        """For evidence whose absence needs no word: other probes say why a rank is unreadable."""
        result = self(what, probe)
        self.gaps.pop(what, None)
        return result
