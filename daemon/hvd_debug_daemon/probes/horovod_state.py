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


class Cache(NamedTuple):
    """The response cache. Its most recently used entry, the head, is reallocated at each use."""

    head: int
    size: int
    head_at: int
    size_at: int

    def was_used_since(self, before: Cache) -> bool:
        """A new head with a smaller size is no use: the inspector has evicted a stalled tensor."""
        return self.head != before.head and self.size >= before.size


class ProcessSet(NamedTuple):
    rank: int
    members: tuple[int, ...]
    pending: dict[str, Entry]
    negotiations: dict[str, Negotiation]
    stall_warning_s: int
    cache: Cache
    queue_size_at: int = 0  # the address of the number of pending operations


class OnDevice(NamedTuple):
    """The operations that have been launched on the GPU and have not finished."""

    operations: int
    position: tuple[int, int]  # changes whenever one is taken up


class State(NamedTuple):
    phase: Horovod.Phase.ValueType
    sets: Mapping[int, ProcessSet] = {}
    cycle_started: float | None = None
    handles: int | None = None  # grows with each PyTorch operation that is submitted
    on_device: OnDevice | None = None
    handles_at: tuple[int, ...] = ()  # the addresses of the counters that `handles` adds up
