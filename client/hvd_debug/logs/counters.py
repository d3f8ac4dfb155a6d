"""Finds counters that are still rising in a running job's output.

A counter is a number that keeps its place between the same two words, and rises from line to line.
"""

from __future__ import annotations

import re
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass

from hvd_debug_proto.output_pb2 import RisingCounter

from .lines import split_line
from .progress import remember

# Output can come faster than it can be parsed, so only the end of each moment's output is kept.
_MOMENT_S = 0.5
_MOMENT_BYTES = 1024
_MAX_MOMENTS = 128
_MAX_SERIES = 1024
_LONGEST_LINE = 200
_MISSED_STEPS = 3  # a counter has stopped once it is this many of its own steps overdue

_LINE_END = re.compile(rb"[\r\n]")
# The alternatives without a name consume numbers that count nothing.
_TOKEN = re.compile(
    r"""\d+(?::\d\d)+(?:[.,]\d+)?                     # a time of day, or 01:30 elapsed
    | \d{4}[-/]\d\d[-/]\d\d                           # a date
    | \d+(?:\.\d+)?\ ?(?:m?s|secs?|seconds?|m|mins?|minutes?|h|hours?)\b  # a duration
    | \d*\.\d+(?![\d%])(?:e[-+]?\d+)?                 # a measurement, unless it is a percentage
    | (?P<number>\d{1,3}(?:,\d{3})+(?!\d) | \d+(?:\.\d+)?)
    | (?P<word>[^\W\d_]+)""",
    re.X | re.I,
)

_Place = tuple[str, str, int]  # the words before and after a number, and which one it is there


@dataclass
class _Series:
    """The latest value of the number in one place."""

    line: str
    number: float
    reached_at: float  # when it first had this value
    previous_at: float | None = None  # when it first had the one before, if it rose from that

    def extend(self, line: str, number: float, at: float) -> None:
        rise, seconds = number - self.number, at - self.reached_at
        if rise < 0 or (rise and _follows_the_clock(number, rise, seconds)):
            self.previous_at, self.reached_at = None, at
        elif rise and seconds:
            self.previous_at, self.reached_at = self.reached_at, at
        self.line, self.number = line, number


def _numbers(text: str) -> Iterator[tuple[_Place, float]]:
    before, numbers = "", []
    seen: Counter[tuple[str, str]] = Counter()
    for digits, word in [*filter(any, _TOKEN.findall(text)), ("", "")]:
        if digits:
            numbers.append(float(digits.replace(",", "")))
            continue
        for number in numbers:
            seen[before, word] += 1
            yield (before, word, seen[before, word]), number
        before, numbers = word, []


def _follows_the_clock(number: float, rise: float, seconds: float) -> bool:
    """Whether it is a Unix time, or seconds elapsed. A rise of 1 in a second may be a count."""
    is_unix_time = any(abs(number / per_s - time.time()) < 86400 for per_s in (1, 1e3, 1e6, 1e9))
    return is_unix_time or (rise > 1 and abs(rise - seconds) <= 2 * _MOMENT_S)


def _last_lines(data: bytes) -> bytes:
    """Cuts at a line's end, as a number or a secret that has lost its start would mislead."""
    if len(data) <= _MOMENT_BYTES:
        return data
    line_end = _LINE_END.search(data, len(data) - _MOMENT_BYTES)
    return data[line_end.start() :] if line_end else b""


class RisingCounters:
    """Keeps samples of the output as it comes, and parses them only when asked."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._moments: deque[tuple[float, bytes]] = deque(maxlen=_MAX_MOMENTS)
        self._series: dict[tuple[int | None, _Place], _Series] = {}

    def feed(self, data: bytes, now: float) -> None:
        data = _last_lines(data)
        with self._lock:
            if self._moments and now - self._moments[-1][0] < _MOMENT_S:
                now, earlier = self._moments.pop()
                data = _last_lines(earlier + data)
            self._moments.append((now, data))

    def rising(self, now: float) -> list[RisingCounter]:
        """The fastest counter that is still rising, for each rank and for untagged lines."""
        with self._lock:
            while self._moments:
                self._parse(*self._moments.popleft())
            found: dict[int | None, RisingCounter] = {}
            for (rank, _), series in self._series.items():
                if series.previous_at is None:
                    continue
                step_s, age_s = series.reached_at - series.previous_at, now - series.previous_at
                is_rising = now - series.reached_at <= _MISSED_STEPS * step_s + _MOMENT_S
                if is_rising and (rank not in found or age_s < found[rank].age_s):
                    found[rank] = RisingCounter(rank=rank, line=series.line, age_s=age_s)
        return list(found.values())

    def _parse(self, at: float, data: bytes) -> None:
        for raw in data.split(b"\n"):
            for line in split_line(raw, 0, None):
                text = line.body.strip()
                if len(text) > _LONGEST_LINE:  # at a space: half a secret would escape redaction
                    text = text[:_LONGEST_LINE].rpartition(" ")[0]
                for place, number in _numbers(text):
                    series = self._series.get((line.printer, place)) or _Series(text, number, at)
                    series.extend(text, number, at)
                    remember(self._series, (line.printer, place), series, _MAX_SERIES)
