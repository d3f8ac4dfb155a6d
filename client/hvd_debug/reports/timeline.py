"""The page's timeline: the ranks' histories, as a lane of charts for each group of alike ranks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean, median
from typing import ClassVar, NamedTuple

from hvd_debug_proto import history
from hvd_debug_proto.report_pb2 import History
from hvd_debug_proto.snapshot_pb2 import Snapshot

from ..ranks import RankSet
from .rank_map import Roles

_SLICES = 120
_MAX_LANES = 8
_MAX_OWN_LANES = 4  # with more ranks at fault than this, they share one lane
_RANKS_DRAWN = 16  # in a lane
_ALIKE_WAITING, _ALIKE_MEMORY = 0.15, 1.5


class _Measure(NamedTuple):
    series: str
    title: str
    of_lane: Callable[[list[float]], float]
    written: Callable[[float], str]
    least_top: float = 0.0  # so that noise does not fill a chart


def _bytes(gib: float) -> str:
    return f"{gib:.1f} GiB" if gib >= 1 else f"{gib * 1024:.0f} MiB"


_MEASURES = (
    _Measure("operations_per_s", "Operations", median, lambda n: f"{n:,.{int(n < 10)}f} a second"),
    _Measure("waiting", "Waiting", median, "{:.0%}".format, 1.0),
    _Measure("cpu_percent", "CPU", median, "{:.0f}%".format, 100.0),
    _Measure("memory_gib", "Memory", max, _bytes),
)


@dataclass(frozen=True)
class Chart:
    title: str
    last: str  # the value before the job stopped, or else now
    top: str  # the same in every lane
    in_words: str
    line: str  # SVG paths
    area: str


@dataclass(frozen=True)
class Lane:
    ranks: RankSet
    role: str
    charts: list[Chart]


@dataclass(frozen=True)
class Timeline:
    WIDTH: ClassVar[int] = _SLICES
    HEIGHT: ClassVar[int] = 100

    lanes: list[Lane]
    start: str
    end: str
    stop_x: float | None  # where the job completed its last operation, if it has stopped


def timeline(snapshot: Snapshot, roles: Roles) -> Timeline | None:
    """None if no rank has a history. After a long hang, it ends soon after the job stopped."""
    reports = [report for report in snapshot.reports if len(report.history.seconds) > 2]
    histories = {report.identity.rank: report.history for report in reports}
    oldest_s = max(
        (h.age_s + sum(history.series(h, "seconds")) for h in _a_few(list(histories.values()))),
        default=0.0,
    )
    if oldest_s < 1:
        return None
    idle_s = min((r.progress.idle_s for r in reports if r.progress.seen), default=0.0)
    idle_s = idle_s if min(snapshot.stall_after_s, 5.0) <= idle_s < oldest_s else 0.0
    skip_s = max(idle_s - (oldest_s - idle_s) / 4, 0.0)
    span_s = oldest_s - skip_s
    stop_x = _SLICES * (oldest_s - idle_s) / span_s

    groups = _lanes(histories, roles, idle_s)
    columns = []
    for measure in _MEASURES:
        rows = [
            _of_lane(measure, [histories[r] for r in ranks], span_s, skip_s) for ranks in groups
        ]
        top = max((value for row in rows for value in row if not math.isnan(value)), default=0.0)
        top = max(top, measure.least_top)
        columns.append([_chart(measure, row, top, int(stop_x)) for row in rows])
    lanes = [
        Lane(ranks, roles.shared_by(ranks) or "running", list(charts))
        for ranks, charts in zip(groups, zip(*columns))
    ]
    return Timeline(lanes, _ago(oldest_s), _ago(skip_s), round(stop_x, 1) if idle_s else None)


def _lanes(histories: dict[int, History], roles: Roles, idle_s: float) -> list[RankSet]:
    """A few ranks at fault, one to a lane; then the others, by their waiting and their memory."""
    known = RankSet(histories)
    blamed = list(known & roles.blamed)
    lanes = [RankSet.one(r) for r in blamed] if len(blamed) <= _MAX_OWN_LANES else [RankSet(blamed)]
    alike: list[tuple[float, float, list[int]]] = []
    for rank in known - roles.blamed:
        past = histories[rank]
        span_s = max(min(sum(history.series(past, "seconds")) - idle_s, 60.0), 1.0)
        waiting, memory = (
            history.resample(past, name, span_s, 1, idle_s)[0] for name in ("waiting", "memory_gib")
        )
        for usual_waiting, usual_memory, ranks in alike:
            # A comparison with NaN is false, so what was not measured sets no rank apart.
            is_apart = abs(waiting - usual_waiting) > _ALIKE_WAITING
            is_apart |= max(memory, usual_memory) > _ALIKE_MEMORY * min(memory, usual_memory)
            if not is_apart:
                ranks.append(rank)
                break
        else:
            if len(lanes) + len(alike) < _MAX_LANES:
                alike.append((waiting, memory, []))
            alike[-1][2].append(rank)
    return lanes + [RankSet(ranks) for _, _, ranks in alike]


def _a_few(histories: list[History]) -> list[History]:
    return histories[:: max(-(-len(histories) // _RANKS_DRAWN), 1)]


def _of_lane(measure: _Measure, lane: list[History], span_s: float, skip_s: float) -> list[float]:
    rows = (history.resample(one, measure.series, span_s, _SLICES, skip_s) for one in _a_few(lane))
    known = ([value for value in column if not math.isnan(value)] for column in zip(*rows))
    return [measure.of_lane(values) if values else math.nan for values in known]


def _chart(measure: _Measure, values: Sequence[float], top: float, stop: int) -> Chart:
    line = area = ""
    for is_gap, run in groupby(enumerate(values), key=lambda point: math.isnan(point[1])):
        if not is_gap:
            points = [(x, round(Timeline.HEIGHT * (1 - value / (top or 1)))) for x, value in run]
            path = " ".join(f"{x},{y}" for x, y in [*points, (points[-1][0] + 1, points[-1][1])])
            line += f"M{path}"
            area += f"M{path}V{Timeline.HEIGHT}H{points[0][0]}Z"
    known = [value for value in values[:stop] if not math.isnan(value)]
    if not known:
        return Chart(
            measure.title, "not measured", measure.written(top), "not measured", line, area
        )
    tenth = -(-len(known) // 10)
    first, last = (
        measure.written(fmean(known[:tenth])),
        measure.written(median(known[-3 * tenth :])),
    )
    return Chart(measure.title, last, measure.written(top), f"from {first} to {last}", line, area)


def _ago(seconds: float) -> str:
    if seconds < 1:
        return "now"
    return f"−{seconds:.0f} s" if seconds < 120 else f"−{seconds / 60:,.0f} min"
