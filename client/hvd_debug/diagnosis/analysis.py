"""The wait-for graph of a snapshot, and which of its waits have stalled."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

from hvd_debug_proto.report_pb2 import STARTUP, StackCall
from hvd_debug_proto.snapshot_pb2 import Snapshot

from ..ranks import RankSet
from .evidence import Evidence
from .failures import first_failures, timed_out
from .states import State, ThreadStates
from .waits.asynchronous.waits import with_asynchronous_waits
from .waits.graph import Wait, WaitGraph
from .waits.horovod import horovod_waits, unable_to_complete
from .waits.output import output_waits
from .waits.recorded.waits import recorded_waits
from .waits.stacks import device_waits, stack_calls, stack_waits
from .waits.startup import is_importing, startup_waits

_SETTLING_S = 5.0
_SKEW_S = 0.5  # between the start of a wait and the last completion before it


class Analysis:
    def __init__(self, snapshot: Snapshot) -> None:
        self.evidence = evidence = Evidence(snapshot)
        self.threads = ThreadStates(evidence)
        queued = horovod_waits(evidence)
        recorded = with_asynchronous_waits(evidence, self.threads, list(recorded_waits(evidence)))
        waits = [*queued, *recorded, *startup_waits(evidence)]
        explained = RankSet.union(wait.ranks for wait in waits)
        calls = stack_calls(evidence, self.threads, evidence.reported - explained)

        # A rank that dies in a long wait is a victim, so the failures depend on these waits.
        before_failures = [*recorded, *device_waits(calls)]
        self.failures = first_failures(evidence, before_failures)
        self.halted = evidence.stopped | RankSet.union(failure.ranks for failure in self.failures)
        self._timed_out = timed_out(evidence, before_failures)

        waits += stack_waits(evidence, self.threads, calls, explained, self.halted)
        waits += output_waits(evidence, [failure.ranks for failure in self.failures])
        self.graph = WaitGraph(
            self._allow_for_halted(w) for w in waits if w.ranks - self.halted or not w.ranks
        )

        threshold_s = evidence.threshold_s
        just_worked = evidence.where(
            lambda r: (
                r.progress.seen and r.progress.idle_s + r.progress.slack_s + _SKEW_S < threshold_s
            )
        )
        not_yet_idle = evidence.where(lambda report: report.progress.idle_s < threshold_s)
        proven_idle = unable_to_complete(evidence, queued) - just_worked
        self._may_work = not_yet_idle - proven_idle - self.halted
        self._importing = evidence.where(lambda report: is_importing(evidence, report))
        self._just_resumed = (
            evidence.where(
                lambda r: (
                    r.progress.HasField("unsuspended_s") and r.progress.unsuspended_s < threshold_s
                )
            )
            - self.halted
        )
        # Ranks in a call that nobody holds up, and that is so new that it may be about to return.
        self._about_to_return = (
            RankSet.union(
                wait.ranks
                for wait in self.graph.waits
                if not wait.awaited and wait.age_s < min(threshold_s, _SETTLING_S)
            )
            - self._ended
        )
        self.stalled = {wait for wait in self.graph.waits if self._has_stalled(wait)}

    @property
    def readable(self) -> RankSet:
        """Ranks of which we see a stack, a queue or a recording."""
        counted = self.evidence.where(lambda r: r.HasField("horovod") or r.HasField("recording"))
        return self.evidence.with_stacks | counted

    @property
    def can_learn_more(self) -> bool:
        """Some rank that we can read is still running."""
        return bool(self.readable - self._ended - self.evidence.stopped)

    @cached_property
    def late(self) -> RankSet:
        """Ranks that a stalled wait awaits, and that wait for no other rank."""
        return self.graph.sinks & RankSet.union(wait.awaited for wait in self.stalled)

    @cached_property
    def stuck_on_gpu(self) -> RankSet:
        """Late ranks that wait for their own GPU, which has no communication left to do."""
        calls = {rank: self.threads.of(rank).call for rank in self.late - self.halted}
        return RankSet(
            rank
            for rank, call in calls.items()
            if call and call.step == StackCall.DEVICE_SYNC and call.frozen
        )

    def state_of(self, rank: int) -> State:
        return State.WAITING if self.graph.of(rank) else self.threads.of(rank).state

    @cached_property
    def _ended(self) -> RankSet:
        return self.evidence.where(lambda report: report.ending.gone)

    def undecided_s(self, watched_s: float) -> float | None:
        """How long until a wait would count as stalled, if one has lasted through our watch."""
        worked = self.evidence.where(lambda r: r.progress.seen and r.progress.idle_s < watched_s)
        ages = [wait.age_s for wait in self.graph.waits if not (wait.ranks | wait.awaited) & worked]
        return max(self.evidence.threshold_s - max(ages), 0.0) if ages else None

    def _has_stalled(self, wait: Wait) -> bool:
        """A hang is one wait that lasts while the awaited ranks complete no operation."""
        if wait.stall is not None or wait.ranks & self._timed_out:
            return True
        if wait.age_s < self.evidence.threshold_s:
            return False
        if ((wait.awaited - self.halted) or wait.ranks) & self._just_resumed:
            return False
        if wait.kind == STARTUP:
            return not wait.awaited or bool(wait.awaited - self._importing)
        if wait.awaited & self._about_to_return:
            return False  # their stacks may be older than their queues: the next look will tell
        return not (wait.awaited or wait.ranks) & self._may_work

    def _allow_for_halted(self, wait: Wait) -> Wait:
        """A stopped or dead rank waits for nobody, and holds up even what it has submitted.

        Horovod negotiates all its process sets on one thread, so there it holds up everything.
        """
        if not self.halted:
            return wait
        involved = self.evidence.world if wait.library == "horovod" else wait.members
        in_the_way = self.halted & involved
        if wait.library != "horovod" and wait.awaited:
            in_the_way &= wait.ranks | wait.unsure
        return replace(
            wait,
            ranks=wait.ranks - self.halted,
            awaited=wait.awaited | in_the_way,
            unsure=wait.unsure - self.halted,
        )
