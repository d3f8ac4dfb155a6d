"""Waits from Horovod's pending queues: who has submitted a tensor, and who has not."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache

from hvd_debug_proto.frames import below_own_code
from hvd_debug_proto.report_pb2 import COLLECTIVE, Horovod, Negotiation, ProcessSet, RankReport

from ...ranks import RankSet
from ..evidence import Evidence, own_code_mentions
from .graph import NOBODY, Wait, named_arguments
from .recorded.calls import submission_site

JOIN = "join.noname"
_EXECUTOR = re.compile(r"-packages/(tensorflow|keras|tf_keras|mxnet)/")
_STUCK_CYCLE_S = 1.0
_CLOCKS_READ = 64  # an age is a lower bound, so those of a few alike ranks are enough


@dataclass
class _Queues:
    """One process set, with its ranks grouped by what they have pending."""

    members: RankSet
    alike: dict[str, list[tuple[int, ProcessSet]]] = field(default_factory=dict)
    negotiations: dict[str, Negotiation] = field(default_factory=dict)


def horovod_waits(evidence: Evidence) -> list[Wait]:
    readable = evidence.where(lambda report: report.HasField("horovod"))
    if not readable:
        return []
    blocked = _blocked(evidence)
    waits = [
        wait
        for group, queues in _process_sets(evidence).items()
        for wait in _pending(evidence, group, queues, readable, blocked)
    ]
    on_gpu = evidence.where(lambda report: report.horovod.on_device)
    unexplained = (readable & blocked | on_gpu) - RankSet.union(wait.ranks for wait in waits)
    return waits + list(_in_flight(evidence, unexplained, readable))


def unable_to_complete(evidence: Evidence, waits: Sequence[Wait]) -> RankSet:
    """Return the ranks whose every process set has had a blocked member for the threshold.

    They have completed nothing in that time, though nobody was watching.
    """
    long = RankSet.union(w.ranks for w in waits if w.age_s >= evidence.threshold_s)
    long -= RankSet.union(
        w.ranks for w in waits if w.age_s < evidence.threshold_s or JOIN in w.operations
    )
    sets = [queues.members for queues in _process_sets(evidence).values()]
    free = RankSet.union(members for members in sets if len(members) > 1 and not members & long)
    return RankSet.union(sets) - free


def _blocked(evidence: Evidence) -> RankSet:
    """Return the ranks whose stacks may wait. A rank can submit a tensor and go on working."""

    @cache
    def may_wait(stack: str) -> bool:
        frames = evidence.stack(stack)
        in_a_graph = any(_EXECUTOR.search(frame.file) for frame in below_own_code(frames))
        return in_a_graph or own_code_mentions(frames, "poll(")

    def waits(report: RankReport) -> bool:
        return report.stack_call.library == "horovod" or any(
            may_wait(thread.stack) for thread in report.process.threads
        )

    return evidence.where(waits) | (evidence.world - evidence.with_stacks)


def _process_sets(evidence: Evidence) -> dict[str, _Queues]:
    sets: dict[tuple[int, str], _Queues] = {}
    for rank, report in evidence.reports.items():
        for found in report.horovod.process_sets:
            key = (found.id, found.members)
            if key not in sets:
                sets[key] = _Queues(evidence.members(found.members))
            sets[key].alike.setdefault(found.pending, []).append((rank, found))
            for negotiation in found.negotiations:
                sets[key].negotiations[negotiation.name] = negotiation
    return {f"process set {number} {members}": queues for (number, members), queues in sets.items()}


def _pending(
    evidence: Evidence, group: str, queues: _Queues, readable: RankSet, blocked: RankSet
) -> Iterator[Wait]:
    ranks = {key: RankSet(rank for rank, _ in alike) for key, alike in queues.alike.items()}
    holders: dict[str, list[str]] = {name: [] for name in queues.negotiations}
    clocks = {name: negotiation.age_s for name, negotiation in queues.negotiations.items()}
    for key, alike in queues.alike.items():
        names = list(evidence.names(key))
        for name in names:
            holders.setdefault(name, []).append(key)
        for _, found in alike[:_CLOCKS_READ]:
            for name, age_s in zip(names, found.pending_s):
                clocks[name] = max(age_s, clocks.get(name, 0.0))

    together: dict[tuple[tuple[str, ...], str | None, bool], list[str]] = {}
    for name, keys in holders.items():
        ready = queues.negotiations[name].ready if name in queues.negotiations else None
        together.setdefault((tuple(keys), ready, name == JOIN), []).append(name)

    joined = RankSet.union(ranks[key] for key in holders.get(JOIN, ()))
    for (holding, ready, is_join), names in together.items():
        submitted = RankSet.union(ranks[key] for key in holding)
        unsure = queues.members - readable
        if ready is not None:  # the coordinator knows about the ranks that we could not read
            submitted |= evidence.members(ready) & unsure
            unsure = NOBODY
        if not submitted & blocked:
            continue
        age_s = max(clocks.get(name, 0.0) for name in names) or max(
            (_watched_age(evidence, *one) for key in holding for one in queues.alike[key][:1]),
            default=0.0,
        )
        yield Wait(
            ranks=submitted & blocked,
            awaited=queues.members - submitted - unsure - (NOBODY if is_join else joined),
            members=queues.members,
            operations=tuple(sorted(names)),
            age_s=age_s,
            library="horovod",
            group=group,
            unsure=unsure,
            arguments=_arguments(queues, names),
            site=submission_site(evidence, (submitted & blocked).first, names),
        )


def _watched_age(evidence: Evidence, rank: int, found: ProcessSet) -> float:
    """Return how long we have seen it pending. Horovod dates no join, and no unsent tensor."""
    return max(found.unchanged_s, _stuck_s(evidence.reports[rank].horovod))


def _stuck_s(horovod: Horovod) -> float:
    return horovod.cycle_s if horovod.cycle_s >= _STUCK_CYCLE_S else 0.0


def _arguments(queues: _Queues, names: list[str]) -> dict[str, str]:
    negotiation = queues.negotiations.get(names[0]) if len(names) == 1 else None
    if negotiation is None or len(negotiation.submissions) != 1:
        return {}
    return named_arguments(negotiation.submissions[0].arguments)


def _in_flight(evidence: Evidence, ranks: RankSet, readable: RankSet) -> Iterator[Wait]:
    """Yield the wait in an operation that all have submitted, and that has left the queue."""
    ages = {}
    for rank in ranks:
        report = evidence.reports[rank]
        call = report.stack_call
        if report.horovod.phase != Horovod.RUNNING or "process_set" in call.name:
            continue
        if report.horovod.on_device:
            ages[rank] = report.horovod.on_device_s
        elif call.library == "horovod" and call.kind == COLLECTIVE:
            ages[rank] = max(call.age_s, _stuck_s(report.horovod))
        elif _stuck_s(report.horovod) and not call.library:
            ages[rank] = _stuck_s(report.horovod)
    if ages:
        yield Wait(
            ranks=RankSet(ages),
            awaited=NOBODY,
            members=evidence.world,
            operations=(),
            age_s=max(ages.values()),
            library="horovod",
            unsure=evidence.world - readable,
            confidence="likely",
        )
