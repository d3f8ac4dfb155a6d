"""Turns successive reads of Horovod's queues into ages, and notices completed operations."""

from __future__ import annotations

from functools import cache, partial

from hvd_debug_proto.parts import add_members, add_names
from hvd_debug_proto.report_pb2 import Arguments, Horovod, Parts

from ..probes.horovod import State
from ..probes.horovod_queues import Entry, ProcessSet

_MIN_WAIT_S = 1.0


class QueueHistory:
    def __init__(self) -> None:
        self.state: State | None = None
        self.read_at = 0.0
        self._phase_since = 0.0
        self._on_device_since: float | None = None
        self._starts: dict[int, dict[str, float]] = {}
        self._unchanged_since: dict[int, float] = {}

    def update(self, state: State, now: float) -> bool:
        """Takes a new read, and returns whether an operation has completed since the last."""
        if state.phase == Horovod.SHUT_DOWN and self.waiting_s() > _MIN_WAIT_S:
            return False  # a shutdown empties the queue, and what it held is the evidence
        before, self.state, self.read_at = self.state, state, now
        if before is None or before.phase != state.phase:
            self._phase_since = now
        if not (state.on_device and state.on_device.operations):
            self._on_device_since = None
        elif self._on_device_since is None or _device_advanced(before, state):
            self._on_device_since = now
        old_sets = before.sets if before else {}
        completed = before is not None and _completed(before, state)
        self._starts = {
            number: _starts(current, old_sets.get(number), self._starts.get(number, {}), now)
            for number, current in state.sets.items()
        }
        for number, current in state.sets.items():
            old = old_sets.get(number)
            if completed or old is None or old.pending.keys() != current.pending.keys():
                self._unchanged_since[number] = now
        return completed

    def waiting_s(self) -> float:
        """The age of the rank's oldest wait. A coordinator also counts the waits of others."""
        if self.state is None:
            return 0.0
        moments = [self.state.cycle_started or self.read_at, self._on_device_since or self.read_at]
        if self.state.phase == Horovod.STARTING:
            moments.append(self._phase_since)
        for number, current in self.state.sets.items():
            moments += self._starts[number].values()
            moments += (negotiation.started for negotiation in current.negotiations.values())
            if current.pending:
                moments.append(self._unchanged_since[number])
        return self._age(min(moments))

    def awaits_a_peer(self) -> bool:
        """Whether negotiation has gone on during the wait, which shows that the links work."""
        if self._on_device_since is not None:  # NCCL has links of its own
            return False
        cycle_started = self.state and self.state.cycle_started
        return bool(cycle_started) and self._age(cycle_started) < self.waiting_s() / 2

    def message(self, parts: Parts) -> Horovod | None:
        if self.state is None:
            return None
        message = Horovod(
            phase=self.state.phase,
            phase_s=self._age(self._phase_since),
            cycle_s=self._age(self.state.cycle_started),
            on_device=self.state.on_device.operations if self.state.on_device else 0,
            on_device_s=self._age(self._on_device_since),
        )
        members = cache(partial(add_members, parts))  # thousands of tensors have the same few sets
        for number, current in sorted(self.state.sets.items()):
            names = sorted(current.pending)
            negotiations = message.process_sets.add(
                id=number,
                members=members(current.members),
                pending=add_names(parts, names),
                pending_s=[self._age(self._starts[number].get(name)) for name in names],
                unchanged_s=self._age(self._unchanged_since[number]),
            ).negotiations
            for name, (started, requests) in sorted(current.negotiations.items()):
                ready = tuple(sorted(requests))
                one = negotiations.add(name=name, age_s=self._age(started), ready=members(ready))
                alike: dict[bytes, list[int]] = {}
                for rank in ready:
                    alike.setdefault(requests[rank], []).append(rank)
                for request, ranks in alike.items():
                    arguments = Arguments.FromString(request)
                    one.submissions.add(ranks=members(tuple(ranks)), arguments=arguments)
        return message

    def _age(self, moment: float | None) -> float:
        return 0.0 if moment is None else max(round(self.read_at - moment, 2), 0.0)


def _starts(
    current: ProcessSet, old: ProcessSet | None, known: dict[str, float], now: float
) -> dict[str, float]:
    """When each pending operation began, where that is known.

    The inspector forgets the start of a cached operation that outlasts its warning time, so the
    start from an earlier read is kept.
    """
    starts = {}
    for name, entry in current.pending.items():
        if entry.started is not None:
            starts[name] = entry.started
        elif old and name in known and now - known[name] > current.stall_warning_s:  # noqa: SIM102
            if _same_submission(old.pending[name], entry):
                starts[name] = known[name]
    return starts


def _same_submission(old: Entry, new: Entry | None) -> bool:
    if new is None or new.instance != old.instance:
        return False
    return old.started is None or new.started is None or old.started == new.started


def _device_advanced(before: State | None, after: State) -> bool:
    old, new = before and before.on_device, after.on_device
    return bool(old and new and (old.position != new.position or new.operations < old.operations))


def _completed(before: State, after: State) -> bool:
    if before.phase != after.phase:
        return after.phase == Horovod.RUNNING
    if _device_advanced(before, after):
        return True
    submitted = 0
    for number, old in before.sets.items():
        new = after.sets.get(number)
        if new is None or _set_completed(old, new):
            return True
        submitted += len(new.pending) - len(old.pending)
    if before.handles is None or after.handles is None:
        return False
    return after.handles - before.handles > submitted


def _set_completed(old: ProcessSet, new: ProcessSet) -> bool:
    return (
        new.cache.was_used_since(old.cache)
        or any(not _same_submission(e, new.pending.get(name)) for name, e in old.pending.items())
        or any(
            name not in new.negotiations or new.negotiations[name].started != negotiation.started
            for name, negotiation in old.negotiations.items()
        )
    )
