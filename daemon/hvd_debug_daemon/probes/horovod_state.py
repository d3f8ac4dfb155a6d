"""What one read of Horovod's memory shows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from hvd_debug_proto.report_pb2 import Horovod


class Entry(NamedTuple):
    # Addresses that stay fixed while it is pending, and often differ when its name comes again.
    instance: tuple[int, ...]
    started: float | None  # by the stall inspector, on time.monotonic()


class Request(NamedTuple):
    shape: str
    dtype: str
    device: str
    root: int | None


class Negotiation(NamedTuple):
    started: float
    requests: dict[int, Request]  # by global rank


class ProcessSet(NamedTuple):
    rank: int
    members: tuple[int, ...]
    pending: dict[str, Entry]
    negotiations: dict[str, Negotiation]
    stall_warning_s: int
    # The response cache's most recently used entry, which is reallocated at each use, and its size.
    cache_head: int
    cache_size: int
    cache_head_at: int


class State(NamedTuple):
    phase: Horovod.Phase.ValueType
    sets: Mapping[int, ProcessSet] = {}
    cycle_started: float | None = None
    handles: int | None = None  # grows with each PyTorch operation that is submitted
