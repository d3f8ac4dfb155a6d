"""Our own recorder: calls through mpi4py and torch.distributed, and those of `--record-mpi`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from hvd_debug_proto.report_pb2 import (
    COLLECTIVE,
    RECEIVE,
    SEND,
    STARTUP,
    Call,
    Group,
    RankReport,
    Recording,
)

from ...ranks import RankSet
from ..evidence import Evidence
from ..ledger import NOBODY, Ledger, Order, Row, Stage
from ..match.ordered import first_unmatched
from ..ranks.calls import is_still_computing, waited_on
from ..ranks.states import State, ThreadStates
from .recordings import Marked, Recordings, blocking, entry_of, in_gpu_order, on_gpu

SOURCE = "recorder"
_MPI = ("mpi", "mpi4py")
_BATCH = "batch_isend_irecv"
_Marks = dict[int, list[Marked]]


def ledgers(states: ThreadStates) -> Iterator[Ledger]:
    evidence = states.evidence
    reports = {rank: evidence.reports[rank] for rank in evidence.having("recording")}
    if not any(_has_calls(report.recording) for report in reports.values()):
        return
    # A recording that could not be read is empty, and comes with a gap.
    by_rank = {
        rank: one.recording for rank, one in reports.items() if one.recording.groups or not one.gaps
    }
    recorded = Recordings(by_rank, Stage.RETURNED, entry_of, evidence.finished)
    members = {
        name: evidence.members(next(iter(group.values())).members)
        for name, group in recorded.groups.items()
        # A job can give the library other numbers than the launcher's.
        if all(one.own_rank == rank or not one.HasField("own_rank") for rank, one in group.items())
    }
    marked = {rank: _marked(evidence, report) for rank, report in reports.items()}
    for rank in evidence.finished & RankSet(by_rank):
        marked[rank] += _stray_messages(rank, recorded, marked)
    gpu_groups = _mark_gpu_work(states, recorded, members, marked)
    in_compiled = RankSet(rank for rank, one in by_rank.items() if "mpi" in one.started)
    for (group, order), call in blocking(marked).items():
        if group in members:
            # A rank's MPI calls go to one of two recorders, which number their groups apart.
            others = {"mpi": evidence.world - in_compiled, "mpi4py": in_compiled}
            seen = members[group] - others.get(call.library, NOBODY)
            rows = list(recorded.rows(group, order, seen, marked))
            ledger = Ledger(SOURCE, order, call.library, members[group], rows, group)
            if group in gpu_groups:  # there we infer which calls are unfinished
                ledger = replace(ledger, limit="likely", on_gpu=True)
            yield ledger
    yield from _without_a_group(evidence, marked, set(members))


def _has_calls(recording: Recording) -> bool:
    """Horovod's calls only give lines to the operations in its own queue."""
    calls = (call for call in recording.open if call.library != "horovod")
    return bool(recording.groups or recording.recent or next(calls, None))


def _marked(evidence: Evidence, report: RankReport) -> list[Marked]:
    if not (report.recording.open or report.HasField("ending")):
        return []
    waited = waited_on(evidence, report)
    marked = [
        Marked(call, Stage.RUNNING, None if _is_posting_a_batch(evidence, report, call) else True)
        for call in waited
        if call.kind != STARTUP
    ]
    keys = {(c.group, c.kind, c.sequence, c.peer, c.tag, c.thread) for c in waited}
    for call in report.recording.open:
        if (call.group, call.kind, call.sequence, call.peer, call.tag, call.thread) in keys:
            continue
        # MPI advances a request only while the rank is inside one of its calls.
        is_left = call.kind != COLLECTIVE or (call.library in _MPI and not waited)
        stage = Stage.POSTED if is_left else Stage.RUNNING
        has_yet_to_begin = is_still_computing(evidence, report, call)
        marked.append(Marked(call, Stage.MISSING if has_yet_to_begin else stage))
    return marked


