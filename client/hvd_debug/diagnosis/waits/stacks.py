"""Waits that only a stack shows. There is no group data, so these are the least sure."""

from __future__ import annotations

from collections.abc import Iterator

from hvd_debug_proto.report_pb2 import COLLECTIVE, STARTUP, StackCall

from ...ranks import RankSet
from ...verdict import Confidence, Location
from ..evidence import Evidence
from ..threads import main_location
from .graph import Wait

_WORKING = (StackCall.COMPUTING, StackCall.LOADING)


def stack_waits(evidence: Evidence, explained: RankSet, halted: RankSet) -> Iterator[Wait]:
    """`explained` wait in ways that better evidence shows; `halted` are stopped or have failed."""
    alike: dict[tuple[str, str, Location | None], dict[int, StackCall]] = {}
    for rank in evidence.with_stacks - explained - halted:
        report = evidence.reports[rank]
        call = report.stack_call
        if call.library in report.recording.started and report.recording.groups:
            continue  # the recorder would have seen the call
        if call.library and call.kind != STARTUP and call.step not in _WORKING:
            # A Horovod call does not name its tensor, so its line stands for that. Others may
            # be reached from two lines, as by the root of a broadcast and by the rest.
            line = main_location(evidence, rank) if call.library == "horovod" else None
            alike.setdefault((call.library, call.name.lower(), line), {})[rank] = call

    everyone = {rank: call for calls in alike.values() for rank, call in calls.items()}
    waiting = RankSet(everyone) | explained
    outside, surest = _outside(evidence, evidence.with_stacks - waiting - halted, halted)
    point_to_point = RankSet(rank for rank, call in everyone.items() if call.kind != COLLECTIVE)
    for calls in alike.values():
        ranks, call = RankSet(calls), calls[min(calls)]
        unsure = evidence.world - evidence.with_stacks - halted - explained
        if outside:
            awaited = outside
        elif unsure:
            awaited = RankSet()
        elif call.kind != COLLECTIVE and len(point_to_point) > 1:
            awaited = point_to_point
        else:
            awaited = waiting - ranks
        if not outside and any(one.step == StackCall.ON_DEVICE for one in everyone.values()):
            continue  # a long step on every device would look the same
        is_still = any(one.frozen and one.step != StackCall.ON_DEVICE for one in calls.values())
        yield Wait(
            ranks=ranks,
            awaited=awaited,
            members=evidence.world,
            operations=(call.name,),
            age_s=max(one.age_s for one in calls.values()),
            library=call.library,
            kind=call.kind,
            unsure=unsure,
            confidence=surest if is_still else "possible",
        )


def _outside(evidence: Evidence, others: RankSet, halted: RankSet) -> tuple[RankSet, Confidence]:
    """Who explains the waits, of the `others` that are not seen to wait.

    A rank that works inside a step may be waiting there too, while its input is fetched ahead.
    So it is named only when no plainer cause is left.
    """
    loading = others & evidence.where(lambda r: r.stack_call.step == StackCall.LOADING)
    computing = others & evidence.where(lambda r: r.stack_call.step == StackCall.COMPUTING)
    plain = (others - loading - computing) | halted or loading
    return (plain, "likely") if plain or not computing else (computing, "possible")
