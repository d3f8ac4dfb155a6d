"""The tables of one Horovod process set: its pending tensors, and the coordinator's requests."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from hvd_debug_proto.report_pb2 import Arguments

from .errors import Unreadable
from .memory import MAP_SIZE, Invalid, Memory

T = TypeVar("T")

# From StallInspector, which the controller's message table follows:
_STALL_WARNING_TIME = 12
_CACHED_TENSORS = 24
_UNCACHED_TENSORS = 80
RESPONSE_CACHE_REFERENCE = 136
_MESSAGE_TABLE = 144
# In Request, the name and then the shape. Later releases add scale factors and a reduction.
_REQUEST_NAME = 24
_REQUEST_TAILS = (48, 40, 24)  # from the shape to the end

_MAP_COUNT = 24  # in std::unordered_map

_ATTEMPTS = 5
_SAMPLED_ITEMS = 256
_LARGE_TABLE = 2000
_DTYPES = "uint8 int8 uint16 int16 int32 int64 float16 float32 float64 bool".split()  # noqa: SIM905
_ALLREDUCE, _BROADCAST, _ADASUM, _REDUCESCATTER = 0, 2, 4, 7


class Entry(NamedTuple):
    # Addresses that stay fixed while it is pending, and often differ when its name comes again.
    instance: tuple[int, ...]
    started: float | None  # by the stall inspector, on time.monotonic()


class Negotiation(NamedTuple):
    started: float
    requests: dict[int, bytes]  # each global rank's `Arguments`, serialised


class Cache(NamedTuple):
    """The response cache. Its most recently used entry, the head, is reallocated at each use."""

    head_at: int
    size_at: int
    head: int = 0
    size: int = 0

    def read_again(self, memory: Memory) -> Cache:
        return self._replace(head=memory.word(self.head_at), size=memory.word(self.size_at))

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


class Busy(Exception):
    """The queue changed during every attempt to read it, so operations are flowing."""


class _Item(NamedTuple):
    """An item of a map with string keys."""

    name: str
    value: int  # its address
    string_size: int


class _Table(NamedTuple):
    header: bytes
    sample: list[_Item]
    ends: dict[int, int]  # where each value is a vector: its end, by the address of that pointer
    values: dict[str, Any]


class Tables:
    """Reads maps with string keys, which the rank may be changing.

    A read is accepted once a second read finds the same header and items. Of a large map, that
    read takes only a sample, so reading 20,000 stalled tensors again costs almost nothing.
    """

    def __init__(self) -> None:
        self._known: dict[int, _Table] = {}

    def read(
        self, memory: Memory, address: int, value: Callable[[_Item], T], *, vectors: bool = False
    ) -> dict[str, T]:
        """With `vectors`, any one value may grow, so the second read checks the end of each."""
        headers = set()
        table = self._known.pop(address, None)
        has_read = False
        for attempt in range(_ATTEMPTS):
            header = memory.read(address, MAP_SIZE)
            headers.add(header)
            if table and table.header == header and _still_holds(memory, table, value):
                if len(table.values) > _LARGE_TABLE:
                    self._known[address] = table
                return table.values
            try:
                items = _items(memory, address)
                if not items:
                    return {}
                step = math.ceil(len(items) / _SAMPLED_ITEMS)
                ends = {i.value + 8: memory.word(i.value + 8) for i in items} if vectors else {}
                values = {item.name: value(item) for item in items}
                table = _Table(header, items[::step], ends, values)
                has_read = True
            except Invalid:
                time.sleep(0.002 * attempt)  # the writer may have lost its CPU in mid-change
        if len(headers) > 1 or has_read:
            raise Busy
        if not memory.is_map(address):
            raise Invalid
        # Its items did not add up, and it did not change. Unlike `Busy`, that is no progress.
        raise Unreadable(
            "the rank was paused while changing its queue, or this build stores tensors otherwise",
            "Take another snapshot. Until the queue is read, the verdict rests on stacks.",
        )


def _still_holds(memory: Memory, table: _Table, value: Callable[[_Item], object]) -> bool:
    try:
        return all(
            memory.string(item.value - item.string_size, item.string_size) == item.name
            and value(item) == table.values[item.name]
            for item in table.sample
        ) and all(memory.word(at) == end for at, end in table.ends.items())
    except Invalid:
        return False


def read(
    memory: Memory,
    tables: Tables,
    queue: int,
    inspector: int,
    rank: int,
    members: tuple[int, ...],
    requests: bool,
) -> ProcessSet:
    """`queue` and `inspector` are the addresses of the set's TensorQueue and StallInspector."""

    def entry(item: _Item) -> tuple[int, ...]:
        if not item.name or item.name != memory.string(item.value, item.string_size):
            raise Invalid
        buffers = memory.unpack("Q8xQ8xQ", item.value + item.string_size)  # context, input, output
        return (item.value, *buffers)

    def start(item: _Item) -> float:
        return moment(memory.unpack("q", item.value)[0])

    def submitted(item: _Item) -> dict[int, bytes]:
        shape = _REQUEST_NAME + item.string_size
        return dict(_request(memory, at, at + shape, members) for at in _requests(memory, item))

    entries = tables.read(memory, queue, entry)
    starts = tables.read(memory, inspector + _CACHED_TENSORS, start)
    uncached = tables.read(memory, inspector + _UNCACHED_TENSORS, start)
    message_table = inspector + _MESSAGE_TABLE
    given = tables.read(memory, message_table, submitted, vectors=True) if requests else {}
    cache = memory.word(inspector + RESPONSE_CACHE_REFERENCE)
    # An old std::list has no size, so that of the cache's map is used.
    if not (names := next(memory.maps_between(cache, cache + 2 * MAP_SIZE), None)):
        raise Invalid
    return ProcessSet(
        members[rank],
        members,
        {name: Entry(instance, starts.get(name)) for name, instance in entries.items()},
        {name: Negotiation(started, given.get(name, {})) for name, started in uncached.items()},
        memory.unpack("i", inspector + _STALL_WARNING_TIME)[0],
        Cache(cache + 8, names + _MAP_COUNT).read_again(memory),
        queue + _MAP_COUNT,
    )


