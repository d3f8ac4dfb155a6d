"""PyTorch's Flight Recorder, which also sees the collectives that compiled code makes.

It knows which calls are unfinished, and not which of them a thread waits for.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from hvd_debug_proto.flight import LIBRARY, MAX_TENSORS
from hvd_debug_proto.report_pb2 import COLLECTIVE, STARTUP, Call, Group, RankReport

from ...ranks import RankSet
from ..evidence import Evidence
from ..ledger import Entry, Ledger, Order, Row, Stage
from ..ranks.calls import waited_on
from ..ranks.states import State, ThreadStates
from .recordings import Marked, Recordings, blocking, entry_of, in_gpu_order, on_gpu

SOURCE = "flight"
# PyTorch names the groups of a job by a number or a hash. The user names any other.
_OF_THE_JOB = re.compile(r"[^:]*:[0-9a-f]+(@\d+)?\+?")
_UNTITLED = ("default_pg", "undefined")


def ledgers(states: ThreadStates) -> Iterator[Ledger]:
    evidence = states.evidence
    yield from _first_meeting(states)
    recording = evidence.where(
        lambda r: r.flight_recorder.groups, evidence.having("flight_recorder")
    )
    reports = {rank: evidence.reports[rank] for rank in recording}
    by_rank = {rank: report.flight_recorder for rank, report in reports.items()}
    recorded = Recordings(by_rank, Stage.DONE, _entry_of)
    marked = {rank: _marked(states, one) for rank, one in reports.items() if by_rank[rank].open}
    for (name, order), call in blocking(marked).items():
        users = recorded.groups.get(name)
        if not users:
            continue
        group = next(iter(users.values()))
        title = "" if group.description in _UNTITLED else group.description
        ledger = Ledger(
            SOURCE, order, LIBRARY, RankSet(users), (), name, title, on_gpu=on_gpu(call)
        )
        members = evidence.members(group.members)
        if _is_foreign(name, members - (evidence.world - recording), users):
            for rank in users:
                own = list(recorded.rows(name, order, RankSet.one(rank), marked))
                own = [r._replace(entries=[e._replace(peer=None) for e in r.entries]) for r in own]
                yield replace(ledger, members=RankSet.one(rank), rows=own, is_whole=False)
            continue
        # Gloo does not record the members of a subgroup. We know those that have used it.
        ledger = replace(ledger, members=members or ledger.members, is_whole=bool(members))
        # Each backend has a recorder of its own, which may be off or unreadable.
        seen = RankSet(users) | RankSet(
            rank
            for rank in members - RankSet(users)
            if rank in by_rank and any(g.backend == group.backend for g in by_rank[rank].groups)
        )
        yield replace(ledger, rows=list(recorded.rows(name, order, seen, marked)))


def _first_meeting(states: ThreadStates) -> Iterator[Ledger]:
    """With NCCL, init_process_group may return at once, and the first collective wait instead.

    That one has no entry before all have come. So it is known by ranks that have made a group, have
    no entry, and all wait, while others have made none.
    """
    evidence = states.evidence
    having = evidence.having("flight_recorder")
    joined = evidence.where(lambda r: r.flight_recorder.started and not r.recording.groups, having)
    calls = [call for rank in joined if (call := states.stack_call(rank)) and call.frozen]
    if not joined or len(calls) < len(joined):
        return
    absent = evidence.where(
        lambda r: not (r.flight_recorder.groups or r.recording.groups or r.gaps),
        states.among(evidence.with_stacks - joined, State.WORKING),
    )
    if absent and absent | joined == evidence.world:
        entry = Entry("init_process_group", max(call.age_s for call in calls), kind=STARTUP)
        rows = [Row(joined, [entry]), Row(absent)]
        yield Ledger(SOURCE, Order.BY_NAME, LIBRARY, evidence.world, rows, limit="likely")


def _is_foreign(name: str, members: RankSet, users: Mapping[int, Group]) -> bool:
    """Whether the group's numbers may not be the job's ranks, as in one that joins two jobs."""
    is_used_by_all = members <= RankSet(users) and not name.endswith(":")
    return not (_OF_THE_JOB.fullmatch(name) or is_used_by_all)


def _marked(states: ThreadStates, report: RankReport) -> list[Marked]:
    calls = report.flight_recorder.open
    is_working = states.of(report.identity.rank).state is State.WORKING
    marked = _on_the_gpu(states, report, is_working)
    # Gloo's groups advance each on its own. So the rank may wait for the oldest call of any.
    oldest = {call.group: call for call in reversed(calls) if not on_gpu(call)}
    is_held = bool(oldest) and not is_working and not _waits_elsewhere(states, report)
    for call in calls:
        if not on_gpu(call):
            blocks = is_held and call == oldest[call.group] and (len(oldest) == 1 or None)
            marked.append(Marked(call, Stage.RUNNING, blocks))
    return marked


def _on_the_gpu(states: ThreadStates, report: RankReport, is_working: bool) -> list[Marked]:
    """Mark its NCCL calls. A message that a CUDA graph has captured stays open for ever."""
    calls = list(filter(on_gpu, report.flight_recorder.open))
    messages = [call for call in calls if call.kind != COLLECTIVE]
    if len(messages) == len(calls) and _waits_for_no_message(states, report, messages):
        return [Marked(call, Stage.POSTED) for call in calls]
    # A lone message may be an irecv that nobody waits for yet. A busy GPU does not tell that from
    # a wait, so a stack must show the rank in a call.
    call = states.of(report.identity.rank).call
    is_guessed = call and call.name == "a wait for the GPU" and not report.native_threads
    if is_guessed and len(calls) == len(messages) == 1:
        return [Marked(calls[0], Stage.RUNNING, None)]
    # A message does not hold up the rest if a later call has completed.
    done_s = min((c.age_s for c in report.flight_recorder.recent if on_gpu(c)), default=math.inf)
    passed = [call for call in messages if call.age_s > done_s]
    later = [call for call in calls if call.kind == COLLECTIVE or call.age_s <= done_s]
    if is_working or not later:
        return list(in_gpu_order(calls, is_working))
    return [*(Marked(call, Stage.RUNNING, None) for call in passed), *in_gpu_order(later, False)]


def _waits_for_no_message(states: ThreadStates, report: RankReport, messages: list[Call]) -> bool:
    evidence = states.evidence
    if not (evidence.has_moved(report) or evidence.runs_python(report)):
        # A message under way keeps the GPU busy, unless its call is still connecting to the peer.
        return states.gpu_is_busy(report) is False and report.stack_call.library != LIBRARY
    # The rank goes on. Only a peer's record could show that these are unanswered and not captured.
    has_failed = report.HasField("ending") and report.identity.rank not in evidence.finished
    peers = (evidence.reports[call.peer] for call in messages if call.peer in evidence.reports)
    is_held = has_failed or report.stack_call.frozen
    return not is_held and not any(peer.flight_recorder.groups for peer in peers)


def _waits_elsewhere(states: ThreadStates, report: RankReport) -> bool:
    """Whether our recorder shows it in a call that Gloo's does not record, such as a receive."""
    calls = waited_on(states.evidence, report)
    return bool(calls) and all(c.kind != COLLECTIVE or c.library != LIBRARY for c in calls)


