"""Horovod's pending queues: who has submitted a tensor, and who has not."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from hvd_debug_proto.frames import below_own_code
from hvd_debug_proto.report_pb2 import COLLECTIVE, Frame, Horovod, Negotiation, RankReport

from ...ranks import RankSet
from ..evidence import Evidence, location_of
from ..graph import Wait, ranks_of
from ..ledger import JOIN, Entry, Ledger, Order, Row, Stage, named_arguments
from ..ranks.states import ThreadStates
from ..ranks.threads import SLEEPS, is_in_horovod
from ..thresholds import JUST_RAN_S, STUCK_CYCLE_S

SOURCE = LIBRARY = "horovod"
_EXECUTOR = re.compile(r"-packages/(tensorflow|keras|tf_keras|mxnet)/")
_GROUP_MEMBER = re.compile(r"_\d+of\d+$")  # Horovod adds this to a grouped operation's name
_CLOCKS_READ = 64  # an age is a lower bound, so those of a few alike ranks are enough


@dataclass
class _Queues:
    """One process set, with its ranks grouped by what they have pending."""

    id: int
    members: RankSet
    alike: dict[str, list[int]] = field(default_factory=dict)  # by the key of the names
    clocks: dict[str, float] = field(default_factory=dict)  # each operation's age
    negotiations: dict[str, Negotiation] = field(default_factory=dict)


def ledgers(states: ThreadStates) -> Iterator[Ledger]:
    evidence = states.evidence
    readable = evidence.having("horovod")
    if not readable:
        return
    # A rank can submit a tensor and go on working, so its stacks must show that it waits.
    blocked = evidence.where_stacks(lambda stacks: any(map(_waits, stacks)))
    blocked |= evidence.world - evidence.with_stacks
    blocked |= evidence.where(lambda r: r.stack_call.library == LIBRARY, evidence.world - blocked)
    queued = RankSet()
    for group, queues in _process_sets(evidence).items():
        rows = list(_rows(evidence, queues, blocked))
        rows += _told_by_the_coordinator(evidence, queues, queues.members - readable, blocked)
        ledger = Ledger(SOURCE, Order.BY_NAME, LIBRARY, queues.members, rows, group)
        queued |= ledger.waiting()
        yield ledger
    on_device = evidence.where(lambda report: report.horovod.on_device, readable - queued)
    if ages := _in_flight(evidence, ((readable & blocked) - queued) | on_device):
        # All have submitted that operation, or it would not have left the queue.
        rows = [
            Row(RankSet(ages), [Entry("", max(ages.values()))]),
            Row(readable - RankSet(ages), [Entry("", blocks=False)]),
        ]
        yield Ledger(SOURCE, Order.BY_NAME, LIBRARY, evidence.world, rows, limit="likely")


def unable_to_complete(
    evidence: Evidence, ledgers: Sequence[Ledger], waits: Sequence[Wait]
) -> RankSet:
    """Return the ranks whose every process set has had a blocked member for the threshold."""
    waits = [wait for wait in waits if wait.ledger.source == SOURCE]
    may_end = (w for w in waits if w.age_s < evidence.threshold_s or JOIN in w.operations)
    long = ranks_of(wait for wait in waits if not wait.is_tentative) - ranks_of(may_end)
    sets = [ledger.members for ledger in ledgers if ledger.source == SOURCE and ledger.group]
    free = RankSet.union(members for members in sets if len(members) > 1 and not members & long)
    return RankSet.union(sets) - free


def _waits(frames: Sequence[Frame]) -> bool:
    in_a_graph = any(_EXECUTOR.search(frame.file) for frame in below_own_code(frames))
    return in_a_graph or is_in_horovod(frames) or any(frame.polls for frame in frames)


def _may_poll(evidence: Evidence, report: RankReport) -> bool:
    """Whether it keeps napping in one place, as in a loop that polls and also logs or counts."""
    main = report.process.threads[0]
    keeps_waking = main.still_s < JUST_RAN_S or evidence.runs_python(report)
    return main.system_call.name in SLEEPS and keeps_waking and not evidence.has_moved(report)


def _process_sets(evidence: Evidence) -> dict[str, _Queues]:
    sets: dict[tuple[int, str], _Queues] = {}
    for rank, report in evidence.reports.items():
        for found in report.horovod.process_sets[:]:
            key = (found.id, found.members)
            if (queues := sets.get(key)) is None:
                queues = sets[key] = _Queues(found.id, evidence.members(found.members))
            alike = queues.alike.setdefault(found.pending, [])
            alike.append(rank)
            if len(alike) <= _CLOCKS_READ:
                for name, age_s in zip(evidence.names(found.pending), found.pending_s):
                    queues.clocks[name] = max(age_s, queues.clocks.get(name, 0.0))
            for one in found.negotiations or ():
                queues.negotiations[one.name] = one
                queues.clocks[one.name] = max(one.age_s, queues.clocks.get(one.name, 0.0))
    return {f"process set {number} {members}": queues for (number, members), queues in sets.items()}


def _rows(evidence: Evidence, queues: _Queues, blocked: RankSet) -> Iterator[Row]:
    by_key = {key: RankSet(alike) for key, alike in queues.alike.items()}
    awaited = {name for key in by_key if by_key[key] & blocked for name in evidence.names(key)}
    for key, ranks in by_key.items():
        names, first = evidence.names(key), evidence.reports[ranks.first].horovod
        # Horovod dates no join, and no unsent tensor. For those we know how long we have seen them.
        seen_s = next(one.unchanged_s for one in first.process_sets if one.id == queues.id)
        # A rank that others are blocked for is late, whatever it may be polling for.
        free, may_wait = ranks - blocked, names and awaited <= set(names)
        polling = evidence.where(partial(_may_poll, evidence), free) if may_wait else RankSet()
        for part, blocks in ((ranks & blocked, True), (polling, None), (free - polling, False)):
            calls = evidence.reports[part.first].recording.open if part else ()
            sites = {call.name: location_of([call.site]) for call in reversed(calls)}
            entries = [
                Entry(
                    name,
                    queues.clocks.get(name) or max(seen_s, _stuck_s(first)),
                    blocks=blocks,
                    arguments=_arguments(queues.negotiations.get(name)),
                    site=sites.get(_GROUP_MEMBER.sub("", name)) if sites else None,
                )
                for name in (names if part else ())
            ]
            yield Row(part, entries)


def _told_by_the_coordinator(
    evidence: Evidence, queues: _Queues, unread: RankSet, blocked: RankSet
) -> Iterator[Row]:
    """The rows of the `unread` ranks. The coordinator knows of their uncached operations only."""
    alike: dict[str, list[Negotiation]] = {}
    for negotiation in queues.negotiations.values() if unread else ():
        alike.setdefault(negotiation.ready, []).append(negotiation)
    for key, negotiations in alike.items():
        ready = evidence.members(key) & unread
        for ranks, stage, blocks in (
            (ready & blocked, Stage.RUNNING, True),
            (ready - blocked, Stage.RUNNING, False),
            (unread - ready, Stage.MISSING, False),
        ):
            entries = [Entry(one.name, one.age_s, stage, blocks) for one in negotiations if ranks]
            yield Row(ranks, entries, is_complete=False)


def _stuck_s(horovod: Horovod) -> float:
    return horovod.cycle_s if horovod.cycle_s >= STUCK_CYCLE_S else 0.0


def _arguments(negotiation: Negotiation | None) -> dict[str, str]:
    if negotiation is None or len(negotiation.submissions) != 1:
        return {}
    return named_arguments(negotiation.submissions[0].arguments)


def _in_flight(evidence: Evidence, ranks: RankSet) -> dict[int, float]:
    """For how long each rank has waited in an operation that has left the queue."""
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
    return ages
