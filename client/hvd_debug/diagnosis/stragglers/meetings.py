"""Lines up the members' waits in the same collectives, which needs no clock in common.

The last member to come waits least, and only for the data to move. All that the others wait beyond
that, they wait for it.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace
from functools import cached_property

from hvd_debug_proto import history
from hvd_debug_proto.report_pb2 import GroupWaits, RankReport

from ...ranks import RankSet
from ..evidence import Evidence
from ..thresholds import LEAST_LOST_BY_TURNS
from .waiting import Suspect, recent_mean, recent_waiting

_LEAST_COLLECTIVES = 8
_LEAST_TURNS = 4
_STANDARD_ERRORS = 3
_LEAST_HISTORY = 9  # intervals
_MAX_GROUPS = 16
_MAX_MEMBERS = 256
_MAX_COLLECTIVES = 256
_TIME_SLICE_S = 0.004
_MOST_STARVED = 4  # ranks. In a larger group, their waits for a core mostly come at the same time


class Meetings:
    """The latest collectives of one group that all its members have a time for."""

    def __init__(self, members: dict[int, GroupWaits]) -> None:
        self.ranks = RankSet(members)
        self._members = dict(list(members.items())[:: -(-len(members) // _MAX_MEMBERS)])
        self.period_s = next(iter(members.values())).period_s

    @cached_property
    def _waits(self) -> list[tuple[float, ...]]:
        """For each collective, the seconds that each member waited."""
        last = min(one.last for one in self._members.values())
        rows = (
            history.newest(one.waited_s, _MAX_COLLECTIVES)[::-1][one.last - last :]
            for one in self._members.values()
        )
        waits = [each for each in zip(*rows) if min(each) >= 0 and sum(each) < float("inf")]
        return waits if len(waits) >= _LEAST_COLLECTIVES and self.period_s > 0 else []

    @property
    def seconds(self) -> float:
        return len(self._waits) * self.period_s

    @cached_property
    def transfer(self) -> float | None:
        """The share of the time in which data moves."""
        return sum(map(min, self._waits)) / self.seconds if self._waits else None

    def last_fraction(self, ranks: RankSet) -> float | None:
        """How often one of the ranks came last, of the times when somebody was clearly last."""
        last = self._clearly_last
        return round(sum(rank in ranks for rank in last) / len(last), 2) if last else None

    @cached_property
    def _clearly_last(self) -> list[int]:
        leads = [(max(each) - min(each), each.index(min(each))) for each in self._waits]
        least_s = sum(lead_s for lead_s, _ in leads) / max(len(leads), 1) / 2
        members = list(self._members)
        return [members[index] for lead_s, index in leads if lead_s > least_s]

    def may_be_a_streak(self, ranks: RankSet) -> bool:
        """Whether members take turns at being last, and these have no more than luck would give."""
        takers, lost = self.turns()
        if lost < LEAST_LOST_BY_TURNS or not (ranks <= takers and self._clearly_last):
            return False
        due = len(ranks) / len(takers)
        standard_error = math.sqrt(due * (1 - due) / len(self._clearly_last))
        return (self.last_fraction(ranks) or 0.0) < due + _STANDARD_ERRORS * standard_error

    def turns(self) -> tuple[RankSet, float]:
        """The ranks that are last by turns, and the share of the time that this costs.

        That is what the member that waits least overall still waits for the others.
        """
        if not self._waits:
            return RankSet(), 0.0
        members, totals = list(self._members), list(map(sum, zip(*self._waits)))
        slowest = totals.index(min(totals))
        # The longest few may be a start-up or a pause, and no habit.
        costs = sorted(each[slowest] - min(each) for each in self._waits)
        lost_s = sum(costs[:-_LEAST_TURNS]) + _LEAST_TURNS * costs[-_LEAST_TURNS]
        caused: dict[int, float] = defaultdict(float)
        for each in self._waits:
            caused[members[each.index(min(each))]] += sum(each) - len(each) * min(each)
        least_s = sum(caused.values()) / len(caused) / 4
        takers = RankSet(rank for rank in caused if caused[rank] >= least_s)
        if len(takers) > 3 / 4 * len(members):  # the turn of the rest has yet to come
            takers = self.ranks
        return takers, min(lost_s / self.seconds, 1.0)


def meetings_of(evidence: Evidence, ranks: RankSet) -> list[Meetings]:
    """Those of the groups with the most members."""
    groups: dict[str, dict[int, GroupWaits]] = defaultdict(dict)
    for rank in ranks:
        for waits in evidence.reports[rank].group_waits:
            groups[waits.group][rank] = waits
    largest = sorted(groups.values(), key=len, reverse=True)
    return [Meetings(members) for members in largest[:_MAX_GROUPS] if len(members) > 1]


def by_turns(evidence: Evidence, groups: list[Meetings]) -> Suspect | None:
    """One suspect for all the groups in which ranks are slow by turns."""
    found = []
    for group in groups:
        reports = [evidence.reports[rank] for rank in group.ranks]
        if any(len(report.history.waiting) < 2 * _LEAST_HISTORY for report in reports):
            continue
        # The collectives of a fast job cover only a moment, so the longer past must agree.
        waiting = min(recent_waiting(report) or 0.0 for report in reports)
        if waiting < LEAST_LOST_BY_TURNS:
            continue
        takers, lost = group.turns()
        starved = sum(sorted(_starved(r, group.period_s) for r in reports)[-_MOST_STARVED:])
        # What is left once the waits for a core are taken out, of the cost and of the whole time.
        lost, others = min(lost, waiting), 1 - 1 / len(reports)
        unstarved = (lost - starved * others) / max(1 - starved, 0.25)
        if len(takers) > 1 and min(lost, unstarved) >= LEAST_LOST_BY_TURNS:
            found.append(Suspect("turns", takers, group.ranks, waiting, lost, group.seconds))
    if not found:
        return None
    takers, peers = RankSet.union(o.ranks for o in found), RankSet.union(o.peers for o in found)
    return replace(max(found, key=lambda one: one.lost), ranks=takers, peers=peers)


def _starved(report: RankReport, period_s: float) -> float:
    """The share of the time by which waits for a core may have delayed the rank's collectives."""
    starved = recent_mean(report.history.starved)
    if not (report.history.in_flight and period_s > 0):
        return starved
    # A host that spins for its GPU always wants a core, but needs only two time slices to go on.
    working = 1 - (recent_waiting(report) or 0.0)
    delay_s = 2 * _TIME_SLICE_S * starved / max(working - starved, 0.01)
    return min(delay_s / period_s, starved)
