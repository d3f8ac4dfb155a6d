"""Finds the failure that began a job's end, among the events of any one source.

One failure brings on many. Peers lose their connections or time out, and the launcher signals
whoever is left. So an event counts only if nothing before it could have caused it.
"""

from __future__ import annotations

import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum, auto
from typing import NamedTuple

from hvd_debug_proto.output_pb2 import Error

from ...ranks import RankSet, named
from ...verdict import Confidence, Kind, Location
from ..ledger import NOBODY

# The rows of advice for each kind of error. Any other error gets "own_error".
_ADVICE = {
    Error.ARGUMENTS_DIFFER: ("same_arguments",),
    Error.DEVICES_DIFFER: ("same_device",),
    Error.OPERATIONS_DIFFER: ("same_path", "uneven_steps"),
    Error.CANNOT_CONNECT: ("interface", "firewall"),
    Error.FABRIC: ("fabric", "nccl_debug"),
    Error.NCCL_SYSTEM: ("nccl_debug", "nccl_system"),
    Error.GPU_MEMORY: ("gpu_memory",),
    Error.HOST_MEMORY: ("host_memory",),
    Error.GPU_FAULT: ("gpu_fault",),
    Error.MAY_HAVE_WAITED: ("earlier_error",),
}


@dataclass(frozen=True)
class Failure:
    what: str  # for a crash it completes "Rank 2 ..."; otherwise it is the whole summary
    topics: tuple[str, ...]  # rows of the table in advice.py
    confidence: Confidence = "certain"
    kind: Kind = "crashed"
    ranks: RankSet = NOBODY  # empty if the source does not say
    location: Location | None = None
    # An ordinary exit is a failure only if another rank waits for it.
    is_error: bool = True
    victims: RankSet = NOBODY  # ranks whose own errors follow from it
    operations: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    traceback: tuple[str, ...] = ()

    def summary(self, who: str = "") -> str:
        who = who or (named(self.ranks) if self.ranks else "a rank")
        return f"{who} {self.what}" if self.kind == "crashed" else self.what


class Role(IntEnum):
    """What an event says of itself. Of two in unknown order, the first here is the cause."""

    DISAGREEMENT = auto()
    OWN = auto()  # an error or a crash of the rank's own
    GAVE_UP = auto()  # a stall or a time-out, of which the waits show the cause
    KILLED = auto()  # by a signal that a launcher also sends
    LOST = auto()
    NETWORK = auto()
    OUTLIVED = auto()  # an error after which the job seemed to go on
    VICTIM = auto()
    EXITED = auto()  # with no error shown
    CANCELLED = auto()


# These end a job. The rest are often heard of before their causes, so they explain nothing.
_ENDS_A_JOB = (Role.DISAGREEMENT, Role.OWN, Role.GAVE_UP, Role.KILLED, Role.CANCELLED)


class Moment(NamedTuple):
    """When an event happened. Positions compare within one `clock`, and times across clocks."""

    clock: int
    earliest: float
    felt: float  # from when other ranks can have noticed it
    time: float = 0.0  # 0 if unknown


class Event(NamedTuple):
    role: Role
    moment: Moment
    failure: Failure | None = None
    ranks: Sequence[int] = ()
    gist: object = None  # what two ranks' copies of one error share; None if it has no copies


def first_causes(events: Sequence[Event]) -> list[Failure]:
    """The failures in the strongest role among the events that nothing surely precedes."""
    is_first = _not_after([e for e in events if e.role in _ENDS_A_JOB])
    # Whatever went wrong before a stall explains it.
    is_first_sign = _not_after([e for e in events if e.role not in (Role.OUTLIVED, Role.VICTIM)])
    causes = [e for e in events if (is_first_sign if e.role is Role.GAVE_UP else is_first)(e)]
    role = min((event.role for event in causes), default=None)
    firsts: dict[object, Event] = {}
    for event in causes:
        if event.role is role and event.failure and (event.gist is not None or not firsts):
            firsts.setdefault(event.gist, event)
    clocks = [event.moment.clock for event in firsts.values()]
    failures = [_with_copies(e, events) for e in firsts.values() if e.moment.clock == clocks[0]]
    if len(set(clocks)) > 1:
        note = "another log has a different failure, and their order is unknown"
        return [replace(f, confidence="possible", notes=(*f.notes, note)) for f in failures]
    return failures


def _not_after(events: Sequence[Event]) -> Callable[[Event], bool]:
    """A test that none of these events is known to come before another."""
    moments = sorted((event.moment for event in events), key=lambda moment: -moment.felt)
    first_on_clock = {moment.clock: moment.felt for moment in moments}
    timed = min((m for m in moments if m.time), key=lambda m: m.time, default=None)

    def test(event: Event) -> bool:
        clock, earliest, _, time = event.moment
        is_later_by_time = timed and timed.clock != clock and timed.time < time
        return not is_later_by_time and earliest <= first_on_clock.get(clock, earliest)

    return test


def _with_copies(first: Event, events: Sequence[Event]) -> Failure:
    """Add the ranks that met the same error, however much later."""
    same = [e for e in events if (e.role, e.gist) == (first.role, first.gist) and e.gist]
    copies = [event.failure for event in (first, *same) if event.failure]
    return replace(
        next((copy for copy in copies if copy.location), copies[0]),
        ranks=RankSet(rank for event in (first, *same) for rank in event.ranks),
        operations=tuple(dict.fromkeys(name for copy in copies for name in copy.operations)),
    )


def disagreement(message: str, error: Error.Kind.ValueType) -> Failure:
    return Failure(
        f"ranks disagree about an operation: {message.rstrip('.')}",
        advice_for(error),
        kind="diverged" if error == Error.OPERATIONS_DIFFER else "mismatch",
        notes=("either side can print this error, so it does not show which is the odd one",),
    )


def advice_for(error: Error.Kind.ValueType, killed_by: int = 0) -> tuple[str, ...]:
    if error in _ADVICE or not killed_by:
        return _ADVICE.get(error, ("own_error",))
    return ("sigkill",) if killed_by == signal.SIGKILL else ("native_crash",)
