"""Horovod's pending queues, read from the rank's memory without symbols and without a pause.

The offsets are those of 64-bit libstdc++; docs/supported.md lists the releases. None is trusted:
the structures point back at each other, and a build in which they do not is unreadable.
"""

from __future__ import annotations

import re
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, TypeVar

from hvd_debug_proto.report_pb2 import Horovod

from .errors import Unreadable
from .horovod_state import Cache, Entry, Negotiation, ProcessSet, Request, State
from .memory import MAP_SIZE, MAX_ITEMS, Image, Invalid, Memory

T = TypeVar("T")

EXTENSION = re.compile(r"/horovod/.*mpi_lib[^/]*\.so$")

# The global state starts with a 150 MB timeline buffer, so the rest lies at the end of .bss.
_TAIL = 16384
_LAST_CYCLE_START = 200  # from id_to_process_set_; initialization_done follows it
_TENSOR_QUEUE = 16  # in ProcessSet, after shared_ptr<Controller>
_RESPONSE_CACHE = 192
# Before 0.23 the one queue is in the global state, after last_cycle_start, initialization_done
# and shared_ptr<Controller>.
_OLD_CYCLE_START = -32
_OLD_RESPONSE_CACHE = 192
# In Controller:
_INITIALIZED = 24  # then rank, local rank, cross rank and size, from 28
_GLOBAL_RANKS = 56
_STALL_INSPECTOR = 192
_OLD_RANK = 24  # then local rank, cross rank and size
_OLD_STALL_INSPECTOR = 136
# From StallInspector, which the controller's message table follows:
_STALL_WARNING_TIME = 12
_CACHED_TENSORS = 24
_UNCACHED_TENSORS = 80
_RESPONSE_CACHE_REFERENCE = 136
_MESSAGE_TABLE = 144
# In Request, the name and then the shape. Later releases add scale factors and a reduction.
_REQUEST_NAME = 24
_REQUEST_TAILS = (48, 40, 24)  # from the shape to the end

_ATTEMPTS = 5
_DTYPES = "uint8 int8 uint16 int16 int32 int64 float16 float32 float64 bool".split()  # noqa: SIM905
_ALLREDUCE, _BROADCAST, _ADASUM, _REDUCESCATTER = 0, 2, 4, 7


class Busy(Exception):
    """The queue changed during every attempt to read it, so operations are flowing."""


class _Item(NamedTuple):
    """Of a map with string keys."""

    name: str
    value: int  # its address
    string_size: int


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


def glance(memory: Memory, known: State) -> State | None:
    """If operations have completed since `known`, a state that shows no more than that.

    It costs two words for each process set, however many tensors the model has.
    """
    sets = {}
    with suppress(Invalid):
        for number, old in known.sets.items():
            cache = _read_cache(memory, old.cache.head_at, old.cache.size_at)
            sets[number] = old._replace(pending={}, negotiations={}, cache=cache)
        if any(new.cache.was_used_since(known.sets[n].cache) for n, new in sets.items()):
            return State(known.phase, sets)
    return None


def _state(memory: Memory, image: Image, requests: bool) -> State:
    maps = list(memory.maps_between(max(image.data, image.end - _TAIL), image.end))
    table = next((address for address in maps if _is_set_table(memory, address)), None)
    if table is None:
        return _state_without_sets(memory, image, maps, requests)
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


def _state_without_sets(memory: Memory, image: Image, maps: list[int], requests: bool) -> State:
    queue = next((address for address in maps if _is_only_queue(memory, image, address)), None)
    if queue is None:
        raise Invalid
    cycle_ns, running, controller = memory.unpack("q?7xQ", queue + _OLD_CYCLE_START)
    if not controller:
        return State(Horovod.LOADED)
    if not running:
        return State(Horovod.SHUT_DOWN if cycle_ns else Horovod.STARTING)
    rank, size = memory.unpack("i8xi", controller + _OLD_RANK)
    if not 0 <= rank < size <= MAX_ITEMS:
        raise Invalid
    inspector = controller + _OLD_STALL_INSPECTOR
    world = _queues(memory, queue, inspector, rank, tuple(range(size)), requests)
    return State(Horovod.RUNNING, {0: world}, _moment(cycle_ns) if cycle_ns else None)


