"""An ELF file as a process has loaded it: its globals, its exported symbols and its functions."""

from __future__ import annotations

import struct
from bisect import bisect
from collections.abc import Iterator
from typing import NamedTuple

from .memory import Invalid, Memory

_PT_LOAD, _PT_DYNAMIC, _PT_GNU_EH_FRAME = 1, 2, 0x6474E550
_DT_STRTAB, _DT_SYMTAB, _DT_RELA, _DT_RELASZ, _DT_GNU_HASH = 5, 6, 7, 8, 0x6FFFFEF5
_R_COPY = (5, 1024)  # on x86-64 and on aarch64
_EH_FRAME_HEADER = b"\x01\x1b\x03\x3b"  # the version and encodings that linkers use
_MAX_GLOBALS = 16 << 20
_LONGEST_CHAIN = 64  # of the symbols in one bucket


class _Segment(NamedTuple):
    kind: int
    address: int
    in_file: int  # bytes
    in_memory: int


class Image(NamedTuple):
    start: int
    data: int  # its writable segment: .data, then .bss
    bss: int
    end: int
    bias: int  # what has been added to the addresses in the file
    segments: tuple[_Segment, ...]


def image(memory: Memory, start: int) -> Image:
    if memory.read(start, 5) != b"\x7fELF\x02":
        raise Invalid
    table, size, count = memory.unpack("Q14xHH", start + 32)
    headers = (start + table + index * size for index in range(min(count, 64)))
    segments = tuple(_Segment(*memory.unpack("I12xQ8xQQ", at)) for at in headers)
    loaded = [segment for segment in segments if segment.kind == _PT_LOAD]
    if not loaded:
        raise Invalid
    # Not always the last segment: patchelf, which wheels are made with, appends others.
    writable = max(reversed(loaded), key=lambda segment: segment.in_memory - segment.in_file)
    bias = start - loaded[0].address
    data = bias + writable.address
    return Image(start, data, data + writable.in_file, data + writable.in_memory, bias, segments)


def global_variables(memory: Memory, file: Image) -> bytes:
    """Whole words, from `file.data & ~7`."""
    return memory.read(file.data & ~7, min(file.end - file.data, _MAX_GLOBALS) & ~7)


def address_of(memory: Memory, file: Image, name: bytes) -> int | None:
    """Looks up an exported symbol, as the dynamic linker does."""
    strings, symbols, table = _dynamic(memory, file, _DT_STRTAB, _DT_SYMTAB, _DT_GNU_HASH)
    code = 5381
    for byte in name:
        code = (code * 33 + byte) & 0xFFFFFFFF
    count, first_hashed, filter_words = memory.unpack("3I", table)
    buckets = table + 16 + 8 * filter_words
    (first,) = memory.unpack("I", buckets + 4 * (code % (count or 1)))
    for index in range(first, first + _LONGEST_CHAIN) if first else ():
        text, section, value = memory.unpack("I2xHQ", symbols + 24 * index)
        if section and memory.read(strings + text, len(name) + 1) == name + b"\0":
            return file.bias + value
        if memory.unpack("I", buckets + 4 * (count + index - first_hashed))[0] & 1:  # the last
            break
    return None


def copied_variables(memory: Memory, file: Image, prefix: bytes) -> Iterator[tuple[int, int]]:
    """The address and size of the libraries' variables that the linker has put in a program."""
    tags = _DT_STRTAB, _DT_SYMTAB, _DT_RELA, _DT_RELASZ
    strings, symbols, table, size = _dynamic(memory, file, *tags)
    relocations = memory.read(table, min(size, _MAX_GLOBALS) // 24 * 24)
    for address, kind, symbol in struct.iter_unpack("QII8x", relocations):
        if kind in _R_COPY:
            name, length = memory.unpack("I12xQ", symbols + 24 * symbol)
            if memory.read(strings + name, len(prefix)) == prefix:
                yield file.bias + address, length


def function_start(memory: Memory, file: Image, address: int) -> int:
    """Looks in .eh_frame_hdr, a sorted table of functions that even a stripped file has."""
    table = file.bias + _segment(file, _PT_GNU_EH_FRAME).address
    if memory.read(table, 4) != _EH_FRAME_HEADER:
        raise Invalid
    (count,) = memory.unpack("I", table + 8)
    starts = memoryview(memory.read(table + 12, 8 * count)).cast("i")[::2]
    if not (index := bisect(starts, address - table)):
        raise Invalid
    return table + starts[index - 1]


def _dynamic(memory: Memory, file: Image, *tags: int) -> list[int]:
    dynamic = _segment(file, _PT_DYNAMIC)
    words = memory.unpack(f"{min(dynamic.in_memory // 16, 256) * 2}Q", file.bias + dynamic.address)
    entries = dict(zip(words[::2], words[1::2]))
    if not set(tags) <= entries.keys():
        raise Invalid
    # glibc relocates the addresses in place, and musl does not.
    unrelocated = {tag for tag in tags if tag != _DT_RELASZ and entries[tag] < file.start}
    return [entries[tag] + (file.bias if tag in unrelocated else 0) for tag in tags]


def _segment(file: Image, kind: int) -> _Segment:
    for segment in file.segments:
        if segment.kind == kind:
            return segment
    raise Invalid
