"""Finds the ranks and stages that wait less than their peers, steadily and by more than chance."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median_low, stdev
from typing import NamedTuple

from hvd_debug_proto import history
from hvd_debug_proto.report_pb2 import History, RankReport

from ...ranks import RankSet
from ...verdict import Location, StragglerKind
from ..evidence import Evidence
from ..thresholds import FRESH_S, LEAST_LOST, LEAST_RUNS, LEAST_WORK, STANDARD_ERRORS
from .peers import Team

# The short span is for a loss that has just begun. The long ones are for long steps, of which a
# slice must hold at least one.
_SPANS_S = (40.0, 18.0, 160.0, 640.0)
_SLICES = 10
_SHORTEST_SLICE_S = 2.0  # the length of a history's intervals
_REFERENCE_RANKS = 64
_ROUGH_INTERVALS = 20


@dataclass(frozen=True)
class Suspect:
    kind: StragglerKind
    ranks: RankSet
    peers: RankSet  # without any other suspect
    waiting: float  # their own share of the time; that of the peers is greater by `lost`
    lost: float
    seconds: float
    stage: int | None = None  # in a pipeline
    is_starved: bool = False  # waiting for a core explains it
    part: str = ""  # what is slow, "host" or "GPU"; empty without a GPU
    location: Location | None = None  # where they spend the difference

    @property
    def cost(self) -> float:
        """The share of the time to be gained. A stage's extra work can only be shared out."""
        others = len(self.peers) / len(self.peers | self.ranks)
        return self.lost * others if self.kind == "stage" else self.lost


class _Shares(NamedTuple):
    """A rank's shares of the time, in slices that are the same for all ranks."""

    waiting: Sequence[float]
    idle: Sequence[float]  # waiting for the others, or for a core


def steady(evidence: Evidence, team: Team) -> list[Suspect]:
    """Whether each does the same work as its peers is still open."""
    typical = [
        _some(stage, _REFERENCE_RANKS * len(stage) / len(team.ranks)) for stage in team.stages
    ]
    examined = RankSet.union([*typical, _waiting_least(evidence, team.ranks)])
    for seconds, shares, samples in _measurements(evidence, examined):
        if found := list(_compare(team, typical, shares, seconds, samples)):
            return found
    return []


def recent_waiting(report: RankReport) -> float | None:
    """Its share of waiting of late, roughly and cheaply."""
    shares = history.newest(report.history.waiting, _ROUGH_INTERVALS)
    known = [share for share in shares if 0 <= share <= 1] or report.profile.waiting
    return sum(known) / len(known) if known else None


def recent_mean(series: bytes) -> float:
    known = [value for value in history.newest(series, _ROUGH_INTERVALS) if 0 <= value < math.inf]
    return sum(known) / len(known) if known else 0.0


def _compare(
    team: Team,
    typical: list[RankSet],
    shares: Mapping[int, _Shares],
    seconds: float,
    samples: float,
) -> Iterator[Suspect]:
    """Compares each stage with the whole team, and each rank with its stage's other replicas."""
    measured = [[shares[rank] for rank in ranks if rank in shares] for ranks in typical]
    if sum(map(len, measured)) < 2:
        return
    overall = _usual([one for stage in measured for one in stage])
    usual = {index: _usual(stage) for index, stage in enumerate(measured) if stage}
    # Only the heaviest stage sets the pace. What is lighter costs nothing, even a slow replica.
    heaviest = min(usual.values(), key=lambda one: sum(one.waiting))
    heavy = [
        index
        for index, own in usual.items()
        if _lost(own, overall, samples) and not _lost(heaviest, own, samples)
    ]
    light = [one for index, stage in enumerate(measured) if index not in heavy for one in stage]
    lighter = team.ranks - RankSet.union(team.stages[index] for index in heavy)

    def suspect(ranks: RankSet, own: _Shares, peers: RankSet, theirs: _Shares) -> Suspect:
        lost = _lost(own, theirs, samples)
        is_starved = not _lost(own, theirs, samples, idle=True)
        return Suspect("rank", ranks, peers, fmean(own.waiting), lost, seconds, None, is_starved)

    for index in heavy if light else ():
        found = suspect(team.stages[index], usual[index], lighter, _usual(light))
        if found.lost:
            yield replace(found, kind="stage", stage=index)
    for index, theirs in usual.items():
        stage = team.stages[index]
        lost = {
            rank: min(_lost(own, theirs, samples), _lost(own, heaviest, samples))
            for rank, own in shares.items()
            if rank in stage
        }
        late = RankSet(rank for rank in lost if lost[rank])
        for rank in late if stage - late else ():
            found = suspect(RankSet.one(rank), shares[rank], stage - late, theirs)
            yield replace(found, lost=lost[rank])


