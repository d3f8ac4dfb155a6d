"""Compares a job with its own past: whether it has slowed, and whether its memory will run out."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from statistics import fmean, median

from hvd_debug_proto import history
from hvd_debug_proto.report_pb2 import History

from ...ranks import RankSet, named, verb
from ...verdict import Straggler, Trend
from ...wording import duration
from ..evidence import Evidence
from ..thresholds import LEAST_SLOWDOWN, LEAST_TREND_S, MEMORY_HORIZON_S

_RANKS_READ = 16
_SLICE_S = 30.0  # the length of a history's older intervals
_MEMORY_SLICES = 8
_LEAST_GROWTH = 1.05
_LEAST_CHANGE = 0.05  # of the time
_MAX_LEAKS = 64


def trends(evidence: Evidence, stragglers: list[Straggler]) -> list[Trend]:
    watched = evidence.having("history") - evidence.gone
    return (
        [*_slowdown(evidence, watched, stragglers), *_memory(evidence, watched)] if watched else []
    )


def _slowdown(evidence: Evidence, ranks: RankSet, slow: list[Straggler]) -> Iterator[Trend]:
    """Every slice since some moment has had fewer operations than nearly all before it."""
    chosen = list(ranks)[:: -(-len(ranks) // _RANKS_READ)]
    histories = [evidence.reports[rank].history for rank in chosen]
    count = min(int(median(map(_length_s, histories)) / _SLICE_S), history.MAX_INTERVALS)
    least = int(LEAST_TREND_S / _SLICE_S)
    if count < 2 * least:
        return
    rates = _usual(histories, "operations_per_s", count)
    first = max((at + 1 for at, rate in enumerate(rates) if math.isnan(rate)), default=0)
    first = next((at for at in range(first, count) if rates[at] > 0), count)  # after its start-up
    for at in range(first + least, count - least + 1):
        before, after = rates[first:at], rates[at:]
        # An earlier spell as long and as slow shows that the job has such phases, as to evaluate.
        spells = (max(before[n : n + least]) for n in range(len(before) - least + 1))
        if median(after) > 0 and max(after) <= min(spells) * (1 - LEAST_SLOWDOWN):
            was, now, seconds = median(before), median(after), len(after) * _SLICE_S
            changes = list(_changes(histories, count, first, at))
            for who in (one.ranks for one in slow[:1]):
                changes.append(f"{named(who)} now {verb(who, 'keeps', 'keep')} the others waiting")
            yield Trend(
                "slowdown",
                list(ranks),
                seconds,
                f"the job has been {1 - now / was:.0%} slower for {duration(seconds)}: "
                f"{now:.3g} operations a second on a rank, down from {was:.3g}; "
                + ("; ".join(changes) or "the ranks' own work takes longer"),
            )
            return


def _changes(histories: list[History], count: int, first: int, at: int) -> Iterator[str]:
    for name, words, scale in (
        ("waiting", "communication and waiting", 1),
        ("starved", "waiting for a core", 1),
        ("cpu_percent", "the use of CPU", 100),
    ):
        values = _usual(histories, name, count)
        was, now = fmean(values[first:at]) / scale, fmean(values[at:]) / scale
        # Less waiting explains no slowdown, while less CPU may: the ranks then wait for a disk.
        change = abs(now - was) if name == "cpu_percent" else now - was
        if change >= _LEAST_CHANGE * max(was, 1):
            yield f"{words} went from {was:.0%} to {now:.0%}"


def _memory(evidence: Evidence, ranks: RankSet) -> Iterator[Trend]:
    """The ranks whose memory grows steadily, on hosts where that leaves little time."""
    candidates = [rank for rank in ranks if _has_grown(evidence.reports[rank].history)]
    growth = {rank: _growth(evidence.reports[rank].history) for rank in candidates[:_MAX_LEAKS]}
    on_host: dict[str, list[int]] = {}
    for rank in (rank for rank in growth if growth[rank][0]):
        on_host.setdefault(evidence.host(rank), []).append(rank)
    left_s = {
        host: min(evidence.reports[rank].history.memory_left_gib for rank in leaking)
        / sum(growth[rank][0] for rank in leaking)
        for host, leaking in on_host.items()
    }
    if short := sorted((h for h in left_s if left_s[h] < MEMORY_HORIZON_S), key=left_s.__getitem__):
        leaking = RankSet(rank for host in short for rank in on_host[host])
        gib_per_s, seconds = max(growth[rank] for rank in on_host[short[0]])
        summary = (
            f"the memory of {named(leaking)} has grown for {duration(seconds)}, by up to "
            f"{gib_per_s * 1024 * 60:,.0f} MiB a minute; at that rate it reaches the limit on "
            f"{short[0]} in {duration(max(left_s[short[0]], 0))}"
        )
        yield Trend("memory", list(leaking), seconds, summary)


def _has_grown(past: History) -> bool:
    """A cheap test that most ranks fail."""
    sizes = history.newest(past.memory_gib, history.MAX_INTERVALS)
    is_long = past.HasField("memory_left_gib") and len(sizes) > 4 * _MEMORY_SLICES
    return is_long and sizes[-1] > sizes[len(sizes) // 8] * _LEAST_GROWTH


def _growth(past: History) -> tuple[float, float]:
    """GiB a second, and the longest span in which it has grown at about that rate; or zeros."""
    span_s = _length_s(past)
    while span_s >= 2 * LEAST_TREND_S:
        sizes = history.resample(past, "memory_gib", span_s, _MEMORY_SLICES, past.age_s)
        rises = [after - before for before, after in zip(sizes, sizes[1:])]
        # A cache that fills, or a single large allocation, does not rise in every slice alike.
        if sizes[-1] > sizes[0] * _LEAST_GROWTH and min(rises) > fmean(rises) / 2:
            return min(fmean(rises), fmean(rises[-2:])) * _MEMORY_SLICES / span_s, round(span_s)
        span_s *= 0.8
    return 0.0, 0.0


def _length_s(past: History) -> float:
    return sum(history.series(past, "seconds"))


def _usual(histories: Sequence[History], name: str, count: int) -> list[float]:
    """The ranks' median in each slice, oldest first."""
    rows = (history.resample(one, name, count * _SLICE_S, count, one.age_s) for one in histories)
    known = ([value for value in column if not math.isnan(value)] for column in zip(*rows))
    return [median(values) if values else math.nan for values in known]
