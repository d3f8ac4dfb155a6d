"""Finds PyTorch's Flight Recorders in a rank's memory.

A recorder has no exported symbol. It is made at its first use and never freed, and the library's
.bss points to it: directly, or from PyTorch 2.15 through a map from each backend's name.
"""

from __future__ import annotations

import struct
import time
import zlib
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from . import elf
from .memory import STRING, TREE_SIZE, Invalid, Memory

RING = struct.Struct("<5Q")  # a vector of entries, their greatest number, and the next index

_LIBRARIES = {"libtorch_cpu.so": "gloo", "libtorch_cuda.so": "nccl", "libtorch_hip.so": "nccl"}
_LONGEST_PERIOD_S = 15.0
_PAGE = 4096
_PIECE = 16 * _PAGE  # libtorch_cuda's .bss has 14 MB, which malloc would keep if it were read whole
_MAX_BSS = 64 << 20
_MAX_CAPACITY = 1 << 31
_MAX_BACKENDS = 32
# The ring follows two flags and a mutex, which has 40 bytes on x86-64 and 48 on Arm.
_RING_AT = (48, 56)
_MAPS_WITHIN = 256  # bytes from the ring


class Recorder(NamedTuple):
    backend: str
    ring: int  # its address
    statuses: int  # the address of a std::map; the map of the groups' members follows it


def libraries_among(mapped_files: Mapping[str, int]) -> dict[int, str]:
    """The address of each of PyTorch's libraries, with the backend that it points to directly."""
    names = {at: path.rpartition("/")[2] for path, at in mapped_files.items()}
    return {at: _LIBRARIES[name] for at, name in names.items() if name in _LIBRARIES}


class Search:
    """Searching again is cheap: pages that have not changed are skipped."""

    def __init__(self, libraries: Mapping[int, str]) -> None:
        self.libraries = libraries
        self._began, self._searched_at = time.monotonic(), 0.0
        self._checksums: dict[int, int] = {}
        self._candidates: dict[int, str] = {}  # by the address of the ring
        self.found: dict[int, Recorder] = {}

    def run(self, memory: Memory, *, at_once: bool) -> None:
        """Unless `at_once`, it searches ever more seldom: most jobs make their groups early."""
        now = time.monotonic()
        if not at_once and now - self._searched_at < min(
            (now - self._began) / 8, _LONGEST_PERIOD_S
        ):
            return
        self._searched_at = now
        for address, backend in self.libraries.items():
            with suppress(Invalid):  # it is still being loaded
                image = elf.image(memory, address)
                bss = range(image.bss & ~7, min(image.end, image.bss + _MAX_BSS) & ~7)
                for start in bss[::_PIECE]:
                    self._search_piece(memory, bss, start, backend)
        # A candidate is kept, because its maps may have been changing when we looked.
        for ring in self._candidates.keys() - self.found.keys():
            if statuses := _maps_after(memory, ring):
                self.found[ring] = Recorder(self._candidates[ring], ring, statuses)

    def _search_piece(self, memory: Memory, bss: range, start: int, backend: str) -> None:
        piece = memoryview(memory.read(start, min(_PIECE, bss.stop - start)))
        for offset in range(0, len(piece), _PAGE):
            address, page = start + offset, piece[offset : offset + _PAGE]
            if self._checksums.get(address) == (checksum := zlib.crc32(page)):
                continue
            for word in set(page.cast("Q")):
                if word % 8 == 0 and _PAGE < word < 1 << 56 and word not in bss:
                    self._consider(memory, word, backend)
            # A map is recognised by a word that lies after its pointers, perhaps on the next page.
            for table in memory.maps_between(address - 40, min(address + _PAGE + 40, bss.stop)):
                with suppress(Invalid):
                    if memory.word(table + 24) <= _MAX_BACKENDS:
                        for key in memory.nodes(table):
                            self._consider(memory, memory.word(key + STRING), memory.string(key))
            self._checksums[address] = checksum

    def _consider(self, memory: Memory, address: int, backend: str) -> None:
        """Keeps the address if it looks like a recorder. One that is off is all zeros."""
        try:
            head = memory.read(address, _RING_AT[-1] + RING.size)
        except Invalid:
            return
        if head[0] == 1 and head[1] <= 1:
            for offset in _RING_AT:
                first, last, end, capacity, following = RING.unpack_from(head, offset)
                if first <= last <= end and following <= capacity < _MAX_CAPACITY and capacity:
                    self._candidates.setdefault(address + offset, backend)


def _maps_after(memory: Memory, ring: int) -> int | None:
    """The address of two valid std::maps in a row after the ring, which prove a recorder."""
    for at in range(ring + RING.size, ring + _MAPS_WITHIN, 8):
        with suppress(Invalid):
            memory.tree(at)
            memory.tree(at + TREE_SIZE)
            return at
    return None
