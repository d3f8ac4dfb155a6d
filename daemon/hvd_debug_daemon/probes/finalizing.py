"""Whether a process's Python interpreter has shut down, as it has in mpi4py's MPI_Finalize.

Such a rank has no stack left to read. CPython keeps a flag for this in `_PyRuntime`, which it sets
once the script, its threads and its exit handlers have all ended.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

from .interpreter import interpreter_file
from .memory import Invalid, Memory

_MINOR = re.compile(r"python3\.(\d+)[^/]*$")
# The flag's offset, by minor version. From 3.13 on, `_PyRuntime` begins with a table that has it.
_OFFSETS = {7: 8, 8: 16, 9: 16, 10: 16, 11: 24, 12: 24}
_TABLE_COOKIE, _OFFSET_IN_TABLE = b"xdebugpy", 32
_PT_LOAD, _PT_DYNAMIC = 1, 2
_DT_STRTAB, _DT_SYMTAB, _DT_GNU_HASH = 5, 6, 0x6FFFFEF5
_LONGEST_CHAIN = 64


def is_finalizing(pid: int, files: Mapping[str, int]) -> bool:
    """False also where we cannot tell. `files` are the process's mapped files."""
    path = interpreter_file(files)
    version = _MINOR.search(path)
    if version is None:
        return False
    try:
        with Memory(pid) as memory:
            runtime = _address_of(memory, files[path], b"_PyRuntime")
            offset = _OFFSETS.get(int(version[1]))
            if memory.read(runtime, len(_TABLE_COOKIE)) == _TABLE_COOKIE:
                offset = memory.word(runtime + _OFFSET_IN_TABLE)
            return offset is not None and memory.word(runtime + offset) != 0
    except (Invalid, OSError):
        return False


def _address_of(memory: Memory, start: int, name: bytes) -> int:
    """Look up a symbol of the ELF file that is loaded at `start`, as the dynamic linker does."""
    shift, dynamic = _dynamic_section(memory, start)
    if not {_DT_STRTAB, _DT_SYMTAB, _DT_GNU_HASH} <= dynamic.keys():
        raise Invalid
    # glibc relocates these addresses in place, and musl does not.
    strings, symbols, table = (
        dynamic[tag] + (shift if dynamic[tag] < start else 0)
        for tag in (_DT_STRTAB, _DT_SYMTAB, _DT_GNU_HASH)
    )
    code = 5381
    for byte in name:
        code = (code * 33 + byte) & 0xFFFFFFFF
    buckets, _, filter_words = memory.unpack("3I", table)
    (first,) = memory.unpack("I", table + 16 + 8 * filter_words + 4 * (code % (buckets or 1)))
    for index in range(first, first + _LONGEST_CHAIN):
        text, section, value = memory.unpack("I2xHQ", symbols + 24 * index)
        if section and memory.read(strings + text, len(name) + 1) == name + b"\0":
            return shift + value
    raise Invalid


def _dynamic_section(memory: Memory, start: int) -> tuple[int, dict[int, int]]:
    """By how much the file's addresses were shifted, and its dynamic entries by tag."""
    table, size, count = memory.unpack("Q14xHH", start + 32)
    headers = [memory.unpack("I12xQ16xQ", start + table + i * size) for i in range(min(count, 64))]
    segments = {kind: (address, length) for kind, address, length in reversed(headers)}
    if _PT_LOAD not in segments or _PT_DYNAMIC not in segments:
        raise Invalid
    shift, (address, length) = start - segments[_PT_LOAD][0], segments[_PT_DYNAMIC]
    words = memory.unpack(f"{min(length // 16, 256) * 2}Q", shift + address)
    return shift, dict(zip(words[::2], words[1::2]))
