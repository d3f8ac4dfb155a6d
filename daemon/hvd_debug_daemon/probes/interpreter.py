"""Tells whether a Python interpreter has run at all between two looks, and whether it has ended.

A rank that spins inside one MPI call and a healthy loop of such calls have the same stack. But
running Python code nearly always changes the interpreter's globals: free lists, reference counts,
version counters. Since Python 3.12 a simple loop can leave those as they are, so the objects in
the main thread's frames, such as a loop's iterator, are compared too.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress

from . import cpython, elf, python_frames
from .memory import Invalid, Memory

_OBJECT_BYTES = 40  # the header, and a number's value, an iterator's position or a dict's table
_MAX_OBJECTS = 256
_MAX_TABLE_BYTES = 16 << 10


def digest(pid: int, files: Mapping[str, int]) -> int | None:
    """A checksum of the interpreter's state, given the process's mapped files."""
    with suppress(Invalid), python_frames.attach(pid, files) as python, Memory(pid) as memory:
        state = b"".join(_frames_and_objects(python))
        return zlib.crc32(state, zlib.crc32(elf.global_variables(memory, python.image)))
    return None


def is_finalizing(pid: int, files: Mapping[str, int]) -> bool:
    """False if that is unknown."""
    with suppress(Invalid, OSError), python_frames.attach(pid, files) as python:
        return python.is_finalizing
    return False


def _frames_and_objects(python: python_frames.Python) -> Iterator[bytes]:
    memory, image, at = python.heap.memory, python.image, python.heap.fields.thread.chunk
    if at is None or not (threads := python.threads()):
        return
    chunk, top = memory.unpack("QQ", threads[0].address + at)
    if not 0 < top - chunk <= cpython.CHUNK_BYTES:
        return
    frames = memory.read(chunk, (top - chunk) & ~7)
    yield frames
    pointers = dict.fromkeys(word & ~7 for word in memoryview(frames).cast("Q") if word >> 16)
    for pointer in list(pointers)[:_MAX_OBJECTS]:
        with suppress(Invalid):
            body = memory.read(pointer, _OBJECT_BYTES)
            kind, table = struct.unpack(cpython.TYPE_AND_DICT_KEYS, body)
            # Built-in types only: a stale pointer may lead to memory that a native thread changes.
            if image.data <= kind < image.end:
                yield body
                type_name = memory.word(kind + cpython.TYPE_NAME)
                if memory.read(type_name, 5) == b"dict\0":  # a frame's globals
                    log2_index_bytes, entries = memory.unpack(cpython.KEYS_HEADER, table)
                    start = table + cpython.KEYS_INDICES + (1 << log2_index_bytes)
                    yield memory.read(start, min(16 * entries, _MAX_TABLE_BYTES))
