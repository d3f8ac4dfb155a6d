"""The page's timeline: the ranks' histories, as a lane of charts for each group of alike ranks."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from itertools import chain, groupby
from statistics import median
from typing import NamedTuple

from hvd_debug_proto import history
from hvd_debug_proto.report_pb2 import History
from hvd_debug_proto.snapshot_pb2 import Snapshot

from ..ranks import RankSet
from ..verdict import Verdict
from ..wording import duration
from .roles import Roles

_SLICES, _SLICES_BEFORE = 120, 90  # in a chart; and of those, before a long hang
_HEIGHT = 100
_LONG_HANG_S, _FRESH_S = 60, 10
_LEAST_INTERVALS = 4  # of two bytes each. Fewer would only draw a flat line
_MAX_LANES = 8
_MAX_OWN_LANES = 4  # with more ranks at fault than this, they share one lane
_RANKS_DRAWN = 16  # in a lane
_ALIKE_WAITING, _ALIKE_MEMORY = 0.15, 1.5

_Stretch = tuple[float, int, float]  # its seconds, its slices, and how long ago it ended


class _Measure(NamedTuple):
    series: str
    title: str
    of_lane: Callable[[list[float]], float]
    written: Callable[[float], str]
    least_top: float = 0.0  # so that noise does not fill a chart


def _bytes(gib: float) -> str:
    return f"{gib:.1f} GiB" if gib >= 1 else f"{gib * 1024:.0f} MiB"


_MEASURES = (
    _Measure("operations_per_s", "Operations", median, lambda n: f"{n:,.{int(n < 10)}f}/s"),
    _Measure("waiting", "Waiting", median, "{:.0%}".format, 1.0),
    _Measure("cpu_percent", "CPU of all threads", median, "{:.0f}%".format, 100.0),
    _Measure("memory_gib", "Memory", max, _bytes),
)


class Chart(NamedTuple):
    title: str
    latest: str  # the last measurement; empty if there is none
    usual: str  # the median until the job stopped; likewise
    top: str  # the same in every lane
    line: str  # SVG paths
    area: str


class Lane(NamedTuple):
    ranks: RankSet
    role: str
    when: str  # its ranks were last measured: "now", unless they have died or fallen silent
    charts: list[Chart]


class Timeline(NamedTuple):
    lanes: list[Lane]
    span_s: float
    idle_s: float  # since the job completed its last operation
    stop_x: float | None  # where it did so, if it has stopped
    is_squeezed: bool  # a long hang is drawn narrower, to leave room for what led to it
    WIDTH: int = _SLICES
    HEIGHT: int = _HEIGHT


def timeline(verdict: Verdict, snapshot: Snapshot, roles: Roles) -> Timeline | None:
    """None if no rank has enough of a history to draw."""
    reports = [r for r in snapshot.reports if len(r.history.seconds) >= 2 * _LEAST_INTERVALS]
    histories = {report.identity.rank: report.history for report in reports}
    sample = _a_few(list(histories.values()))
    span_s = max((past.age_s + sum(history.series(past, "seconds")) for past in sample), default=0)
    if not 1 <= span_s < math.inf:
        return None
    idle_s = min((r.progress.idle_s for r in reports if r.progress.seen), default=0.0)
    idle_s = idle_s if min(snapshot.stall_after_s, 5.0) <= idle_s < span_s else 0.0
    stop_x, stretches = _SLICES * (1 - idle_s / span_s), [(span_s, _SLICES, 0.0)]
    if is_squeezed := idle_s > _LONG_HANG_S and stop_x < _SLICES_BEFORE:
        stop_x = before = _SLICES_BEFORE
        stretches = [(span_s - idle_s, before, idle_s), (idle_s, _SLICES - before, 0.0)]

    groups = _lanes(histories, roles, idle_s)
    pasts = [[histories[rank] for rank in ranks] for ranks in groups]
    # NCCL's calls return at once, so without the GPU's times no rank would be drawn as waiting.
    knows_waiting = "nccl" not in verdict.libraries or any(r.history.in_flight for r in reports)
    measures = [each for each in _MEASURES if knows_waiting or each.series != "waiting"]
    columns = [_charts(measure, pasts, stretches, int(stop_x)) for measure in measures]
    columns = [charts for charts in columns if any(chart.line for chart in charts)]
    lanes = [
        Lane(ranks, roles.shared_by(ranks) or "running", _when(past), list(charts))
        for ranks, past, charts in zip(groups, pasts, zip(*columns))
    ]
    drawn = Timeline(lanes, span_s, idle_s, round(stop_x, 1) if idle_s else None, is_squeezed)
    return drawn if lanes else None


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


def _charts(
    measure: _Measure, lanes: list[list[History]], stretches: list[_Stretch], stop: int
) -> list[Chart]:
    """A chart for each lane, all on one scale."""

    def slices(past: History) -> list[float]:
        return [v for each in stretches for v in history.resample(past, measure.series, *each)]

    def of_lane(values: Iterable[float]) -> float:
        return measure.of_lane(_known(values) or [math.nan])

    def written(value: float) -> str:
        return "" if math.isnan(value) else measure.written(value)

    rows = [list(map(of_lane, zip(*map(slices, _a_few(lane))))) for lane in lanes]
    latest = [of_lane(history.series(past, measure.series)[-1] for past in lane) for lane in lanes]
    top = max(_known(chain([measure.least_top], latest, *rows)))
    usual = [median(_known(row[:stop]) or [math.nan]) for row in rows]
    return [
        Chart(measure.title, written(now), written(before), written(top), *_paths(row, top))
        for now, before, row in zip(latest, usual, rows)
    ]


def _known(values: Iterable[float]) -> list[float]:
    return [value for value in values if not math.isnan(value)]


def _paths(values: list[float], top: float) -> tuple[str, str]:
    line = area = ""
    for is_gap, run in groupby(enumerate(values), key=lambda point: math.isnan(point[1])):
        if not is_gap:
            points = [(x, round(_HEIGHT * (1 - value / (top or 1)))) for x, value in run]
            path = " ".join(f"{x},{y}" for x, y in [*points, (points[-1][0] + 1, points[-1][1])])
            line += f"M{path}"
            area += f"M{path}V{_HEIGHT}H{points[0][0]}Z"
    return line, area


def _when(lane: list[History]) -> str:
    age_s = min(past.age_s for past in lane)
    return "now" if age_s < _FRESH_S else f"{duration(age_s)} ago"
