"""The finding for a warning or time-out in the output that does not show which rank is late."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from hvd_debug_proto.output_pb2 import Stall
from hvd_debug_proto.report_pb2 import STARTUP

from ...ranks import RankSet, named
from ...verdict import Finding, Kind
from ...wording import in_order
from .. import confidence
from ..advice import advise
from ..analysis import Analysis
from ..error_kinds import peer_in
from ..graph import Wait, ranks_of
from ..timeline import HOROVOD_WARNINGS
from ..wording import goal_of

_ANY_TIME_OUT = ("silent_rank", "raise_timeout")
_ADVICE = {
    Stall.HOROVOD_RENDEZVOUS: ("all_started", "rendezvous", "interface"),
    Stall.TORCH_STORE: ("all_started", "rendezvous"),
    Stall.NCCL_WATCHDOG: ("silent_rank", "flight_recorder"),
    Stall.SERVING: ("serving", "nccl_debug"),
}


def unnamed(analysis: Analysis) -> Iterator[Finding]:
    """`lagging` or `never_joined`, with no rank. If every member is seen to wait, none is late."""
    waits = analysis.graph.waits
    stall = waits[0].ledger.stall if waits and all(wait.ledger.stall for wait in waits) else None
    if stall is None or any(wait.ledger.is_whole and not wait.unsure for wait in waits):
        return
    is_start_up = waits[0].entry.kind == STARTUP
    operations = in_order({name for wait in waits for name in wait.operations or stall.operations})
    goal = goal_of(operations) or ("start-up's rendezvous" if is_start_up else "an operation")
    unsure = RankSet.union(wait.unsure for wait in waits)
    if stall.source in HOROVOD_WARNINGS:
        summary = _of_a_warning(waits, goal)
        topics: tuple[str, ...] = ("extra_call", "last_output") if unsure else ("last_output",)
    else:
        silent = _silent(waits, analysis.evidence.snapshot.output.world_size)
        summary, topics = _of_a_timeout(waits[0], stall, goal, silent), _topics(stall)
    kind: Kind = "never_joined" if is_start_up else "lagging"
    finding = analysis.finding(kind, RankSet(), [], confidence.of_unnamed_ranks(waits), summary)
    whom = named(unsure) if unsure else "each rank"
    advice = advise(analysis.evidence, *topics, ranks=whom, operation=goal)
    yield replace(finding, operations=operations, advice=advice)


def _topics(stall: Stall) -> tuple[str, ...]:
    is_crowded = stall.arrived > stall.expected
    return ("stale_store",) if is_crowded else _ADVICE.get(stall.source, _ANY_TIME_OUT)


def _of_a_warning(waits: list[Wait], goal: str) -> str:
    if (sets := len({wait.ledger for wait in waits})) > 1:
        return f"{sets} process sets are stalled, and the output does not show why"
    if listed := waits[0].unsure:
        submitter = named(waits[0].ranks) if waits[0].ranks else "the rank that submitted it"
        return (
            f"{named(listed)} have not submitted {goal}: "
            f"either some of them are late, or {submitter} made an extra call"
        )
    return f"some ranks have not submitted {goal}, and the output does not say which"


def _silent(waits: list[Wait], size: int) -> RankSet:
    """The few ranks that printed no time-out. Many are likelier to be missing from the output."""
    waiting = ranks_of(waits)
    if waits[0].ledger.is_whole:
        silent = waits[0].unsure - waiting
    else:
        silent = RankSet(range(size if size > max(waiting, default=size) else 0)) - waiting
    return silent if len(silent) < len(waiting) else RankSet()


def _of_a_timeout(wait: Wait, stall: Stall, goal: str, silent: RankSet) -> str:
    missing = stall.expected - stall.arrived
    if missing > 0:
        return f"{missing} of {stall.expected} ranks did not reach {goal}"
    if missing < 0:  # older PyTorch waits for the count to equal the size, which it never will
        return f"{stall.arrived} ranks came to {goal}, which waits for exactly {stall.expected}"
    if wait.entry.kind == STARTUP:
        return f"not every rank reached {goal}, and the output does not say which"
    after = f" after {stall.seconds:g} s" if stall.seconds else ""
    outcome = f"timed out{after}" if stall.fatal else "is stuck"
    clues = [f"the message points to {peer}"] if (peer := peer_in(stall.message)) else []
    clues += [f"{named(silent)} printed no time-out"] if silent else []
    return f"{goal} {outcome}, and {'; '.join(clues) or 'the output does not name the cause'}"