def _stray_messages(sender: int, recorded: Recordings, marked: _Marks) -> list[Marked]:
    """A finished rank's sends that fit no receive of a peer that waits to hear from it.

    A small message leaves without its receiver. So a wrong tag or communicator blocks the receiver
    alone, and the sender would seem to have left early. Instead it counts as still in that send.
    """
    unreceived: dict[tuple[str, int], list[Call]] = {}
    for send in recorded.by_rank[sender].recent:
        is_send = send.kind == SEND and send.library in _MPI and send.HasField("peer")
        if is_send and send.peer in recorded.by_rank:
            theirs = recorded.groups[send.group].get(send.peer, Group())
            if send.sequence > theirs.received.get(sender, 0):
                unreceived.setdefault((send.group, send.peer), []).append(send)
    strays = []
    for (group, peer), sends in unreceived.items():
        receives = [
            one
            for one in marked[peer]
            if one.call.kind == RECEIVE
            and (one.call.peer == sender or not one.call.HasField("peer"))
        ]
        tags = {send.tag for send in sends}
        calls = (one.call for one in receives if one.call.group == group)
        is_taken = any(call.tag in tags or not call.HasField("tag") for call in calls)
        is_awaited = any(one.blocks and one.call.HasField("peer") for one in receives)
        if is_awaited and not is_taken and recorded.by_rank[peer].counts_messages:
            strays.append(Marked(sends[0], Stage.RETURNED, True))
    return strays[:1]


def _is_posting_a_batch(evidence: Evidence, report: RankReport, call: Call) -> bool:
    """The rest of such a batch is not recorded yet, and may hold what the rank's peers wait for."""
    if call.name != _BATCH:
        return False
    stacks = (evidence.stack(thread.stack) for thread in report.process.threads)
    return any(frame.function == _BATCH for stack in stacks for frame in stack)


def _mark_gpu_work(
    states: ThreadStates, recorded: Recordings, members: dict[str, RankSet], marked: _Marks
) -> set[str]:
    """Add the calls that have returned and cannot have finished. Returns their groups.

    We see only that an NCCL call has returned. It is unfinished if some member has not enqueued a
    match for it. A barrier has no tensor, so it is on a GPU if its group's other calls are.
    """
    returned = {rank: list(filter(on_gpu, one.recent)) for rank, one in recorded.by_rank.items()}
    groups = {call.group for calls in returned.values() for call in calls} & members.keys()
    begun = {r: [m._replace(blocks=False) for m in ms] for r, ms in marked.items() if groups}
    unmatched: dict[str, int] = {}
    for name in groups:
        rows = list(recorded.rows(name, Order.BY_NUMBER, members[name], begun))
        unmatched[name] = first_unmatched(Ledger(SOURCE, Order.BY_NUMBER, "", members[name], rows))

    def is_unfinished(rank: int, call: Call) -> bool:
        if call.kind == COLLECTIVE:
            return call.sequence >= unmatched[call.group]
        peer = recorded.by_rank.get(call.peer) if call.HasField("peer") else None
        theirs = recorded.groups[call.group].get(call.peer, Group())
        count = (theirs.sent if call.kind == RECEIVE else theirs.received).get(rank, 0)
        return peer is not None and peer.counts_messages and count < call.sequence

    for rank, calls in returned.items():
        calls = [call for call in calls if call.group in groups and is_unfinished(rank, call)]
        if calls:
            queued = [m for m in marked[rank] if m.call.group in groups and m.blocks]
            marked[rank] = [one for one in marked[rank] if one not in queued]
            is_working = not queued and states.of(rank).state is State.WORKING
            marked[rank] += in_gpu_order([*calls, *(one.call for one in queued)], is_working)
    return groups


def _without_a_group(evidence: Evidence, marked: _Marks, groups: set[str]) -> Iterator[Ledger]:
    """The calls whose group is unknown. It may reach beyond the job, so they prove no cycle."""
    alike: dict[str, dict[int, Call]] = {}
    for rank, calls in marked.items():
        for one in calls:
            if one.blocks and one.call.group not in groups:
                alike.setdefault(one.call.name, {})[rank] = one.call
    for by_rank in alike.values():
        call = max(by_rank.values(), key=lambda call: call.age_s)
        rows = [Row(RankSet(by_rank), [entry_of(Marked(call, Stage.RUNNING, None))])]
        ledger = Ledger(SOURCE, Order.UNGROUPED, call.library, evidence.world, rows)
        yield replace(ledger, limit="possible" if call.omitted else "likely")
