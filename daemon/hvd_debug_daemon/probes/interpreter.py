"""Whether a Python interpreter has run at all between two looks.

Running Python code nearly always changes the interpreter's own globals: free lists, reference
counts, version counters. A rank that spins inside one MPI call leaves them as they are, while a
healthy loop, whose stack looks just the same, does not.
"""

from __future__ import annotations

import re
import zlib

from .memory import Invalid, Memory

INTERPRETER = re.compile(r"/(libpython[\d.]+\w*\.so[\d.]*|python[\d.]*\w?)$")
_MAX_GLOBALS = 16 << 20


def digest(pid: int, files: dict[str, int]) -> int | None:
    """A checksum of the interpreter's globals, given the process's mapped files."""
    found = sorted(filter(INTERPRETER.search, files), key=lambda path: "libpython" not in path)
    if not found:
        return None
    try:
        with Memory(pid) as memory:
            image = memory.image(files[found[0]])
            return zlib.crc32(memory.read(image.data, min(image.end - image.data, _MAX_GLOBALS)))
    except Invalid:
        return None
