"""Horovod's state, read from the rank's memory without symbols and without a pause.

The offsets are those of 64-bit libstdc++; docs/supported.md lists the releases. None is trusted:
the structures point back at each other, and a build in which they do not is unreadable.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from hvd_debug_proto.report_pb2 import Horovod

from . import elf, horovod_gpu, horovod_queues
from .elf import Image
from .errors import Unreadable
from .horovod_queues import RESPONSE_CACHE_REFERENCE, ProcessSet, Tables, moment
from .horovod_queues import Busy as Busy
from .memory import MAP_SIZE, MAX_ITEMS, Invalid, Memory

EXTENSION = re.compile(r"/horovod/.*mpi_lib[^/]*\.so$")

# The global state starts with a 150 MB timeline buffer, so .bss is searched from its end. Behind
# the state lie Horovod's other globals, and then those of static libraries such as NCCL.
_SEARCH_STEP = 64 << 10
_SEARCH_DEPTH = 32 << 20
_RETRY_DEPTH = 1 << 20
_OTHER_GLOBALS = 16 << 10
_TENSOR_QUEUE = 16  # in ProcessSet, after shared_ptr<Controller>
_INITIALIZED, _GLOBAL_RANKS = 24, 56  # in Controller, from 0.23


class _Offsets(NamedTuple):
    last_cycle_start: int  # from the map that the search finds; initialization_done follows it
    response_cache: int  # in ProcessSet
    rank: int  # in Controller; then local rank, cross rank and size
    stall_inspector: int  # in Controller


_WITH_SETS = _Offsets(200, 192, 28, 192)  # the search finds id_to_process_set_
# Before 0.23 the search finds the only queue. The global state around it is laid out as a set.
_WITHOUT_SETS = _Offsets(-32, 208, 24, 136)


class State(NamedTuple):
    phase: Horovod.Phase.ValueType
    sets: Mapping[int, ProcessSet] = {}
    cycle_started: float | None = None
    handles: int | None = None  # grows with each PyTorch operation that is submitted
    on_device: horovod_gpu.OnDevice | None = None
    handles_at: tuple[int, ...] = ()  # the addresses of the counters that `handles` adds up


@dataclass
class Memo:
    """What one read has learnt of an extension's memory, which makes the next cheaper."""

    found_at: int = 0
    offsets: _Offsets = _WITH_SETS
    search_depth: int = _SEARCH_DEPTH
    finalizers: horovod_gpu.Pool | None = None
    has_sought_finalizers: bool = False
    tables: Tables = field(default_factory=Tables)


def read(
    memory: Memory, extensions: list[int], *, requests: bool, memos: dict[int, Memo] | None = None
) -> State:
    """The state of the extension that is in use. Each framework's has a state of its own.

    `extensions` are their addresses, and `memos` keeps what is learnt of each between reads.
    `requests` also reads the coordinator's copy of each rank's arguments, which is slow.
    """
    memos = {} if memos is None else memos
    try:
        states = [
            _state(memory, elf.image(memory, start), memos.setdefault(start, Memo()), requests)
            for start in extensions
        ]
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
    """A state with empty queues if operations have completed since `known`, or else None.

    It costs two words for each process set, however many tensors the model has.
    """
    with suppress(Invalid):
        sets = {
            number: old._replace(pending={}, negotiations={}, cache=old.cache.read_again(memory))
            for number, old in known.sets.items()
        }
        if any(new.cache.was_used_since(known.sets[n].cache) for n, new in sets.items()):
            return State(known.phase, sets, handles_at=known.handles_at)
    return None


