"""Waits whose other side no source shows. They fall to the ranks that are outside communication."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from hvd_debug_proto.report_pb2 import COLLECTIVE, RankReport, StackCall

from ...ranks import RankSet
from ...verdict import Confidence
from ..graph import Wait
from ..ledger import NOBODY, Ledger, Order, Stage
from ..ranks.states import State, ThreadStates
from ..ranks.threads import SLEEPS


class Outside:
    """The ranks that are not seen to wait. The `halted` are stopped or have failed."""

    def __init__(
        self, states: ThreadStates, ledgers: Sequence[Ledger], explained: RankSet, halted: RankSet
    ) -> None:
        """`ledgers` are the lesser sources'. They speak for the ranks that are not `explained`."""
        # The output may be old, so it does not excuse a rank that its stack shows outside.
        waiting = RankSet.union([explained, *(one.waiting() for one in ledgers if not one.stall)])
        self._states, self._waiting, self._halted = states, waiting - halted, halted
        self._evidence = evidence = states.evidence
        self._others = evidence.with_any_stack - waiting - halted
        self._unsure = evidence.world - self._others - waiting - halted
        self._calls = [  # each such ledger has one row: the ranks that are in one call
            (ledger, ranks, ledger.rows[0].entries[0])
            for ledger in ledgers
            if ledger.order is Order.UNGROUPED and (ranks := ledger.waiting() - explained - halted)
        ]
        self._on_cpu = [(ranks, entry) for ledger, ranks, entry in self._calls if not ledger.on_gpu]

    def waits(self) -> Iterator[Wait]:
        in_messages = RankSet.union(ranks for ranks, e in self._on_cpu if e.kind != COLLECTIVE)
        for ledger, ranks, entry in self._calls:
            outside, limit = self._plainest
            awaited = outside & ledger.members
            if ledger.on_gpu:
                awaited, limit = self._holding_up_a_gpu(awaited, limit)
            if entry.stage is Stage.POSTED and not awaited:
                continue  # it may be healthy work, and no other rank suggests otherwise
            if not (outside or self._unsure or ledger.on_gpu):
                is_exchange = entry.kind != COLLECTIVE and len(in_messages) > 1
                awaited = in_messages if is_exchange else self._waiting - ranks
            limit = limit if awaited else "possible"
            world = self._evidence.world
            yield Wait(ledger, entry, ranks, awaited, world, self._unsure, limit=limit)

    def complete(self, wait: Wait) -> Wait:
        """If no known member is seen to be late, suspect the unknown ones that are outside."""
        ledger, states = wait.ledger, self._states
        is_whole = ledger.is_whole or wait.awaited
        unlisted = NOBODY if is_whole else self._evidence.world - wait.members
        if not (wait.unsure or unlisted) or wait.disagrees or not wait.is_grouped or ledger.stall:
            return wait
        if wait.awaited & self._halted or states.among(wait.awaited - self._waiting, State.WORKING):
            return wait
        suspects = ((wait.unsure | unlisted) & self._others) - wait.awaited
        limit: Confidence = "likely"
        if ledger.on_gpu or unlisted:  # they may have enqueued their part, or have none
            suspects, limit = states.among(suspects, State.WORKING), "possible"
        if not (suspects or wait.awaited):  # or else those that their stacks show in another call
            elsewhere = (ranks for ranks, call in self._on_cpu if call.name not in wait.operations)
            suspects, limit = wait.unsure & RankSet.union(elsewhere), "possible"
        return replace(wait, awaited=wait.awaited | suspects, limit=limit) if suspects else wait

    @cached_property
    def _plainest(self) -> tuple[RankSet, Confidence]:
        """The ranks outside that explain a wait best.

        A rank that works inside a step may be waiting there too, while its input is fetched ahead.
        So it is named only when no plainer cause is left.
        """
        evidence, others = self._evidence, self._others
        loading = evidence.where(lambda r: r.stack_call.step == StackCall.LOADING, others)
        computing = evidence.where(lambda r: r.stack_call.step == StackCall.COMPUTING, others)
        # Workers may finish one by one, so those explain a wait only if nobody else does.
        plain = ((others - loading - computing) | self._halted) - evidence.finished or loading
        plain = plain or (others | self._halted) & evidence.finished
        return (plain, "likely") if plain or not computing else (computing, "possible")

    def _holding_up_a_gpu(self, ranks: RankSet, limit: Confidence) -> tuple[RankSet, Confidence]:
        """Skip ranks of unknown state whose GPU is busy: they may be in the same collective.

        One long sleep is no such wait, and the GPU's load may be another program's.
        The rest are only suspects unless their GPUs are idle and no count of theirs says otherwise.
        """
        states, reports = self._states, self._evidence.reports
        busy = {rank: states.gpu_is_busy(reports[rank]) for rank in ranks & self._evidence.reported}
        with_work = RankSet(r for r in busy if busy[r] and not self._sleeps_long(reports[r]))
        ranks -= states.among(with_work - self._halted, State.UNKNOWN)
        is_sure = all(
            busy[rank] is False
            and not (reports[rank].recording.groups or reports[rank].flight_recorder.groups)
            for rank in ranks & self._evidence.reported
        )
        return ranks, limit if is_sure else "possible"

    def _sleeps_long(self, report: RankReport) -> bool:
        """Whether its main thread stays in one timed sleep. A driver's naps are short."""
        threads = report.process.threads
        is_long = report.progress.asleep_s >= self._evidence.threshold_s / 2
        return bool(threads) and threads[0].system_call.name in SLEEPS and is_long
