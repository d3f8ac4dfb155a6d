"""A failure, whichever source shows it, and the words and advice for each kind."""

from __future__ import annotations

import signal
from dataclasses import dataclass

from hvd_debug_proto.output_pb2 import Error

from ...ranks import RankSet, named
from ...verdict import Confidence, Kind, Location
from ...wording import signal_name
from ..waits.graph import NOBODY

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
}


@dataclass(frozen=True)
class Failure:
    ranks: RankSet  # empty if the source does not say
    what: str  # for a crash it completes "Rank 2 ..."; otherwise it is the whole summary
    topics: tuple[str, ...]  # rows of the table in advice.py
    confidence: Confidence = "certain"
    kind: Kind = "crashed"
    location: Location | None = None
    # An ordinary exit is a failure only if another rank waits for it.
    is_error: bool = True
    victims: RankSet = NOBODY  # ranks whose own errors follow from it
    operations: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    def summary(self, who: str = "") -> str:
        who = who or (named(self.ranks) if self.ranks else "a rank")
        return f"{who} {self.what}" if self.kind == "crashed" else self.what


def advice_for(error: Error.Kind.ValueType, killed_by: int = 0) -> tuple[str, ...]:
    if error in _ADVICE or not killed_by:
        return _ADVICE.get(error, ("own_error",))
    return ("sigkill",) if killed_by == signal.SIGKILL else ("native_crash",)


def was_killed_by(number: int) -> str:
    return f"was killed by {signal_name(number)}"
