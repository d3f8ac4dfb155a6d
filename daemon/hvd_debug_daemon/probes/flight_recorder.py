"""Reads PyTorch's Flight Recorder in a rank's memory, without symbols or a pause.

The layout is that of `Entry` in FlightRecorder.hpp, for 64-bit libstdc++; Gloo's and NCCL's are the
same. No offset is trusted: a read in which the structures do not agree raises `Invalid`.
"""

from __future__ import annotations

import struct
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from itertools import accumulate
from typing import NamedTuple

from hvd_debug_proto.flight import MAX_TENSORS, Details, Entry, Status, Tensor
from hvd_debug_proto.report_pb2 import Frame

from .flight_search import RING, Recorder
from .memory import MAX_ITEMS, OLD_STRING, STRING, TREE_SIZE, Invalid, Memory

_MAX_ENTRIES = 10_000  # the newest; PyTorch keeps 2,000 unless told otherwise
_MAX_FRAMES = 1000
_TRACEBACK_FRAMES = 8  # in CapturedTraceback, after its vtable
# c10::ScalarType, which only ever grows at its end.
_DTYPES = (  # noqa: SIM905
    "Byte Char Short Int Long Half Float Double ComplexHalf ComplexFloat ComplexDouble Bool QInt8 "
    "QUInt8 QInt32 BFloat16 QUInt4x2 QUInt2x4 Bits1x8 Bits2x4 Bits4x2 Bits8 Bits16 Float8_e5m2 "
    "Float8_e4m3fn Float8_e5m2fnuz Float8_e4m3fnuz UInt16 UInt32 UInt64"
).split()

# From a traceback's (code object, offset) pairs, outermost first, to the user's line.
SiteReader = Callable[[tuple[tuple[int, int], ...]], "Frame | None"]


class Slot(NamedTuple):
    """What an entry holds in the ring itself. The rest lies behind pointers."""

    address: int
    id: int
    group: int
    collective: int
    p2p: int
    created_ns: int
    is_p2p: int
    took_ms: float
    is_timed: int
    started: int
    completed_ns: int
    completed: int
    first_sizes: bytes
    thread: bytes  # its id and name; empty before PyTorch 2.8
    retired: int


class Layout:
    def __init__(self, *, epoch: bool, thread: bool, string: int = STRING) -> None:
        # The values that these formats unpack are a `Slot`'s. An optional is a value and a flag.
        formats = {
            "id": "Q8x" if epoch else "Q",
            "group": "Q",
            "group_description": f"{string}x",  # a std::tuple stores its last item first
            "group_name": f"{string}x",
            "numbers": "QQ8x",
            "name": f"{string}x",
            "traceback": "32x",  # and two events
            "created": "Q8x",  # and the time-out
            "is_p2p": "B3xfB7x",  # and the optional duration
            "started": "8xB7x",
            "completed": "QB7x",
            "input_dims": "48x",  # a SmallVector: a header, and room for four
            "input_dtypes": "24x",
            "output_dims": "48x",
            "output_dtypes": "24x",
            "sizes": "16x16s48x",
            "thread": f"{8 + string if thread else 0}s",
            "retired": "B7x",
        }
        self.string_size = string
        self.slot = struct.Struct("<" + "".join(formats.values()))
        sizes = (struct.calcsize(f"<{one}") for one in formats.values())
        self.at = dict(zip(formats, accumulate(sizes, initial=0)))


LAYOUTS = (
    Layout(epoch=True, thread=True),  # from 2.10
    Layout(epoch=False, thread=True),  # 2.8 and 2.9
    Layout(epoch=False, thread=False),  # 2.7, and 2.6 from conda-forge or for CUDA 12.6
    Layout(epoch=False, thread=False, string=OLD_STRING),  # 2.6 from PyPI
)


def statuses(memory: Memory, recorder: Recorder) -> dict[int, Status]:
    pairs = (memory.unpack("QQ", key) for key in memory.tree(recorder.statuses))
    return {number: Status(*memory.unpack("3q", at)) for number, at in pairs if at}


def members(memory: Memory, recorder: Recorder) -> dict[str, tuple[int, ...]]:
    """Each group's ranks, by its name."""
    keys = memory.tree(recorder.statuses + TREE_SIZE)
    size = memory.string_size(keys[0]) if keys else 0
    groups = {memory.string(key + size, size): memory.numbers(key + 2 * size, "Q") for key in keys}
    if any(rank >= MAX_ITEMS for ranks in groups.values() for rank in ranks):
        raise Invalid
    return groups