def _is_only_queue(memory: Memory, image: Image, address: int) -> bool:
    """Its controller points back. Until hvd.init() makes one, the deque after it must tell."""
    try:
        cycle_ns, running, controller = memory.unpack("3Q", address + _OLD_CYCLE_START)
        if not controller:
            return not (cycle_ns or running) and memory.is_deque(address + MAP_SIZE)
        cache = memory.word(controller + _OLD_STALL_INSPECTOR + _RESPONSE_CACHE_REFERENCE)
        has_our_vtable = image.start <= memory.word(controller) < image.end
        return has_our_vtable and cache == address + _OLD_RESPONSE_CACHE
    except Invalid:
        return False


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
    inspector = controller + _STALL_INSPECTOR
    if memory.word(inspector + _RESPONSE_CACHE_REFERENCE) != address + _RESPONSE_CACHE:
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
    return _queues(memory, queue, inspector, rank, members, requests)


def _queues(
    memory: Memory, queue: int, inspector: int, rank: int, members: tuple[int, ...], requests: bool
) -> ProcessSet:
    def entry(item: _Item) -> tuple[int, ...]:
        if not item.name or item.name != memory.string(item.value, item.string_size):
            raise Invalid
        buffers = memory.unpack("Q8xQ8xQ", item.value + item.string_size)  # context, input, output
        return (item.value, *buffers)

    def start(item: _Item) -> float:
        return _moment(memory.unpack("q", item.value)[0])

    def submitted(item: _Item) -> dict[int, Request]:
        shape = _REQUEST_NAME + item.string_size
        return dict(_request(memory, at, at + shape, members) for at in _requests(memory, item))

    entries = _table(memory, queue, entry)
    starts = _table(memory, inspector + _CACHED_TENSORS, start)
    uncached = _table(memory, inspector + _UNCACHED_TENSORS, start)
    given = _table(memory, inspector + _MESSAGE_TABLE, submitted) if requests else {}
    cache = memory.word(inspector + _RESPONSE_CACHE_REFERENCE)
    return ProcessSet(
        members[rank],
        members,
        {name: Entry(instance, starts.get(name)) for name, instance in entries.items()},
        {name: Negotiation(started, given.get(name, {})) for name, started in uncached.items()},
        memory.unpack("i", inspector + _STALL_WARNING_TIME)[0],
        _find_cache(memory, cache),
    )


def _find_cache(memory: Memory, cache: int) -> Cache:
    """The size is that of its map, since with old strings a list keeps none."""
    names = next(memory.maps_between(cache, cache + 2 * MAP_SIZE), None)
    if names is None:
        raise Invalid
    return _read_cache(memory, cache + 8, names + 24)


def _read_cache(memory: Memory, head_at: int, size_at: int) -> Cache:
    return Cache(memory.word(head_at), memory.word(size_at), head_at, size_at)


def _requests(memory: Memory, item: _Item) -> range:
    """The size of a request is the one at which the first two repeat the tensor's name."""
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
) -> tuple[int, Request]:
    rank, kind, dtype, root, device = memory.unpack("5i", address)
    if not (0 <= rank < len(members) and 0 <= dtype < len(_DTYPES)):
        raise Invalid
    if kind == _BROADCAST and not 0 <= root < len(members):
        raise Invalid
    shapes_must_agree = kind in (_ALLREDUCE, _BROADCAST, _ADASUM, _REDUCESCATTER)
    shape = str(list(memory.numbers(shape_at, "q")[:32]))
    return members[rank], Request(
        shape if shapes_must_agree else "",
        _DTYPES[dtype],
        "cpu" if device < 0 else "gpu",
        members[root] if kind == _BROADCAST else None,
    )


def _table(memory: Memory, address: int, value: Callable[[_Item], T]) -> dict[str, T]:
    """A map with string keys, accepted only when two reads in a row give the same."""
    headers = set()
    previous = None
    for attempt in range(_ATTEMPTS):
        headers.add(memory.read(address, MAP_SIZE))
        try:
            table = {item.name: value(item) for item in _items(memory, address)}
        except Invalid:
            time.sleep(0.002 * attempt)  # the writer may have lost its CPU in mid-change
            continue
        if not table or table == previous:
            return table
        previous = table
    raise Busy if len(headers) > 1 or previous else Invalid


def _items(memory: Memory, address: int) -> list[_Item]:
    keys = memory.nodes(address)
    size = memory.string_size(keys[0]) if keys else 0
    return [_Item(memory.string(key, size), key + size, size) for key in keys]


def _moment(nanoseconds: int) -> float:
    """A steady_clock time, which on Linux is time.monotonic()."""
    if not 0 < nanoseconds <= time.monotonic_ns():
        raise Invalid
    return nanoseconds / 1e9
