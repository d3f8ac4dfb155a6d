"""Bounded reads of another process's memory, and of the libstdc++ containers in it.

The process runs on while we read, so any pointer may be stale. Every read is checked, and
anything that does not add up raises `Invalid`.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator

from ..inrank.procfs import read_proc

MAX_STRING = 1 << 16
MAX_ITEMS = 1 << 20
MAP_SIZE = 56  # sizeof(std::unordered_map)
TREE_SIZE = 48  # sizeof(std::map)
STRING, OLD_STRING = 32, 8
_OLD_STRING_HEADER = 24  # length, capacity and reference count lie before the text
_DEFAULT_LOAD_FACTOR = struct.pack("<f", 1.0)
_LOAD_FACTOR_AT = 32
_PAGE = 4096
_TWO_WORDS = struct.Struct("<QQ")


class Invalid(Exception):
    """The memory does not hold what was expected, or it changed while being read."""


def mapped_files(pid: int) -> dict[str, int]:
    """The path of each mapped file, with the address of its first byte."""
    files: dict[str, int] = {}
    for line in read_proc(pid, "maps").split("\n"):
        if " 00000000 " in line and (at := line.find("/")) > 0:  # at offset 0, and with a path
            files.setdefault(line[at:].removesuffix(" (deleted)"), int(line[: line.find("-")], 16))
    return files


class Memory:
    """A process's memory, read-only. After its exit or exec, every read is invalid."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._file = open(f"/proc/{pid}/mem", "rb", buffering=0)  # noqa: SIM115

    def __enter__(self) -> Memory:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def forget(self) -> None:
        """Makes the next reads see the memory as it is now, in a subclass that caches."""

    def fileno(self) -> int:
        return self._file.fileno()

    def read(self, address: int, size: int) -> bytes:
        try:
            data = os.pread(self.fileno(), size, address)
        except (OSError, OverflowError):
            raise Invalid from None
        if len(data) != size:
            raise Invalid
        return data

    def unpack(self, layout: str, address: int) -> tuple[int, ...]:
        layout = "<" + layout
        return struct.unpack(layout, self.read(address, struct.calcsize(layout)))

    def word(self, address: int) -> int:
        return int.from_bytes(self.read(address, 8), "little")

    def string_size(self, key: int) -> int:
        """sizeof(std::string), from a map's key whose value starts with a pointer or a time.

        A string holds a pointer and a length. With _GLIBCXX_USE_CXX11_ABI=0, as in most of
        PyTorch's and TensorFlow's older wheels, it is only the pointer.
        """
        return STRING if self.word(key + 8) <= MAX_STRING else OLD_STRING

    def string(self, address: int, string_size: int = STRING) -> str:
        if string_size == STRING:
            data, size = _TWO_WORDS.unpack(self.read(address, 16))
        else:
            data = self.word(address)
            size = self.word(data - _OLD_STRING_HEADER)
        if size > MAX_STRING:
            raise Invalid
        text = self.read(data, size + 1)
        if text.find(0) != size:
            raise Invalid
        return text[:-1].decode(errors="replace")

    def c_string(self, address: int, limit: int) -> str:
        """Reads page by page, up to about `limit` bytes, since the next page may be unmapped."""
        data = end = b""
        while not end and len(data) < limit:
            at = address + len(data)
            piece, end, _ = self.read(at, _PAGE - at % _PAGE).partition(b"\0")
            data += piece
        return data.decode(errors="replace")

    def vector(self, address: int, item_size: int) -> range:
        """The address of each item of a std::vector."""
        first, last, capacity = self.unpack("QQQ", address)
        count, rest = divmod(last - first, item_size)
        if rest or not 0 <= count <= MAX_ITEMS or capacity < last:
            raise Invalid
        return range(first, last, item_size)

    def numbers(self, address: int, code: str) -> tuple[int, ...]:
        """The items of a std::vector of integers."""
        items = self.vector(address, struct.calcsize(code))
        return self.unpack(f"{len(items)}{code}", items.start)

    def nodes(self, address: int) -> list[int]:
        """The address of each key of a std::unordered_map. The value follows its key."""
        header = self.read(address, MAP_SIZE)
        buckets, bucket_count, node, size = struct.unpack_from("<4Q", header)
        if not header.startswith(_DEFAULT_LOAD_FACTOR, _LOAD_FACTOR_AT):
            raise Invalid
        if not buckets or size > min(bucket_count, MAX_ITEMS):
            raise Invalid
        keys: dict[int, None] = {}
        while node and len(keys) < size and node + 8 not in keys:
            keys[node + 8] = None
            node = self.word(node)
        if node or len(keys) != size:
            raise Invalid
        return list(keys)

    def tree(self, address: int) -> list[int]:
        """The address of each key of a std::map, in no order. The value follows its key."""
        header = address + 8
        root, leftmost, size = self.unpack("8xQQ8xQ", header)
        if size > MAX_ITEMS or not (root or leftmost == header):
            raise Invalid
        keys: list[int] = []
        unread = [(root, header)] if root else []
        while unread and len(keys) < size:
            node, parent = unread.pop()
            its_parent, *children = self.unpack("8x3Q", node)
            if its_parent != parent:
                raise Invalid
            keys.append(node + 32)
            unread += ((child, node) for child in children if child)
        if unread or len(keys) != size:
            raise Invalid
        return keys

    def is_deque(self, address: int) -> bool:
        """Whether this is a std::deque, whose table of blocks lists its first block."""
        table, blocks, first, node = self.unpack("QQ8xQ8xQ", address)
        return table <= node < table + 8 * min(blocks, MAX_ITEMS) and self.word(node) == first

    def is_map(self, address: int) -> bool:
        """Whether this looks like a std::unordered_map. Its items are not read."""
        return address in self.maps_between(address, address + MAP_SIZE)

    def maps_between(self, start: int, end: int) -> Iterator[int]:
        """Each address that looks like a std::unordered_map, by its default load factor."""
        start &= ~7
        data = self.read(start, end - start)
        at = data.find(_DEFAULT_LOAD_FACTOR, _LOAD_FACTOR_AT)
        while at >= 0:
            if at % 8 == 0:
                yield start + at - _LOAD_FACTOR_AT
            at = data.find(_DEFAULT_LOAD_FACTOR, at + 1)
