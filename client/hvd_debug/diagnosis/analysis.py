"""The wait-for graph of a snapshot, and which of its waits have stalled."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

from hvd_debug_proto.report_pb2 import StackCall
from hvd_debug_proto.snapshot_pb2 import Snapshot

from ..ranks import RankSet
from ..verdict import Confidence, Finding, Kind
from .evidence import Evidence
from .failures import first_failures, timed_out
from .graph import Wait, WaitGraph, ranks_of
from .ledger import JOIN, Ledger, Order
from .match import fullest, grouped_waits
from .match.ungrouped import Outside
from .ranks.heartbeats import beat_unrecorded
from .ranks.states import GPU, State, ThreadStates
from .servers import Server, server_of
from .sources import COUNTING, FALLBACKS
from .sources.file_locks import file_lock_waits
from .sources.horovod import unable_to_complete
from .stalls import stalled_waits
from .wording import describe_waits, operations_of


class Analysis:
    """Turns every source of evidence into waits. The rules read their findings from this."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.evidence = evidence = Evidence(snapshot)
        self.threads = states = ThreadStates(evidence)
        ledgers = [ledger for source in COUNTING for ledger in source(states)]
        counted = fullest(grouped_waits(evidence, ledgers), across_libraries=False)

        gave_up = timed_out(states, counted)
        self.failures = first_failures(evidence, counted, gave_up)
        self.halted = evidence.stopped | RankSet.union(failure.ranks for failure in self.failures)
        self._failed = RankSet.union(f.ranks for f in self.failures if f.is_error)

        waits = self._with_fallbacks(counted, [o for o in ledgers if o.order is Order.UNGROUPED])
        waits += file_lock_waits(evidence, ranks_of(waits))
        self.graph = graph = WaitGraph(
            self._allow_for_halted(w) for w in waits if w.ranks - self.halted or not w.ranks
        )

        self.servers: dict[int, Server] = {}  # the awaited ranks that may wait for requests
        for rank in (graph.sinks & evidence.reported) - evidence.stopped - evidence.gone:
            server = server_of(evidence, rank, graph.on(RankSet.one(rank)))
            if server and states.of(rank).state is not State.WAITING:
                self.servers[rank] = server
        self.idle_servers = RankSet(rank for rank, one in self.servers.items() if one.is_idle)
        self.idle_waits = graph.only_on(self.idle_servers)

        blocked = unable_to_complete(evidence, ledgers, counted)
        self.stalled = stalled_waits(evidence, graph.waits, self.halted, blocked) - self.idle_waits
        self.stalled |= {wait for wait in graph.waits if wait.ledger.stall or wait.ranks & gave_up}

    @property
    def readable(self) -> RankSet:
        """Ranks of which we see a stack, a queue or a recording."""
        counted = map(self.evidence.having, ("horovod", "recording", "flight_recorder"))
        return RankSet.union([self.evidence.with_stacks, *counted])

    @property
    def can_learn_more(self) -> bool:
        """Whether some rank that we can read is still running."""
        return bool(self.readable - self.evidence.gone - self.evidence.stopped)

    @cached_property
    def late(self) -> RankSet:
        """Ranks that a stalled wait awaits, and that wait for no other rank."""
        awaited = RankSet.union(wait.awaited for wait in self.stalled)
        return (self.graph.sinks & awaited) - self.idle_servers

    @cached_property
    def stuck_on_gpu(self) -> RankSet:
        """Late ranks that wait for their own GPU, which has no communication left to do."""
        calls = ((rank, self.threads.of(rank).call) for rank in self.late - self.halted)
        return RankSet(r for r, c in calls if c and c.step == StackCall.DEVICE_SYNC and c.frozen)

    def undecided_s(self, watched_s: float) -> float | None:
        """Seconds until a wait stalls; None unless one has seen no progress for `watched_s`."""
        worked = self.evidence.where(lambda r: r.progress.seen and r.progress.idle_s < watched_s)
        waits = [wait for wait in self.graph.waits if wait not in self.idle_waits]
        worked -= beat_unrecorded(self.evidence, waits)
        ages = [wait.age_s for wait in waits if not (wait.ranks | wait.awaited) & worked]
        return max(self.evidence.threshold_s - max(ages), 0.0) if ages else None

    def finding(
        self, kind: Kind, ranks: RankSet, waits: list[Wait], level: Confidence, summary: str = ""
    ) -> Finding:
        """Start a finding about `ranks` that rests on `waits`. With no ranks, all are victims."""
        waiting = self.graph.held_up_by(ranks) if ranks else self.graph.waiting
        names = operations_of(wait for wait in waits if wait.ledger.library != GPU)
        names = [name for name in names if name != JOIN] or names
        notes = describe_waits(waits)
        return Finding(kind, list(ranks), list(waiting), names, level, summary, evidence=notes)

    def _with_fallbacks(self, counted: list[Wait], ledgers: list[Ledger]) -> list[Wait]:
        """Add the waits that lesser sources show for the ranks that `counted` leaves out."""
        explained = ranks_of(counted)
        for source in FALLBACKS:
            ledgers += source(self.threads, explained | self._failed)
        outside = Outside(self.threads, ledgers, explained, self.halted)
        lesser = [*grouped_waits(self.evidence, ledgers), *outside.waits()]
        return list(map(outside.complete, [*counted, *fullest(lesser, across_libraries=True)]))

    def _allow_for_halted(self, wait: Wait) -> Wait:
        """Make a stopped or dead rank awaited instead of waiting.

        It holds up even what it has submitted. In Horovod it holds up everything, as one thread
        negotiates all the process sets.
        """
        # A failure explains a stall in the output, whatever else the messages suggest. After one,
        # the other ranks' compiled exit handlers pair up with the wrong calls.
        is_at_exit = wait.ledger.library == "mpi" and wait.ranks & self.evidence.finished
        has_failed = any(failure.is_error for failure in self.failures)
        if (wait.ledger.stall and has_failed) or (is_at_exit and self._failed):
            return replace(wait, ranks=wait.ranks - self._failed, awaited=self._failed)
        is_horovod = wait.ledger.library == "horovod"
        in_the_way = self.halted & (self.evidence.world if is_horovod else wait.members)
        if wait.awaited and not is_horovod:
            in_the_way &= wait.ranks | wait.unsure
        ranks, unsure = wait.ranks - self.halted, wait.unsure - self.halted
        return replace(wait, ranks=ranks, awaited=wait.awaited | in_the_way, unsure=unsure)
