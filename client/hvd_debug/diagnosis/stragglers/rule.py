"""Turns the ranks that keep others waiting into the verdict's `stragglers`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from itertools import islice
from statistics import median
from typing import NamedTuple

from hvd_debug_proto.report_pb2 import Profile

from ...ranks import RankSet, named, verb
from ...verdict import StepTime, Straggler, Trend, Unseen
from ...wording import file_and_line
from ..evidence import Evidence
from ..explain.differences import Differences
from ..thresholds import LEAST_LOST, LEAST_RUNS
from ..wording import hosts_of
from .meetings import Meetings, by_turns, meetings_of
from .peers import teams
from .step_times import step_times
from .trends import trends
from .waiting import Suspect, recent_mean, steady
from .work import are_alike, does_the_same_work, extra_work, irregular_work

_MAX_SUSPECTS = 32
_SAMPLED = 3  # of a suspect's ranks, and of its peers
_UNTIMED = (
    "a call returns once its work is enqueued on the GPU, and nothing has timed that work",
    "For PyTorch, use `hvd-debug run`, which sets TORCH_NCCL_ENABLE_TIMING=1.",
)
_NOT_SAMPLED = (
    "they wait less than their peers, but it is not known whether they do the same work",
    "Run `hvd-debug snapshot` on the live job, which samples them.",
)
_STARVED = (
    "they keep their peers waiting, but wait for a core themselves for about as long",
    "Look for other processes on their cores, and at their CPU affinity.",
)


class Slowness(NamedTuple):
    stragglers: list[Straggler]
    trends: list[Trend]
    step_times: list[StepTime]
    unseen: list[Unseen]


def slowness(evidence: Evidence, libraries: Collection[str]) -> Slowness:
    """What slows a job that makes progress, and what keeps us from telling."""
    if _is_untimed(evidence, libraries):
        return Slowness([], trends(evidence, []), [], [Unseen([], "stragglers", *_UNTIMED)])
    suspects, groups = _suspects(evidence)
    alike: dict[object, Suspect] = {}  # the costliest, with the ranks of them all
    unseen: dict[tuple[str, str], RankSet] = defaultdict(RankSet)
    for suspect in suspects:
        own, peers = _profiles(evidence, suspect.ranks), _profiles(evidence, suspect.peers)
        if suspect.is_starved or not ((own and peers) or _needs_no_samples(evidence, suspect)):
            unseen[_STARVED if suspect.is_starved else _NOT_SAMPLED] |= suspect.ranks
        elif one := _judged(evidence, suspect, own, peers):
            key = one.kind, one.stage, one.peers, one.location, one.part
            first = alike.get(key, one)
            alike[key] = replace(first, ranks=first.ranks | one.ranks)
    found = [_straggler(evidence, one, groups) for one in alike.values()]
    gaps = [Unseen(list(ranks), "stragglers", *why) for why, ranks in unseen.items()]
    return Slowness(found, trends(evidence, found), step_times(evidence, groups), gaps)


def ranks_to_profile(evidence: Evidence, libraries: Collection[str]) -> RankSet:
    """A few ranks of each suspect, and of its peers."""
    suspects = [] if _is_untimed(evidence, libraries) else _suspects(evidence)[0]
    sides = (side for one in suspects if not one.is_starved for side in (one.ranks, one.peers))
    return RankSet(rank for side in sides for rank in islice(side, _SAMPLED))


def _suspects(evidence: Evidence) -> tuple[list[Suspect], list[Meetings]]:
    """The costliest first, and the groups whose collectives were lined up."""
    found: list[Suspect] = []
    groups: list[Meetings] = []
    is_measured = evidence.having("history") | evidence.having("profile")
    for team in teams(evidence) if is_measured else ():
        own_groups = meetings_of(evidence, team.ranks)
        turns = by_turns(evidence, own_groups)
        found += [turns] if turns else []
        for one in steady(evidence, team):
            # A rank is left out if it has only had more turns than the others of late.
            is_a_taker = turns and one.ranks <= turns.ranks and one.lost < 1.5 * turns.lost
            is_unlucky = (group.may_be_a_streak(one.ranks) for group in own_groups)
            if one.kind == "stage" or not (is_a_taker or any(is_unlucky)):
                found.append(_with_slow_part(evidence, one))
        groups += own_groups
    return sorted(found, key=lambda one: (-one.cost, one.ranks.first))[:_MAX_SUSPECTS], groups


def _with_slow_part(evidence: Evidence, suspect: Suspect) -> Suspect:
    """Tells a slow host, which enqueues late and so has fewer operations in flight, from a GPU.

    Stages make different operations, so their counts say nothing.
    """
    if not _is_on_gpus(evidence, suspect):
        return suspect
    own, usual = (
        median(recent_mean(evidence.reports[rank].history.in_flight) for rank in islice(ranks, 16))
        for ranks in (suspect.ranks, suspect.peers)
    )
    if suspect.kind == "rank" and own < usual * (1 - suspect.lost / 3):
        return replace(suspect, part="host")
    # A host spins while it waits for its GPU, so it may lack a core and yet delay nothing.
    is_starved = suspect.is_starved and suspect.lost < 2 * LEAST_LOST
    return replace(suspect, part="GPU", is_starved=is_starved)


def _needs_no_samples(evidence: Evidence, suspect: Suspect) -> bool:
    """Samples tell a role from a slow rank. Compiled ranks have none, so their calls must."""
    if suspect.kind == "stage" or _is_on_gpus(evidence, suspect):
        return True
    reports = [evidence.reports[ranks.first] for ranks in (suspect.ranks, suspect.peers)]
    own, theirs = (
        {(c.name, c.site.file, c.site.line) for c in r.recording.recent} for r in reports
    )
    return bool(own) and own == theirs and any(gap.what == "profile" for gap in reports[0].gaps)


def _judged(
    evidence: Evidence, suspect: Suspect, own: list[Profile], peers: list[Profile]
) -> Suspect | None:
    """The suspect as the samples show it, with its line. None if they clear it."""
    on_gpus = _is_on_gpus(evidence, suspect)
    if suspect.kind == "turns":
        # Ranks with different work, such as a master and its workers, alternate by design.
        location = irregular_work(own, suspect.lost / (2 * len(suspect.ranks)))
        return replace(suspect, location=location) if on_gpus or are_alike(own) else None
    if not (own and peers) or suspect.part == "GPU":
        return suspect
    kind = suspect.kind if on_gpus or does_the_same_work(suspect, own, peers) else "stage"
    return replace(suspect, kind=kind, location=extra_work(own, peers, suspect.lost))


def _is_on_gpus(evidence: Evidence, suspect: Suspect) -> bool:
    return bool(evidence.reports[suspect.ranks.first].history.in_flight)


def _is_untimed(evidence: Evidence, libraries: Collection[str]) -> bool:
    """Whether calls return before they complete. MPI's do not, even with a GPU's buffers."""
    has_gpus = evidence.where(lambda report: report.surroundings.gpus)
    is_asynchronous = "nccl" in libraries or (has_gpus and not {"mpi4py", "mpi"} & {*libraries})
    return bool(is_asynchronous) and not evidence.where(lambda report: report.history.in_flight)


def _profiles(evidence: Evidence, ranks: RankSet) -> list[Profile]:
    profiles = (evidence.reports[rank].profile for rank in ranks)
    return list(islice((one for one in profiles if len(one.waiting) >= LEAST_RUNS), 4 * _SAMPLED))


def _straggler(evidence: Evidence, slow: Suspect, groups: list[Meetings]) -> Straggler:
    ranks, last = slow.ranks, None
    if slow.kind == "rank":
        shared = (g for g in groups if ranks <= g.ranks and g.ranks & slow.peers)
        last = max(filter(None, (group.last_fraction(ranks) for group in shared)), default=None)
    differences = Differences(evidence, evidence.reported - slow.peers)
    return Straggler(
        ranks=list(ranks),
        lost_fraction=round(slow.cost, 2),
        location=slow.location,
        summary=_summary(evidence, slow, last),
        peers=list(slow.peers),
        seconds=round(slow.seconds),
        last_fraction=last,
        differences=[] if slow.kind == "turns" else differences.of(ranks),
        kind=slow.kind,
    )


def _summary(evidence: Evidence, slow: Suspect, last: float | None) -> str:
    """`last` is the share of steps in which they came last."""
    ranks, location = slow.ranks, slow.location
    line = f"`{location.function}`, {file_and_line(location)}" if location else ""
    if slow.kind == "turns":
        text = f"{named(ranks)} are slow by turns, which costs the job {slow.lost:.0%} of its time"
        return text + (line and f"; their long steps spend it in {line}") + ". No rank is at fault"
    if slow.kind == "stage":
        who, theirs = named(ranks), slow.waiting + slow.lost
        text = f"the role of {who}" if slow.stage is None else f"stage {slow.stage} ({who})"
        text += f" works {(1 - slow.waiting) / (1 - theirs):.1f} times as long as the others"
        text += f", which wait for {theirs:.0%} of each step"
    else:
        text = f"{named(ranks)} ({hosts_of(evidence, ranks)})".removesuffix(" ()")
        if last is None:
            text += f" {verb(ranks, 'keeps', 'keep')} the others waiting"
        else:
            text += f" {verb(ranks, 'is', 'are')} last in {last:.0%} of steps"
        text += f", and {verb(ranks, 'costs', 'cost')} the job {slow.lost:.0%} of its time"
    if slow.part == "host":
        text += f"; {verb(ranks, 'its GPU waits for its host', 'their GPUs wait for their hosts')}"
    elif slow.part == "GPU" and slow.kind == "rank":
        text += f"; {verb(ranks, 'its GPU takes', 'their GPUs take')} longer"
        text += _clocks(evidence, ranks.first, slow.peers.first)
    return text + (line and f"; {verb(ranks, 'it spends', 'they spend')} the difference in {line}")


def _clocks(evidence: Evidence, rank: int, peer: int) -> str:
    """What NVML says of the rank's GPU, beside the peer's."""
    own, usual = (
        next((gpu for gpu in evidence.reports[one].surroundings.gpus if gpu.clock_mhz), None)
        for one in (rank, peer)
    )
    if own is None:
        return ""
    text = f"GPU {own.index} runs at {own.clock_mhz} MHz"
    text += f", and rank {peer}'s at {usual.clock_mhz}" if usual else ""
    return f" ({text}" + (f"; throttled by {', '.join(own.throttled)})" if own.throttled else ")")