class Ring:
    """A recorder's entries, where they lie now. It serves for as long as `memory` is open."""

    def __init__(self, memory: Memory, recorder: Recorder) -> None:
        self._memory = memory
        self._first, last, _, _, self._next = RING.unpack(memory.read(recorder.ring, RING.size))
        self.held = self._choose_layout(last - self._first) if last != self._first else 0

    def newest(self, count: int) -> list[Slot]:
        """Oldest first."""
        if (count := min(count, self.held)) <= 0:
            return []
        start = (self._next - count) % self.held
        before_the_end = min(count, self.held - start)
        return self._slots(start, before_the_end) + self._slots(0, count - before_the_end)

    def entries(self, site: SiteReader | None = None) -> list[Entry]:
        now, details = time.time_ns(), cache(self.details)
        return [
            Entry(
                slot.group,
                slot.collective,
                slot.p2p,
                bool(slot.is_p2p),
                max(now - slot.created_ns, 0) / 1e9,
                bool(slot.started),
                bool(slot.retired),
                bool(slot.completed),
                partial(details, slot, site),
            )
            for slot in self.newest(_MAX_ENTRIES)
        ]

    def details(self, slot: Slot, site: SiteReader | None = None) -> Details:
        memory = self._memory
        at = {name: slot.address + offset for name, offset in self._layout.at.items()}
        texts = ("group_name", "group_description", "name")
        group, title, name = (memory.string(at[one], self._layout.string_size) for one in texts)
        sizes = list(_small_vector(memory, at["sizes"]))

        def tensors(side: str) -> list[Tensor]:
            """Takes their sizes from the front of `sizes`."""
            dims = _small_vector(memory, at[f"{side}_dims"])
            dtypes = memory.numbers(at[f"{side}_dtypes"], "B")
            if len(dims) != len(dtypes) or min(dims, default=0) < 0 or sum(dims) > len(sizes):
                raise Invalid
            names = (_DTYPES[n] if n < len(_DTYPES) else f"dtype{n}" for n in dtypes[:MAX_TENSORS])
            shapes = [sizes[end - count : end] for count, end in zip(dims, accumulate(dims))]
            del sizes[: sum(dims)]
            return list(map(Tensor, names, shapes))

        inputs, outputs = tensors("input"), tensors("output")
        frame = _site(memory, at["traceback"], site) if site else None
        if sizes or memory.word(slot.address) != slot.id:  # it may have been overwritten meanwhile
            raise Invalid
        return Details(group, title, name, inputs, outputs, frame)

    def _choose_layout(self, length: int) -> int:
        """Takes the one in which the first and last entry make sense, and counts the entries."""
        for layout in LAYOUTS:
            held, rest = divmod(length, layout.slot.size)
            if held > 0 and not rest:
                self._layout = layout
                with suppress(Invalid):
                    for slot in self._slots(0, 1) + self._slots(held - 1, 1):
                        self.details(slot)
                    return held
        raise Invalid

    def _slots(self, start: int, count: int) -> list[Slot]:
        form = self._layout.slot
        address = self._first + start * form.size
        rows = form.iter_unpack(self._memory.read(address, count * form.size))
        slots = [Slot(address + index * form.size, *row) for index, row in enumerate(rows)]
        if any((one.is_p2p | one.started | one.completed | one.retired) > 1 for one in slots):
            raise Invalid
        return slots


def _small_vector(memory: Memory, address: int) -> tuple[int, ...]:
    """The items of a c10::SmallVector of int64_t."""
    first, size, capacity = memory.unpack("QII", address)
    if not 0 < capacity <= MAX_ITEMS or size > capacity:
        raise Invalid
    return memory.unpack(f"{size}q", first)


def _site(memory: Memory, address: int, site: SiteReader) -> Frame | None:
    """The user's line in the entry's traceback, or None if that cannot be read."""
    try:
        frames = memory.vector(memory.word(address) + _TRACEBACK_FRAMES, 16)[:_MAX_FRAMES]
        pairs = struct.iter_unpack("<Qi4x", memory.read(frames.start, 16 * len(frames)))
        return site(tuple(pairs)[::-1])
    except Invalid:
        return None