def _requests(memory: Memory, item: _Item) -> range:
    """The address of each request. Their size is the one at which the first two have its name."""
    for tail in _REQUEST_TAILS:
        with suppress(Invalid):
            found = memory.vector(item.value, _REQUEST_NAME + item.string_size + tail)
            if all(
                memory.string(at + _REQUEST_NAME, item.string_size) == item.name for at in found[:2]
            ):
                return found
    raise Invalid


def _request(
    memory: Memory, address: int, shape_at: int, members: tuple[int, ...]
) -> tuple[int, bytes]:
    rank, kind, dtype, root, device = memory.unpack("5i", address)
    if not (0 <= rank < len(members) and 0 <= dtype < len(_DTYPES)):
        raise Invalid
    if kind == _BROADCAST and not 0 <= root < len(members):
        raise Invalid
    arguments = Arguments(dtype=_DTYPES[dtype], device="cpu" if device < 0 else "gpu")
    if kind in (_ALLREDUCE, _BROADCAST, _ADASUM, _REDUCESCATTER):  # whose shapes must agree
        arguments.shape = str(list(memory.numbers(shape_at, "q")[:32]))
    if kind == _BROADCAST:
        arguments.root = members[root]
    return members[rank], arguments.SerializeToString()


def _items(memory: Memory, address: int) -> list[_Item]:
    keys = memory.nodes(address)
    size = memory.string_size(keys[0]) if keys else 0
    return [_Item(memory.string(key, size), key + size, size) for key in keys]


def moment(nanoseconds: int) -> float:
    """A steady_clock time, which on Linux is time.monotonic()."""
    if not 0 < nanoseconds <= time.monotonic_ns():
        raise Invalid
    return nanoseconds / 1e9
