"""Python and native stacks. They show a call and not its group, so they are the least sure."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from hvd_debug_proto.report_pb2 import STARTUP, RankReport, StackCall

from ...ranks import RankSet
from ..evidence import Evidence
from ..ledger import NOBODY, Entry, Ledger, Order, Row, Stage
from ..ranks.states import ThreadStates, follows_nccl
from ..ranks.threads import call_location, main_stack


def ledgers(states: ThreadStates, explained: RankSet) -> Iterator[Ledger]:
    """One ledger for each call that ranks are in."""
    evidence = states.evidence
    alike: dict[tuple[object, ...], dict[int, StackCall]] = {}
    for rank in evidence.reported - explained:
        call = states.stack_call(rank)
        # A second thread's call is only a heartbeat, unless no rank shows one on its main thread.
        if call is None or call.kind == STARTUP or (call.background and evidence.in_a_call):
            continue
        # With no NCCL call unfinished, the rank waits for its own kernel or for a graph's replay.
        is_own_work = call.step == StackCall.DEVICE_SYNC and follows_nccl(evidence.reports[rank])
        if not (is_own_work and explained):
            # A stack does not show a Horovod call's tensor, so its line is compared instead. Other
            # libraries' calls may match from two lines, as a broadcast's root and the rest do.
            line = call_location(evidence, rank) if call.library == "horovod" else None
            name = call.name.lower().removeprefix("mpi_")
            alike.setdefault((name, line, is_own_work), {})[rank] = call
    for (_, _, is_own), calls in alike.items():
        yield _ledger(states, calls, bool(is_own))


def _ledger(states: ThreadStates, calls: dict[int, StackCall], is_own_work: bool) -> Ledger:
    """A call that may be healthy work is POSTED: it is a wait only if some rank is outside."""
    evidence, (rank, call) = states.evidence, next(iter(calls.items()))
    is_still = any(one.frozen for one in calls.values())
    is_native = call != evidence.reports[rank].stack_call or call.step == StackCall.DEVICE_SYNC
    is_on_device = call.step == StackCall.ON_DEVICE  # where waiting and computing look alike
    is_guessed = all(map(states.is_guessed, calls))
    members, may_be_work = evidence.world, is_own_work or (is_native and not is_still)
    if may_be_work:  # such as a loop of short calls, beside which other ranks may well be moving
        members -= evidence.moving | (NOBODY if is_still else evidence.where(evidence.runs_python))
    polls = any(frame.polls for frame in main_stack(evidence, rank))
    if polls and not is_still:  # it may serve any rank that has run lately
        may_be_work, members = True, members - evidence.where(partial(_has_run, evidence))
    # A library's MPI call, and any collective read or write, may only be slow.
    may_be_slow = is_native or is_guessed or call.name.startswith("MPI_File")
    entry = Entry(
        call.name,
        max(one.age_s for one in calls.values()),
        Stage.POSTED if may_be_work or is_on_device else Stage.RUNNING,
        None if may_be_slow else True,
        kind=call.kind,
        site=call_location(evidence, rank),
    )
    is_sure = is_still and entry.stage is Stage.RUNNING and not is_guessed
    return Ledger(
        "stacks",
        Order.UNGROUPED,
        call.library,
        members,
        [Row(RankSet(calls), [entry])],
        limit="likely" if is_sure and not evidence.is_from_files else "possible",
        on_gpu=call.step == StackCall.DEVICE_SYNC,
    )


def _has_run(evidence: Evidence, report: RankReport) -> bool:
    return evidence.has_moved(report) or report.progress.frozen_s < evidence.threshold_s
