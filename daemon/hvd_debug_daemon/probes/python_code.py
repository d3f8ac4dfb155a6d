"""The file, function and line of a Python code object in another process."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from . import cpython
from .memory import Invalid, Memory

_MAX_NAME = 4096
_MAX_LINE_TABLE = 1 << 20
_ENCODINGS = {1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}

_Steps = Iterator[tuple[int, int]]  # a length of bytecode, and by how much its line differs


class RawFrame(NamedTuple):
    file: str
    line: int
    function: str


RawStack = tuple[RawFrame, ...]  # outermost first


class CodeReader:
    """Reads code objects. Keep it only briefly: it caches by address, which Python reuses."""

    def __init__(self, memory: Memory, layout: cpython.Layout) -> None:
        self._memory, self.layout = memory, layout
        self._frames: dict[tuple[int, int, bool], RawFrame] = {}
        self._texts: dict[tuple[int, int], str] = {}

    def frame(self, code: int, offset: int, *, with_class: bool = False) -> RawFrame:
        """`offset` counts bytes of bytecode. Python knows a function's class from 3.11 on."""
        if (key := (code, offset, with_class)) not in self._frames:
            layout = self.layout
            line, file, *names, table = self._memory.unpack(layout.code, code + layout.longer_by)
            line += _lines_down(layout.minor, self._bytes(table + layout.longer_by), offset)
            name = names[-1] if with_class else names[0]
            self._frames[key] = RawFrame(self.text(file), line, self.text(name))
        return self._frames[key]

    def start(self, code: int) -> RawFrame:
        """Where the function is defined."""
        line, file, name, *_ = self._memory.unpack(self.layout.code, code)
        return RawFrame(self.text(file), line, self.text(name))

    def text(self, address: int, limit: int = _MAX_NAME) -> str:
        """The first `limit` characters of a str."""
        if (address, limit) not in self._texts:
            self._texts[address, limit] = self._text(address + self.layout.longer_by, limit)
        return self._texts[address, limit]

    def _text(self, address: int, limit: int) -> str:
        length, state = self._memory.unpack(cpython.STR_LENGTH_AND_STATE, address)
        state >>= self.layout.str_width_bit
        width = state & cpython.STR_WIDTH
        if length >> 40 or width not in _ENCODINGS:
            raise Invalid
        start = address + self.layout.other_text
        if not state & cpython.STR_IS_COMPACT:  # an instance of a subclass
            start = self._memory.word(start)
        elif state & cpython.STR_IS_ASCII:
            start = address + self.layout.ascii_text
        data = self._memory.read(start, min(length, limit) * width)
        return data.decode(_ENCODINGS[width], "replace")

    def _bytes(self, address: int) -> bytes:
        size = self._memory.word(address + cpython.BYTES_SIZE)
        if size > _MAX_LINE_TABLE:
            raise Invalid
        return self._memory.read(address + cpython.BYTES_DATA, size)


@lru_cache(maxsize=256)  # ranks run the same code
def _lines_down(minor: int, table: bytes, offset: int) -> int:
    steps = _steps if minor > 10 else _steps_3_10 if minor == 10 else _steps_3_9
    lines = 0
    for length, change in steps(table):
        lines += change
        offset -= length
        if offset < 0:
            break
    return lines


def _pairs(table: bytes) -> _Steps:
    return struct.iter_unpack("Bb", table[: len(table) & ~1])


def _steps_3_9(table: bytes) -> _Steps:
    """co_lnotab gives each change of line after the bytecode that precedes it."""
    for length, change in _pairs(table):
        yield from ((length, 0), (0, change))


def _steps_3_10(table: bytes) -> _Steps:
    return ((length, 0 if change == -128 else change) for length, change in _pairs(table))


def _steps(table: bytes) -> _Steps:
    """From 3.11, only an entry's first byte has its top bit set (CPython's "locations table")."""
    for entry in re.finditer(rb"[\x80-\xff][\x00-\x7f]*", table):
        kind, change = entry[0][0] >> 3 & 15, 0
        if kind in (13, 14):  # a signed number follows, in groups of six bits
            for index, byte in enumerate(islice(entry[0], 1, 7)):
                change |= (byte & 63) << 6 * index
                if not byte & 64:
                    break
            change = -(change >> 1) if change & 1 else change >> 1
        elif kind in (11, 12):
            change = kind - 10
        yield 2 * ((entry[0][0] & 7) + 1), change
