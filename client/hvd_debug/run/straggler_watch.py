"""Looks for what slows a job, often while its ranks wait, and tells the user of each thing once."""

from __future__ import annotations

import math
import time
from collections import defaultdict

from hvd_debug_daemon.clock import Clock
from hvd_debug_proto.service_pb2 import COUNTERS

from ..api import Diagnosis
from ..controller.connect import SnapshotSource
from ..controller.observe import Observation
from ..controller.sampling import SuspectSampler
from ..diagnosis.thresholds import LEAST_LOST, LEAST_LOST_BY_TURNS
from ..messages import say
from ..ranks import RankSet, named, verb
from ..verdict import StepTime, Straggler, Trend
from ..wording import describe_difference

_QUICK_PERIOD_S = 4.0  # after the ranks' waiting has changed
_QUICK_FOR_S = 32.0
_QUICK_AGAIN_AFTER_S = 90.0  # since a job near a limit crosses it all the time
_PERIOD_S = 30.0
_EVEN_PERIOD_S = 120.0  # only for trends and the metrics
_COST_FACTOR = 50  # a large job is looked at for a fiftieth of the time at most
_GONE_AFTER_S = 120.0  # a straggler near the limit comes and goes
_TREND_GONE_AFTER_S = 1800.0


class StragglerWatch:
    def __init__(self, look: SnapshotSource, clock: Clock) -> None:
        self.stragglers: list[Straggler] = []
        self.trends: list[Trend] = []
        self.step_times: list[StepTime] = []
        self._look, self._clock = look, clock
        self._sampler = SuspectSampler(look)
        # When each thing that the user has been told of was last seen.
        self._ranks: dict[int, float] = {}
        self._kinds: dict[str, float] = defaultdict(lambda: -math.inf)  # turns, and the trends
        self._signs = (False, False)
        self._changed_at, self._looked_at, self._cost_s = -math.inf, clock.monotonic(), 0.0

    def is_due(self, waiting_spread: float, least_waiting: float) -> bool:
        """The arguments are the range and the least of the ranks' recent shares of waiting."""
        now, before = self._clock.monotonic(), self._signs
        self._signs = waiting_spread >= LEAST_LOST, least_waiting >= LEAST_LOST_BY_TURNS
        has_new_sign = any(sign and not old for sign, old in zip(self._signs, before))
        if has_new_sign and not _QUICK_FOR_S <= now - self._changed_at < _QUICK_AGAIN_AFTER_S:
            self._changed_at = now
        if not (any(self._signs) or self.stragglers):
            period_s = _EVEN_PERIOD_S
        elif now - self._changed_at < _QUICK_FOR_S and not self.stragglers:
            period_s = _QUICK_PERIOD_S
        else:
            period_s = _PERIOD_S
        return now - self._looked_at >= max(period_s, _COST_FACTOR * self._cost_s)

    def look(self, stall_after_s: float) -> None:
        """Takes some seconds if a rank has to be sampled."""
        self._looked_at = self._clock.monotonic()
        # CPU time, since on a crowded host even a cheap look takes long.
        began = time.process_time()
        seen = Observation.of(self._look(COUNTERS), stall_after_s)
        self._cost_s = time.process_time() - began
        seen = self._sampler.confirm(seen)
        verdict = seen.verdict
        if verdict.status == "progressing":
            if verdict.stragglers or verdict.trends:
                verdict = Diagnosis(seen.snapshot).verdict  # without secrets
            self.trends, self.step_times = verdict.trends, verdict.step_times
            self._tell_stragglers(verdict.stragglers)
            for trend in (one for one in verdict.trends if self._is_news(one.kind)):
                clock_time = time.strftime("%H:%M", time.localtime(time.time() - trend.seconds))
                say(f"since about {clock_time}, {trend.summary}")

    def _tell_stragglers(self, found: list[Straggler]) -> None:
        now = self._clock.monotonic()
        for straggler in found:
            if straggler.kind == "turns":
                is_new = self._is_news("turns")
            else:
                is_new = not self._ranks.keys() >= set(straggler.ranks)
                self._ranks.update(dict.fromkeys(straggler.ranks, now))
            if is_new:
                differences = "; ".join(map(describe_difference, straggler.differences[:4]))
                differences = differences and f". It differs: {differences}"
                say(f"straggler: {straggler.summary}{differences}")
        if gone := RankSet(rank for rank, at in self._ranks.items() if now - at >= _GONE_AFTER_S):
            say(f"{named(gone)} no longer {verb(gone, 'holds', 'hold')} the others up")
            self._ranks = {rank: at for rank, at in self._ranks.items() if rank not in gone}
        is_remembered = self._ranks or now - self._kinds["turns"] < _GONE_AFTER_S
        self.stragglers = found or (self.stragglers if is_remembered else [])

    def _is_news(self, kind: str) -> bool:
        before, self._kinds[kind] = self._kinds[kind], self._clock.monotonic()
        return self._kinds[kind] - before >= _TREND_GONE_AFTER_S
