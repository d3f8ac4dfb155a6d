"""Horovod's pending queues, read from the rank's memory without symbols and without a pause.

The offsets are those of Horovod 0.28.1 on 64-bit libstdc++. None is trusted: the structures
point back at each other, and a build in which they do not is reported as unreadable.
"""

from __future__ import annotations

import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from hvd_debug_proto.report_pb2 import Horovod

from .errors import Unreadable
from .memory import MAP_SIZE, MAX_ITEMS, Image, Invalid, Memory

T = TypeVar("T")

EXTENSION = re.compile(r"/horovod/.*mpi_lib[^/]*\.so$")

# The global state starts with a 150 MB timeline buffer, so the rest lies at the end of .bss.
_TAIL = 16384
_LAST_CYCLE_START = 200  # from id_to_process_set_; initialization_done follows it
_TENSOR_QUEUE = 16  # in ProcessSet, after shared_ptr<Controller>
_STRING = 32  # sizeof(std::string)
# In Controller:
_INITIALIZED = 24  # then rank, local rank, cross rank and size, from 28
_GLOBAL_RANKS = 56
_STALL_WARNING_TIME = 204
_CACHED_TENSORS = 216
_UNCACHED_TENSORS = 272
_RESPONSE_CACHE_REFERENCE = 328
_MESSAGE_TABLE = 336
_TENSOR_QUEUE_REFERENCE = 392
# In Request:
_REQUEST = 104
_REQUEST_SHAPE = 56

_ATTEMPTS = 5
_DTYPES = "uint8 int8 uint16 int16 int32 int64 float16 float32 float64 bool".split()  # noqa: SIM905
_ALLREDUCE, _BROADCAST, _ADASUM, _REDUCESCATTER = 0, 2, 4, 7


class Busy(Exception):
    """The queue changed during every attempt to read it, so operations are flowing."""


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


def read(memory: Memory, extensions: list[int], *, requests: bool) -> State:
    """The state of the extension in use, given where each is loaded; each has a state of its own.

    `requests` also reads the coordinator's copy of each rank's arguments, which is slow.
    """
    try:
        states = [_state(memory, memory.image(start), requests) for start in extensions]
    except Invalid:
        raise Unreadable(
            "this build of Horovod keeps its queue in a layout that we do not know",
            "The verdict rests on stacks and, under `hvd-debug run`, the stall inspector's text.",
        ) from None
    return max(
        states,
        key=lambda s: (sum(len(p.pending) for p in s.sets.values()), bool(s.sets), s.phase),
    )


def _state(memory: Memory, image: Image, requests: bool) -> State:
    maps = list(memory.maps_between(max(image.data, image.end - _TAIL), image.end))
    table = next((address for address in maps if _is_set_table(memory, address)), None)
    if table is None:
        raise Invalid
    process_sets = {memory.unpack("i", key)[0]: key + 8 for key in memory.nodes(table)}
    if 0 not in process_sets:
        raise Invalid
    if not memory.word(process_sets[0]):
        return State(Horovod.LOADED)
    cycle_ns, running = memory.unpack("q?", table + _LAST_CYCLE_START)
    if not running:
        restarting = not memory.unpack("?", memory.word(process_sets[0]) + _INITIALIZED)[0]
        return State(Horovod.STARTING if restarting or not cycle_ns else Horovod.SHUT_DOWN)
    sets = {n: _process_set(memory, image, at, requests) for n, at in process_sets.items()}
    # HandleManager is a counter followed by a map. It lies after the global state.
    handles = sum(memory.unpack("I", at - 8)[0] for at in maps if at > table + _LAST_CYCLE_START)
    return State(
        Horovod.RUNNING,
        {number: found for number, found in sets.items() if found},
        _moment(cycle_ns) if cycle_ns else None,
        handles,
    )


def _is_set_table(memory: Memory, address: int) -> bool:
    """id_to_process_set_ is followed by a vector of the same ids, and each set holds a queue."""
    try:
        keys = memory.nodes(address)
        ids = sorted(memory.unpack("i", key)[0] for key in keys)
        queues = [key + 8 + _TENSOR_QUEUE for key in keys]
        return (
            ids[:1] == [0]
            and ids == sorted(memory.numbers(address + MAP_SIZE, "i"))
            and all(at in memory.maps_between(at, at + MAP_SIZE) for at in queues)
        )
    except Invalid:
        return False