def _entry_of(marked: Marked) -> Entry:
    """All of a rank's messages are numbered together, and those of one batch alike."""
    call, entry = marked.call, entry_of(marked)
    if marked.order is Order.BY_NUMBER:
        return entry
    arguments = {"elements": str(_elements(call.inputs[0]))} if call.inputs else {}
    return entry._replace(number=0, batch=call.sequence, arguments=arguments)


def sent_and_expected(evidence: Evidence, ledger: Ledger, number: int) -> tuple[int, int] | None:
    """The elements in all members' inputs to a collective, and in their outputs, if known."""
    calls = [
        call
        for rank in ledger.members & evidence.reported
        for recording in [evidence.reports[rank].flight_recorder]
        for call in (*recording.open, *recording.recent)
        if (call.group, call.kind, call.sequence) == (ledger.group, COLLECTIVE, number)
        and 0 < len(call.inputs) == len(call.outputs) < MAX_TENSORS  # or some are left out
    ]
    if not ledger.is_whole or len(calls) != len(ledger.members):
        return None
    return (
        sum(_elements(tensor) for call in calls for tensor in call.inputs),
        sum(_elements(tensor) for call in calls for tensor in call.outputs),
    )


def _elements(tensor: str) -> int:
    """Of a description such as "float32[4, 8]"."""
    return math.prod(map(int, re.findall(r"\d{1,18}", tensor.partition("[")[2])[:64]))
