"""Follows the times of the operations in one Flight Recorder, reading only what is new."""

from __future__ import annotations

import time
from typing import NamedTuple

from .flight_recorder import Ring, Slot, members
from .flight_search import Recorder
from .memory import Invalid, Memory

_MAX_ENTRIES = 2000  # at one read
_BACKWARD_THREAD = b"pt_autograd"  # PyTorch's name for the thread of a GPU's backward pass


class Launch(NamedTuple):
    group: str
    number: int  # in its group; 0 for a message
    created: float  # on time.monotonic()
    completed: float  # when PyTorch's watchdog noticed, which is up to 0.1 s late
    took_s: float  # on the GPU, from its kernel's start, so with the wait for the other members
    sizes: bytes  # the same for the same operation of each step
    in_backward: bool


class Launches:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._next: int | None = None  # the id of the first entry that has not been read
        self._open: set[int] = set()
        self._went_back = False  # at the last read, the newest id was lower than before
        self._groups: dict[int, str] = {}
        self.share_read = 1.0  # of the entries that were new at the last read

    def created(self, memory: Memory) -> list[float]:
        """When each operation since the last call was enqueued."""
        return [_moment(slot.created_ns) for slot in self._unread(Ring(memory, self._recorder))]

    def completed(self, memory: Memory) -> list[Launch]:
        """The operations that a GPU has completed since the last call, if PyTorch timed them."""
        ring = Ring(memory, self._recorder)
        slots = self._unread(ring)
        # The entries of a batch have the same numbers, and only its last is ever retired.
        last = {(slot.group, slot.collective, slot.p2p): slot for slot in slots}
        self._open = {slot.id for slot in last.values() if not slot.retired}
        return [
            Launch(
                group=self._group(memory, ring, slot),
                number=0 if slot.is_p2p else slot.collective,
                created=_moment(slot.created_ns),
                completed=_moment(slot.completed_ns),
                took_s=slot.took_ms / 1000,
                sizes=slot.first_sizes,
                in_backward=not slot.thread or _BACKWARD_THREAD in slot.thread,
            )
            for slot in slots
            if slot.retired and slot.is_timed and slot.took_ms >= 0
        ]

    def _unread(self, ring: Ring) -> list[Slot]:
        """The new entries and those that were open, oldest first.

        Raises `Invalid` if the ring changed under the read, and then nothing counts as read.
        """
        if not ring.held:
            return []
        end = ring.newest(1)[0].id + 1
        if self._next is None or (self._next > end and self._went_back):
            self._next, self._open = end - 1, set()  # the first read, or the ring has been reset
        self._went_back = self._next > end
        if self._went_back:
            raise Invalid
        unread = self._next
        # In a full ring, the oldest entries are about to be overwritten.
        safe = ring.held if end <= ring.held else ring.held - ring.held // 8
        count = min(end - min(self._open, default=unread), safe, _MAX_ENTRIES)
        slots = ring.newest(count)
        if [slot.id for slot in slots] != list(range(end - count, end)):
            raise Invalid
        self._next = end
        self.share_read = min(count / (end - unread), 1.0) if end > unread else 1.0
        return [slot for slot in slots if slot.id >= unread or slot.id in self._open]

    def _group(self, memory: Memory, ring: Ring, slot: Slot) -> str:
        """It has the first member, as `split_group` gives all its parts one name."""
        if slot.group not in self._groups:
            name = ring.details(slot).group_name
            ranks = members(memory, self._recorder).get(name)
            self._groups[slot.group] = f"{name}@{ranks[0] if ranks else 0}"
        return self._groups[slot.group]


def _moment(wall_ns: int) -> float:
    return wall_ns / 1e9 - time.time() + time.monotonic()
