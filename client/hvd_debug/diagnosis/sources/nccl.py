"""Collectives that no recorder sees: in a CUDA graph, a TensorFlow or JAX step, or direct calls.

NCCL's own counts show them, from `--nccl-ras` or from a report in a file. So does the GPUs' load.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from operator import attrgetter

from hvd_debug_proto.output_pb2 import Stall
from hvd_debug_proto.report_pb2 import StackCall
from hvd_debug_proto.surroundings_pb2 import NcclCommunicator

from ...ranks import RankSet, named
from ..evidence import Evidence
from ..ledger import Entry, Ledger, Order, Row
from ..ranks.states import GPU, State, ThreadStates
from ..ranks.threads import main_location


def ledgers(states: ThreadStates, explained: RankSet) -> Iterator[Ledger]:
    yield from _by_count(states, explained)
    if not explained:
        yield from _by_load(states)


def _by_load(states: ThreadStates) -> Iterator[Ledger]:
    """One rank's GPU is idle, and all the others stay busy while their ranks wait on one line.

    A long kernel looks the same on one GPU, and of several idle ranks some may have no part. Those
    cases are left to the stacks, which only suspect a rank.
    """
    evidence = states.evidence
    with_gpus = evidence.where(attrgetter("surroundings.gpus"))
    idle = evidence.where(lambda report: states.gpu_is_busy(report) is False, with_gpus)
    busy = evidence.where(states.gpu_is_busy, with_gpus)
    if len(idle) != 1 or len(busy) < 2 or idle | busy != evidence.world:
        return
    calls = filter(None, map(states.stack_call, busy))
    syncs = [call for call in calls if call.step == StackCall.DEVICE_SYNC and call.frozen]
    is_outside = states.among(idle - evidence.moving, State.WORKING)
    lines = {main_location(evidence, rank) for rank in busy}
    if is_outside and len(syncs) == len(busy) and len(lines) == 1:
        entry = Entry(syncs[0].name, min(call.age_s for call in syncs), number=1)
        ledger = _ledger(busy, entry, idle, len(idle), len(evidence.world))
        yield replace(ledger, library=GPU, group="", limit="likely")


def _by_count(states: ThreadStates, explained: RankSet) -> Iterator[Ledger]:
    """A rank that has launched more than another member waits if it runs no Python code."""
    evidence = states.evidence
    for name, members in _stuck_communicators(evidence).items():
        totals = {rank: sum(member.launched.values()) for rank, member in members.items()}
        least, size = min(totals.values()), next(iter(members.values())).size
        behind = RankSet(rank for rank, total in totals.items() if total == least)
        ahead = RankSet(members) - behind
        ages = {rank: evidence.reports[rank].progress.frozen_s for rank in ahead - explained}
        if waiting := RankSet(rank for rank, age_s in ages.items() if age_s > 0):
            entry = Entry("an NCCL collective", max(ages.values()), number=1)
            ledger = _ledger(waiting, entry, behind, len(behind), size)
            rows = [*ledger.rows, Row(ahead - waiting, begun=1)]
            ledger = replace(ledger, members=RankSet(members), rows=rows, group=name)
            yield replace(ledger, limit="likely" if len(members) == size else "possible")


def reported_ledger(stall: Stall) -> Ledger:
    """For a report in the job's output. That is one look, and a running job's counts differ too."""
    entry = Entry(stall.operations[0] if stall.operations else "", number=1)
    behind = RankSet(stall.missing_ranks)
    ledger = _ledger(RankSet(), entry, behind, stall.expected - stall.arrived, stall.expected)
    return replace(ledger, limit="possible", is_whole=False, stall=stall)


def _ledger(waiting: RankSet, entry: Entry, behind: RankSet, count: int, size: int) -> Ledger:
    """The collectives are numbered from the least count, which `count` of `size` members have.

    Launches are not completions. If most members are behind, they may be stuck in an earlier
    collective while the rest have run ahead, so their counts prove nothing.
    """
    rows = [Row(waiting, [entry], begun=1), Row(behind, is_complete=2 * count <= size)]
    return Ledger("nccl", Order.BY_NUMBER, "nccl", waiting | behind, rows, "0", on_gpu=True)


def describe_counts(evidence: Evidence, ranks: RankSet) -> Iterator[str]:
    """A line for each communicator of these ranks in which the counts differ."""
    for members in _stuck_communicators(evidence).values():
        if ranks & RankSet(members):
            alike: dict[str, list[int]] = {}
            for rank, member in members.items():
                counts = ", ".join(f"{n} {kind}" for kind, n in sorted(member.launched.items()))
                alike.setdefault(counts or "none", []).append(rank)
            sides = (f"{named(RankSet(who))}: {counts}" for counts, who in list(alike.items())[:4])
            yield f"collectives launched, by NCCL's count: {'; '.join(sides)}"


def _stuck_communicators(evidence: Evidence) -> dict[str, dict[int, NcclCommunicator]]:
    found: dict[str, dict[int, NcclCommunicator]] = {}
    for rank in evidence.where(attrgetter("surroundings.nccl")):
        for member in evidence.reports[rank].surroundings.nccl:
            if member.stuck_apart:
                found.setdefault(member.id, {})[rank] = member
    return found
