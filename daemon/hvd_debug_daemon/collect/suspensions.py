"""The times at which a rank was suspended. They count as neither waiting nor idleness."""

from __future__ import annotations

import logging
import math
import threading
from collections import deque
from typing import Any

from google.protobuf.message import Message

from hvd_debug_proto.report_pb2 import RankReport

from ..clock import Clock

_log = logging.getLogger(__name__)

_AGES = {"age_s", "phase_s", "cycle_s", "on_device_s", "unchanged_s", "frozen_s"}
_MAX_SPANS = 256


class Suspensions:
    """Keeps each suspension as a span, from the last read before it to the first read after.

    A scheduler or the cgroup freezer suspends us along with the rank, so nobody sees it stopped.
    That shows as a gap of more than `longest_gap_s` between two reads.
    """

    def __init__(self, clock: Clock) -> None:
        self.longest_gap_s = math.inf
        self.is_stopped = False
        self._clock, self._lock = clock, threading.Lock()
        self._seen_at = clock.monotonic()
        self._spans: deque[tuple[float, float]] = deque(maxlen=_MAX_SPANS)

    def observe(self, is_stopped: bool | None = None) -> None:
        """Notes whether the rank is stopped. Without an argument, notes only that we run."""
        with self._lock:
            start, now = self._seen_at, self._clock.monotonic()
            if is_stopped or self.is_stopped or now - start > self.longest_gap_s:
                if self._spans and self._spans[-1][1] == start:
                    start = self._spans.pop()[0]
                else:
                    _log.info("the rank is suspended" if is_stopped else "we were suspended")
                self._spans.append((start, now))
            self._seen_at = now
            if is_stopped is not None:
                self.is_stopped = is_stopped

    def within(self, age_s: float, as_of: float | None = None) -> float:
        """How many of the `age_s` seconds up to `as_of`, or up to now, were spent suspended."""
        last = self._clock.monotonic() if as_of is None else as_of
        with self._lock:
            spans = list(self._spans)
        return sum(max(min(end, last) - max(start, last - age_s), 0.0) for start, end in spans)

    def deduct_from(self, report: RankReport, stacks_read_at: float | None) -> None:
        """Takes the suspended time out of the age of each wait in the report.

        A rank that is still stopped keeps its ages, which may be all that dates its peers' waits.
        """
        if self.is_stopped or not self._spans:
            return
        now = self._clock.monotonic()
        calls = [*report.recording.open, *report.flight_recorder.open]
        for message in (report.horovod, report.surroundings, *calls):
            self._deduct(message, now)
        for message in (report.stack_call, report.progress):
            self._deduct(message, stacks_read_at or now)

    def _deduct(self, message: Message, as_of: float) -> None:
        def corrected(age_s: float) -> float:
            return round(age_s - self.within(age_s, as_of), 2)

        value: Any
        for field, value in message.ListFields():
            if field.name in _AGES:
                setattr(message, field.name, corrected(value))
            elif field.name == "pending_s":
                value[:] = [corrected(age_s) for age_s in value]
            elif field.message_type:
                for inner in [value] if isinstance(value, Message) else value:
                    self._deduct(inner, as_of)
