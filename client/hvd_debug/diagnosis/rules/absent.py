"""Findings about ranks that a warning or time-out misses, and of which nothing else is known."""

from __future__ import annotations

from collections.abc import Iterator

from hvd_debug_proto.output_pb2 import Stall
from hvd_debug_proto.report_pb2 import STARTUP

from ...ranks import RankSet, named, verb
from ...verdict import Finding
from ...wording import in_order, some
from ..advice import advise
from ..analysis import Analysis
from ..timeline import HOROVOD_WARNINGS
from ..waits.graph import Wait
from ..wording import strongest

# The rows of advice for a message that names no rank.
_ADVICE = {
    Stall.HOROVOD_RENDEZVOUS: ("all_started", "rendezvous", "interface"),
    Stall.TORCH_STORE: ("all_started", "rendezvous"),
    Stall.GLOO: ("silent_rank", "raise_timeout"),
    Stall.NCCL_WATCHDOG: ("silent_rank", "flight_recorder"),
    Stall.SERVING: ("serving", "nccl_debug"),
}


def absent(analysis: Analysis) -> Iterator[Finding]:
    """`lagging` or `never_joined`. It names no rank if the message does not show who is late."""
    graph = analysis.graph
    late = graph.sinks
    waits = [wait for wait in (graph.on(late) or graph.waits) if wait.stall]
    everyone_waits = any(w.members and w.members <= w.ranks and not w.unsure for w in waits)
    if not waits or analysis.failures or (not late and (everyone_waits or any(graph.cycles()))):
        return  # `failed`, `transport` or `cycles` explains it
    wait, stall = waits[0], waits[0].stall
    assert stall
    operations = in_order({name for wait in waits for name in wait.operations})
    goal = some(operations, most=1 if len(operations) > 2 else 2)
    goal = goal or ("start-up's rendezvous" if wait.kind == STARTUP else "an operation")
    unsure = RankSet.union(wait.unsure for wait in waits)
    if stall.source in HOROVOD_WARNINGS:
        summary = _warning_summary(waits, late, goal)
    else:
        summary = _timeout_summary(wait, stall, late, goal)
    yield Finding(
        kind="never_joined" if wait.kind == STARTUP else "lagging",
        ranks=list(late),
        waiting_ranks=list(graph.waiting),
        operations=operations,
        confidence=strongest(waits),
        summary=summary,
        advice=advise(
            analysis.evidence,
            *_advice(wait, stall, late),
            ranks=named(late or unsure) if late or unsure else "each rank",
            operation=goal,
        ),
    )


def _warning_summary(waits: list[Wait], late: RankSet, goal: str) -> str:
    if late:
        return f"{named(late)} {verb(late, 'has', 'have')} not submitted {goal}"
    if len(waits) > 1:
        return f"{len(waits)} process sets are stalled, and the output does not show why"
    if listed := waits[0].unsure:
        submitter = named(waits[0].ranks) if waits[0].ranks else "the rank that submitted it"
        return (
            f"{named(listed)} have not submitted {goal}: "
            f"either some of them are late, or {submitter} made an extra call"
        )
    return f"some ranks have not submitted {goal}, and the output does not say which"


def _timeout_summary(wait: Wait, stall: Stall, late: RankSet, goal: str) -> str:
    if stall.source == Stall.NCCL_RAS:
        return stall.message
    missing = stall.expected - stall.arrived
    if late:
        more = f" and {missing - len(late)} more" if missing > len(late) else ""
        return f"{named(late)}{more} did not reach {goal} in time"
    if missing > 0:
        return f"{missing} of {stall.expected} ranks did not reach {goal}"
    if missing < 0:  # older PyTorch waits for the count to equal the size, which it never will
        return f"{stall.arrived} ranks came to {goal}, which waits for exactly {stall.expected}"
    if wait.kind == STARTUP:
        return f"not every rank reached {goal}, and the output does not say which"
    after = f" after {stall.seconds:g} s" if stall.seconds else ""
    outcome = f"timed out{after}" if stall.fatal else "is stuck"
    if 0 < len(wait.unsure) < len(wait.ranks):  # more are likelier to be missing from the output
        return f"{goal} {outcome}, and {named(wait.unsure)} printed no time-out"
    return f"{goal} {outcome}, and the output does not name the cause"


def _advice(wait: Wait, stall: Stall, late: RankSet) -> tuple[str, ...]:
    if late and wait.kind == STARTUP:
        return "last_output", "all_started"
    if late and len(stall.absences) > 1 and any(".noname." in name for name in wait.operations):
        return "unnamed_tensors", "last_output"
    if late:
        return "last_output", "rank_0_works" if late == RankSet.one(0) else "uneven_steps"
    if stall.source in HOROVOD_WARNINGS:
        return ("extra_call", "last_output") if wait.unsure else ("last_output",)
    if stall.arrived > stall.expected:
        return ("stale_store",)
    return _ADVICE.get(stall.source, ("silent_rank",))