def _process_set(memory: Memory, image: Image, address: int, requests: bool) -> ProcessSet | None:
    """None if this rank is not a member, or the set is still being registered."""
    controller, queue = memory.word(address), address + _TENSOR_QUEUE
    if not controller:
        return None
    vtable = memory.word(controller)
    if not image.start <= vtable < image.end:
        raise Invalid
    if memory.word(controller + _TENSOR_QUEUE_REFERENCE) != queue:
        raise Invalid
    initialized, rank, size = memory.unpack("?3xi8xi", controller + _INITIALIZED)
    if not initialized:
        return None
    if not 0 <= rank < size <= MAX_ITEMS:
        raise Invalid
    # Gloo's controller fills this vector without ever setting its size.
    members = memory.unpack(f"{size}i", memory.word(controller + _GLOBAL_RANKS))
    if not 0 <= min(members) <= max(members) < MAX_ITEMS:
        raise Invalid

    def entry(key: int) -> tuple[int, ...]:
        if not memory.string(key) or memory.string(key) != memory.string(key + _STRING):
            raise Invalid
        return (key, *memory.unpack("Q8xQ8xQ", key + 2 * _STRING))  # context, input, output

    entries = _table(memory, queue, entry)
    starts = _table(memory, controller + _CACHED_TENSORS, lambda key: _start(memory, key))
    cache = memory.word(controller + _RESPONSE_CACHE_REFERENCE)
    return ProcessSet(
        members[rank],
        members,
        {name: Entry(instance, starts.get(name)) for name, instance in entries.items()},
        _negotiations(memory, controller, members, requests),
        memory.unpack("i", controller + _STALL_WARNING_TIME)[0],
        *memory.unpack("Q8xQ", cache + 8),
    )


def _negotiations(
    memory: Memory, controller: int, members: tuple[int, ...], with_requests: bool
) -> dict[str, Negotiation]:
    def requests(key: int) -> dict[int, Request]:
        return dict(_request(memory, at, members) for at in memory.vector(key + _STRING, _REQUEST))

    starts = _table(memory, controller + _UNCACHED_TENSORS, lambda key: _start(memory, key))
    given = _table(memory, controller + _MESSAGE_TABLE, requests) if with_requests else {}
    return {name: Negotiation(started, given.get(name, {})) for name, started in starts.items()}


def _request(memory: Memory, address: int, members: tuple[int, ...]) -> tuple[int, Request]:
    rank, kind, dtype, root, device = memory.unpack("5i", address)
    if not (0 <= rank < len(members) and 0 <= dtype < len(_DTYPES)):
        raise Invalid
    if kind == _BROADCAST and not 0 <= root < len(members):
        raise Invalid
    shapes_must_agree = kind in (_ALLREDUCE, _BROADCAST, _ADASUM, _REDUCESCATTER)
    shape = str(list(memory.numbers(address + _REQUEST_SHAPE, "q")[:32]))
    return members[rank], Request(
        shape if shapes_must_agree else "",
        _DTYPES[dtype],
        "cpu" if device < 0 else "gpu",
        members[root] if kind == _BROADCAST else None,
    )


def _table(memory: Memory, address: int, value: Callable[[int], T]) -> dict[str, T]:
    """A map with string keys, accepted only when two reads in a row give the same."""
    headers = set()
    previous = None
    for attempt in range(_ATTEMPTS):
        headers.add(memory.read(address, MAP_SIZE))
        try:
            table = {memory.string(key): value(key) for key in memory.nodes(address)}
        except Invalid:
            time.sleep(0.002 * attempt)  # the writer may have lost its CPU in mid-change
            continue
        if not table or table == previous:
            return table
        previous = table
    raise Busy if len(headers) > 1 or previous else Invalid


def _start(memory: Memory, key: int) -> float:
    return _moment(memory.unpack("q", key + _STRING)[0])


def _moment(nanoseconds: int) -> float:
    """A steady_clock time, which on Linux is time.monotonic()."""
    if not 0 < nanoseconds <= time.monotonic_ns():
        raise Invalid
    return nanoseconds / 1e9
