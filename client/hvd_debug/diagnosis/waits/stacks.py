"""Waits that only a Python or native stack shows. With no group data, these are the least sure."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from hvd_debug_proto.report_pb2 import COLLECTIVE, STARTUP, RankReport, StackCall

from ...ranks import RankSet
from ...verdict import Confidence, Location
from ..evidence import Evidence
from ..states import GPU, State, ThreadStates, follows_nccl, has_moved
from ..threads import main_location
from .graph import NOBODY, Wait

_NO_WAIT = (StackCall.COMPUTING, StackCall.LOADING, StackCall.DEVICE_SYNC)


def stack_calls(evidence: Evidence, states: ThreadStates, ranks: RankSet) -> dict[int, StackCall]:
    """Return the call that each of these ranks waits in, for those whose stacks show one."""
    # A call on a second thread is only a heartbeat, unless no rank shows one on its main thread.
    on_main = evidence.where(lambda r: r.stack_call.library and not r.stack_call.background)
    calls = {}
    for rank in ranks & evidence.reported:
        report = evidence.reports[rank]
        call = report.stack_call if _is_believed(report) else states.of(rank).call
        if call is None or call.kind == STARTUP or (call.background and on_main):
            continue
        # With no operation unfinished, a rank that waits for its GPU waits for no other rank.
        if call.step != StackCall.DEVICE_SYNC or not follows_nccl(report):
            calls[rank] = call
    return calls


def _is_believed(report: RankReport) -> bool:
    """Whether `stack_call` is a wait. It is not if the recorder would have seen such a call."""
    call = report.stack_call
    is_refuted = call.library in report.recording.started and report.recording.groups
    return bool(call.library) and call.step not in _NO_WAIT and not is_refuted


def device_waits(calls: Mapping[int, StackCall]) -> Iterator[Wait]:
    """Yield the waits for a GPU, without asking whom they wait for."""
    alike: dict[float, list[int]] = {}
    for rank, call in calls.items():
        if call.step == StackCall.DEVICE_SYNC:
            alike.setdefault(call.age_s // 1, []).append(rank)
    for age_s, ranks in alike.items():
        yield Wait(RankSet(ranks), NOBODY, RankSet(ranks), (), age_s, GPU)


def stack_waits(
    evidence: Evidence,
    states: ThreadStates,
    calls: Mapping[int, StackCall],
    explained: RankSet,
    halted: RankSet,
) -> Iterator[Wait]:
    """Group the ranks by their call, and have each group await the ranks that are in none.

    `explained` ranks wait in ways that better evidence shows. `halted` are stopped or have failed.
    """
    alike: dict[tuple[str, Location | None], dict[int, StackCall]] = {}
    for rank, call in calls.items():
        # A stack does not show a Horovod call's tensor, so its line is compared instead. Other
        # libraries' calls may match from two lines, as a broadcast's root and the rest do.
        line = main_location(evidence, rank) if call.library == "horovod" else None
        if rank not in halted:
            alike.setdefault((call.name.lower().removeprefix("mpi_"), line), {})[rank] = call
    if not alike:
        return

    waiting = (RankSet(calls) - halted) | explained
    readable = evidence.with_stacks | evidence.where(lambda report: report.native_threads)
    outside, surest = _outside(evidence, readable - waiting - halted, halted)
    unsure = evidence.world - readable - halted - waiting
    point_to_point = waiting & RankSet(r for r, call in calls.items() if call.kind != COLLECTIVE)
    if not outside and any(call.step == StackCall.ON_DEVICE for call in calls.values()):
        return  # a long step on every device would look the same
    for side in alike.values():
        ranks, call = RankSet(side), side[min(side)]
        is_still = any(one.frozen and one.step != StackCall.ON_DEVICE for one in side.values())
        confidence = surest if is_still else "possible"
        is_native = not _is_believed(evidence.reports[ranks.first])
        awaited = outside
        if is_native and not is_still:
            # It may be a healthy loop of such calls, unless some other rank stands still.
            awaited -= evidence.where(lambda report: has_moved(evidence, report))
            if not awaited:
                continue
        if call.step == StackCall.DEVICE_SYNC:
            # A rank that may be waiting, and whose GPU is as busy as theirs, explains nothing.
            unknown = states.among(awaited & evidence.reported - halted, State.UNKNOWN)
            awaited -= RankSet(r for r in unknown if states.gpu_is_busy(evidence.reports[r]))
            if not _may_hold_up_a_gpu(evidence, states, awaited):
                confidence = "possible"
        elif not outside and not unsure:
            is_exchange = call.kind != COLLECTIVE and len(point_to_point) > 1
            awaited = point_to_point if is_exchange else waiting - ranks
        yield Wait(
            ranks=ranks,
            awaited=awaited,
            members=evidence.world,
            operations=(call.name,),
            age_s=max(one.age_s for one in side.values()),
            library=call.library,
            kind=call.kind,
            unsure=unsure,
            confidence=confidence,
            # A library's MPI call, and any collective read or write, may only be slow.
            tentative=is_native or call.name.startswith("MPI_File"),
        )


def _outside(evidence: Evidence, others: RankSet, halted: RankSet) -> tuple[RankSet, Confidence]:
    """Return those of the `others`, which are not seen to wait, that explain the waits.

    A rank that works inside a step may be waiting there too, while its input is fetched ahead.
    So it is named only when no plainer cause is left.
    """
    loading = others & evidence.where(lambda r: r.stack_call.step == StackCall.LOADING)
    computing = others & evidence.where(lambda r: r.stack_call.step == StackCall.COMPUTING)
    # Workers may finish one by one, so those explain a wait only if nobody else does.
    plain = ((others - loading - computing) | halted) - evidence.finished or loading
    plain = plain or (others | halted) & evidence.finished
    return (plain, "likely") if plain or not computing else (computing, "possible")


def _may_hold_up_a_gpu(evidence: Evidence, states: ThreadStates, ranks: RankSet) -> bool:
    """Whether these ranks surely have not done their part.

    A busy GPU may be running that part. And if their calls are recorded, the counts decide.
    """
    reports = (evidence.reports[rank] for rank in ranks & evidence.reported)
    return all(
        states.gpu_is_busy(report) is False
        and not (report.recording.groups or report.flight_recorder.groups)
        for report in reports
    )
