"""What one read of Horovod's memory shows."""

from __future__ import annotations

from dataclasses import dataclass, field

from hvd_debug_proto.report_pb2 import Horovod


@dataclass(frozen=True)
class Entry:
    # Addresses that stay fixed while it is pending, and often differ when its name comes again.
    instance: tuple[int, ...]
    started: float | None  # by the stall inspector, on time.monotonic()


@dataclass(frozen=True)
class Request:
    shape: str
    dtype: str
    device: str
    root: int | None


@dataclass(frozen=True)
class Negotiation:
    started: float
    requests: dict[int, Request]  # by global rank


@dataclass(frozen=True)
class ProcessSet:
    rank: int
    members: tuple[int, ...]
    pending: dict[str, Entry]
    negotiations: dict[str, Negotiation]
    stall_warning_s: int
    # The response cache's most recently used entry, which is reallocated at each use, and its size.
    cache_head: int
    cache_size: int


@dataclass(frozen=True)
class State:
    phase: Horovod.Phase.ValueType
    sets: dict[int, ProcessSet] = field(default_factory=dict)
    cycle_started: float | None = None
    handles: int = 0  # grows with each PyTorch operation that is submitted