def _some(ranks: RankSet, count: float) -> RankSet:
    return RankSet(list(ranks)[:: math.ceil(len(ranks) / count)])


def _waiting_least(evidence: Evidence, team: RankSet) -> RankSet:
    """The ranks that have waited least of late. Examining all of a large team costs too much."""
    if len(team) <= _REFERENCE_RANKS:
        return team
    rough = ((recent_waiting(evidence.reports[rank]), rank) for rank in team)
    known = sorted((share, rank) for share, rank in rough if share is not None)
    return RankSet(rank for _, rank in known[:_REFERENCE_RANKS])


def _measurements(
    evidence: Evidence, ranks: RankSet
) -> Iterator[tuple[float, dict[int, _Shares], float]]:
    """Each span, the shares of the ranks that fill it, and the samples behind a rank's shares."""
    reports = {rank: evidence.reports[rank] for rank in ranks}
    histories = {rank: one.history for rank, one in reports.items() if one.history.waiting}
    # In a young job, the first span is cut to what all the ranks have measured.
    filled = (
        seconds for seconds in map(_measured_s, histories.values()) if seconds >= min(_SPANS_S)
    )
    for span_s in (min([_SPANS_S[0], *filled]), *_SPANS_S[1:]):
        shares = {rank: _slices(one, span_s) for rank, one in histories.items()}
        yield span_s, {r: s for r, s in shares.items() if not math.isnan(sum(s.waiting))}, math.inf
    profiles = {
        rank: report.profile
        for rank, report in reports.items()
        if len(report.profile.waiting) >= LEAST_RUNS and report.profile.age_s < FRESH_S
        if not report.history.in_flight  # a host may wait for its GPU, which waits for nobody
    }
    if len(profiles) > 1:
        runs = min(len(profile.waiting) for profile in profiles.values())
        samples = min(profile.samples for profile in profiles.values())
        shares = {
            rank: _Shares(waiting, [share + one.starved for share in waiting])
            for rank, one in profiles.items()
            for waiting in [one.waiting[-runs:]]
        }
        yield runs, shares, max(samples, 1)


def _measured_s(past: History) -> float:
    intervals = zip(history.series(past, "seconds"), history.series(past, "waiting"))
    return sum(seconds for seconds, share in intervals if not math.isnan(share))


def _slices(past: History, span_s: float) -> _Shares:
    """Its shares in each slice, up to its last interval, which is some seconds old."""
    count, skip_s = min(int(span_s / _SHORTEST_SLICE_S), _SLICES), min(past.age_s, 5.0)
    waiting, starved = (
        history.resample(past, name, span_s, count, skip_s) for name in ("waiting", "starved")
    )
    return _Shares(waiting, [w if math.isnan(s) else w + s for w, s in zip(waiting, starved)])


def _usual(ranks: Sequence[_Shares]) -> _Shares:
    """The median of all but the least. The low median, so that one idle master cannot raise it."""

    def median(rows: Iterable[Sequence[float]]) -> list[float]:
        return [median_low(sorted(column)[1:] or column) for column in zip(*rows)]

    return _Shares(median(one.waiting for one in ranks), median(one.idle for one in ranks))


def _lost(ours: _Shares, theirs: _Shares, samples: float, *, idle: bool = False) -> float:
    """By how much the first waits less than the second, or 0 if that is little or may be chance."""
    own, usual = (ours.idle, theirs.idle) if idle else (ours.waiting, theirs.waiting)
    lost = (sum(usual) - sum(own)) / len(own)
    if lost < LEAST_LOST or 1 - fmean(theirs.waiting) < LEAST_WORK:
        return 0.0
    differences = [other - share for share, other in zip(own, usual)]
    share = min(max(fmean([*own, *usual]), 0.0), 1.0)
    error = max(stdev(differences) / len(own) ** 0.5, (2 * share * (1 - share) / samples) ** 0.5)
    return lost if lost >= STANDARD_ERRORS * error else 0.0
