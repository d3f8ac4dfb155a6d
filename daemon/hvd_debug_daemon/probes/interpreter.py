"""Tells whether a Python interpreter has run at all between two looks.

A rank that spins inside one MPI call and a healthy loop of such calls have the same stack. But
running Python code nearly always changes the interpreter's globals: free lists, reference counts,
version counters. Since Python 3.12 a simple loop can leave those as they are, so the objects in
the main thread's frames, such as a loop's iterator, are compared too.
"""

from __future__ import annotations

import re
import struct
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import compress, count
from operator import sub

from .memory import Image, Invalid, Memory

INTERPRETER = re.compile(r"/(libpython[\d.]+\w*\.so[\d.]*|python[\d.]*\w?)$")
_MAX_GLOBALS = 16 << 20
_CHUNK_BYTES = 16 << 10  # from Python 3.11, a thread's frames lie in a chunk of this size
_OBJECT_BYTES = 40  # the header, and a number's value, an iterator's position or a dict's table
_MAX_OBJECTS = 256
_MAX_TABLE_BYTES = 16 << 10


def interpreter_file(files: Iterable[str]) -> str:
    """The mapped file that holds the interpreter: libpython, or else the program. "" if none."""
    return min(filter(INTERPRETER.search, files), key=lambda p: "libpython" not in p, default="")


def digest(pid: int, files: dict[str, int]) -> int | None:
    """A checksum of the interpreter's state, given the process's mapped files."""
    if not (path := interpreter_file(files)):
        return None
    try:
        with Memory(pid) as memory:
            image = memory.image(files[path])
            state = b"".join(_frames_and_objects(memory, image, _chunk_pointers(pid, image)))
            return zlib.crc32(state, zlib.crc32(_globals(memory, image)))
    except Invalid:
        return None


def _globals(memory: Memory, image: Image) -> bytes:
    return memory.read(image.data & ~7, min(image.end - image.data, _MAX_GLOBALS) & ~7)


@lru_cache(maxsize=1024)
def _chunk_pointers(pid: int, image: Image) -> int:
    """The address of the main thread's pointers to its chunk, top and limit; 0 if it has none."""
    with Memory(pid) as memory:
        words = memoryview(_globals(memory, image)).cast("Q")
        for at in compress(count(), map(_CHUNK_BYTES.__eq__, map(sub, words[2:], words))):
            with suppress(Invalid):
                chunk, top, limit = words[at : at + 3]
                if chunk < top <= limit and memory.word(chunk + 8) == _CHUNK_BYTES:
                    return (image.data & ~7) + 8 * at
    return 0


def _frames_and_objects(memory: Memory, image: Image, chunk_pointers: int) -> Iterator[bytes]:
    chunk, top = memory.unpack("QQ", chunk_pointers) if chunk_pointers else (0, 0)
    if not 0 < top - chunk <= _CHUNK_BYTES:
        return
    frames = memory.read(chunk, (top - chunk) & ~7)
    yield frames
    pointers = dict.fromkeys(word & ~7 for word in memoryview(frames).cast("Q") if word >> 16)
    for pointer in list(pointers)[:_MAX_OBJECTS]:
        with suppress(Invalid):
            body = memory.read(pointer, _OBJECT_BYTES)
            kind, table = struct.unpack("<8xQ16xQ", body)
            # Built-in types only: a stale pointer may lead to memory that a native thread changes.
            if image.data <= kind < image.end:
                yield body
                if memory.read(memory.word(kind + 24), 5) == b"dict\0":  # a frame's globals
                    log2_index_bytes, entries = memory.unpack("9xB14xQ", table)
                    start = table + 32 + (1 << log2_index_bytes)
                    yield memory.read(start, min(16 * entries, _MAX_TABLE_BYTES))