def _state(memory: Memory, image: Image, memo: Memo, requests: bool) -> State:
    if not (memo.found_at or _search(memory, image, memo)):
        maps = memory.maps_between(max(image.data, image.end - _RETRY_DEPTH), image.end)
        if any(_is_unused_queue(memory, address) for address in maps):
            return State(Horovod.LOADED)
        raise Invalid
    has_sets = memo.offsets is _WITH_SETS
    places = (
        _process_sets(memory, memo.found_at) if has_sets else {0: memo.found_at - _TENSOR_QUEUE}
    )
    if not (controller := memory.word(places[0])):
        return State(Horovod.LOADED)
    cycle_at = memo.found_at + memo.offsets.last_cycle_start
    cycle_ns, running = memory.unpack("q?", cycle_at)
    if not running:
        restarting = has_sets and not memory.unpack("?", controller + _INITIALIZED)[0]
        return State(Horovod.STARTING if restarting or not cycle_ns else Horovod.SHUT_DOWN)
    sets = {
        number: found
        for number, address in places.items()
        if (found := _process_set(memory, image, memo, address, requests))
    }
    (cycle_ns,) = memory.unpack("q", cycle_at)  # again, since large queues take seconds
    state = State(Horovod.RUNNING, sets, moment(cycle_ns) if cycle_ns else None)
    if not has_sets:
        return state
    others = cycle_at, min(memo.found_at + _OTHER_GLOBALS, image.end)
    if not memo.has_sought_finalizers:  # compilers put the globals in either order
        first = image.bss & ~7, min((image.bss & ~7) + _OTHER_GLOBALS, image.end)
        pools = (horovod_gpu.find_pool(memory, *span) for span in (first, others))
        memo.finalizers, memo.has_sought_finalizers = next(filter(None, pools), None), True
    # PyTorch's HandleManager is a counter followed by a map.
    handles_at = tuple(at - 8 for at in memory.maps_between(*others))
    return state._replace(
        handles=sum(memory.unpack("I", at)[0] for at in handles_at),
        handles_at=handles_at,
        on_device=memo.finalizers and horovod_gpu.unfinished(memory, memo.finalizers),
    )


def _search(memory: Memory, image: Image, memo: Memo) -> bool:
    """Notes where the state lies. Only the first search goes deep, since that is slow."""
    floor, memo.search_depth = max(image.data, image.end - memo.search_depth), _RETRY_DEPTH
    for end in range(image.end, floor, -_SEARCH_STEP):
        for address in memory.maps_between(max(end - _SEARCH_STEP - MAP_SIZE, floor), end):
            with suppress(Invalid):
                # id_to_process_set_ is followed by a vector of the same ids.
                sets, ids = _process_sets(memory, address), memory.numbers(address + MAP_SIZE, "i")
                has_queues = all(memory.is_map(at + _TENSOR_QUEUE) for at in sets.values())
                if has_queues and sorted(sets) == sorted(ids):
                    memo.found_at = address
                    return True
            with suppress(Invalid):
                _controller(memory, image, address - _TENSOR_QUEUE, _WITHOUT_SETS)
                memo.found_at, memo.offsets = address, _WITHOUT_SETS
                return True
    return False


def _process_sets(memory: Memory, table: int) -> dict[int, int]:
    """The address of each, by its id."""
    sets = {memory.unpack("i", key)[0]: key + 8 for key in memory.nodes(table)}
    if 0 not in sets:
        raise Invalid
    return sets


def _controller(memory: Memory, image: Image, process_set: int, offsets: _Offsets) -> int:
    """Its address. It has a vtable of the extension's, and its inspector points back at the set."""
    controller = memory.word(process_set)
    cache = memory.word(controller + offsets.stall_inspector + RESPONSE_CACHE_REFERENCE)
    has_our_vtable = image.start <= memory.word(controller) < image.end
    if not has_our_vtable or cache != process_set + offsets.response_cache:
        raise Invalid
    return controller


def _is_unused_queue(memory: Memory, address: int) -> bool:
    """Before 0.23 and hvd.init() there is no controller: only the deque after it shows a queue."""
    try:
        before = memory.unpack("3Q", address + _WITHOUT_SETS.last_cycle_start)
        return not any(before) and memory.is_deque(address + MAP_SIZE)
    except Invalid:
        return False


def _process_set(
    memory: Memory, image: Image, memo: Memo, address: int, requests: bool
) -> ProcessSet | None:
    """Returns None if this rank is not a member, or the set is still being registered."""
    if not memory.word(address):
        return None
    offsets, has_sets = memo.offsets, memo.offsets is _WITH_SETS
    controller = _controller(memory, image, address, offsets)
    if has_sets and not memory.unpack("?", controller + _INITIALIZED)[0]:
        return None
    rank, size = memory.unpack("i8xi", controller + offsets.rank)
    if not 0 <= rank < size <= MAX_ITEMS:
        raise Invalid
    if has_sets:  # Gloo's controller fills this vector without ever setting its size
        members = memory.unpack(f"{size}i", memory.word(controller + _GLOBAL_RANKS))
    else:
        members = tuple(range(size))
    if not 0 <= min(members) <= max(members) < MAX_ITEMS:
        raise Invalid
    queue, inspector = address + _TENSOR_QUEUE, controller + offsets.stall_inspector
    return horovod_queues.read(memory, memo.tables, queue, inspector, rank, members, requests)
