"""Reads the Python objects of another process (CPython 3.7 to 3.15).

None of the process's code is run, so a property or a `__getattr__` gives nothing. The process is
not paused either, so any pointer may be stale: what does not add up raises `Invalid`. What is
simply not there is None, or empty.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from . import cpython
from .memory import Invalid, Memory
from .python_code import CodeReader

_PAGE = 4096
_MAX_PAGES = 8192
_MAX_READS = 400_000
_MAX_ITEMS = 1 << 14
_MAX_BASES = 64
_MAX_MEMBERS = 128
_MAX_DIGITS = 5  # of 30 bits each
_MAX_TEXT = 1024
_HEAP_TYPE = 1 << 9  # a flag of each type that was made at run time


class Pages(Memory):
    """Memory that is read once a page, and only so often: a cycle of pointers ends in `Invalid`."""

    def __init__(self, pid: int) -> None:
        super().__init__(pid)
        self._pages: dict[int, bytes] = {}
        self._reads = 0

    def read(self, address: int, size: int) -> bytes:
        self._reads += 1
        if self._reads > _MAX_READS or size < 0:
            raise Invalid
        start = address % _PAGE
        if 0 < size <= _PAGE - start:
            return self._page(address - start)[start : start + size]
        pages = range(address - start, address + size, _PAGE)
        return b"".join(map(self._page, pages))[start : start + size]

    def forget(self) -> None:
        self._pages, self._reads = {}, 0

    def _page(self, address: int) -> bytes:
        if address not in self._pages:
            if len(self._pages) >= _MAX_PAGES:
                raise Invalid
            self._pages[address] = super().read(address, _PAGE)
        return self._pages[address]


class _Type(NamedTuple):
    name: str
    size: int
    item_size: int
    flags: int
    members: int
    dict: int
    dict_offset: int
    mro: int


class Heap:
    """One look at a process's objects. Keep it only briefly: it caches all that it reads."""

    def __init__(self, memory: Memory, layout: cpython.Layout) -> None:
        self.memory, self.minor, self.fields = memory, layout.minor, layout.objects
        self.code = CodeReader(memory, layout)
        self._types: dict[int, _Type] = {}
        self._bases: dict[int, tuple[_Type, ...]] = {}
        self._base_names: dict[int, set[str]] = {}
        self._names: dict[int, dict[str, Object]] = {}

    def pointed_to(self, address: int) -> Object | None:
        """The object whose address is stored here; None for a null pointer."""
        target = self.memory.word(address)
        return Object(self, target) if target else None

    def type(self, address: int) -> _Type:
        if self.code.layout.longer_by:  # a free-threaded build
            raise Invalid
        if address not in self._types:
            name, *fields = self.memory.unpack(cpython.TYPE, address)
            metatype = self.memory.unpack(cpython.TYPE, self.memory.word(address + 8))
            if not metatype[3] & cpython.IS_TYPE:
                raise Invalid
            self._types[address] = _Type(self.memory.c_string(name, 200)[:200], *fields)
        return self._types[address]

    def bases(self, address: int) -> tuple[_Type, ...]:
        """A type and those that it derives from, in the order in which Python searches them."""
        if address not in self._bases:
            mro = self.type(address).mro
            count = min(self.memory.word(mro + cpython.SIZE), _MAX_BASES)
            addresses = self.memory.unpack(f"{count}Q", mro + self.fields.tuple_items)
            self._bases[address] = tuple(map(self.type, addresses))
        return self._bases[address]

    def base_names(self, address: int) -> set[str]:
        if address not in self._base_names:
            self._base_names[address] = {base.name for base in self.bases(address)}
        return self._base_names[address]

    def names(self, address: int) -> dict[str, Object]:
        """The items of a dict whose keys are strings."""
        if address not in self._names:
            self._names[address] = _by_name(Object(self, address).pairs()) if address else {}
        return self._names[address]

    def entries(self, keys: int, values: int) -> list[tuple[Object, Object]]:
        """The items of a table of keys. If instances share it, each has its own `values`."""
        if self.minor < 11:
            slots, count = self.memory.unpack(cpython.OLD_KEYS_HEADER, keys)
            index_size = 1 if slots <= 0xFF else 2 if slots <= 0xFFFF else 4
            start, width = keys + cpython.OLD_KEYS_INDICES + slots * index_size, 3
        else:
            log2_index_bytes, count = self.memory.unpack(cpython.KEYS_HEADER, keys)
            start = keys + cpython.KEYS_INDICES + (1 << log2_index_bytes)
            width = 2 if self.memory.unpack("B", keys + cpython.KEYS_KIND)[0] else 3
        count = _bounded(count)
        words = self.memory.unpack(f"{count * width}Q", start)
        held = words[width - 1 :: width]
        if values:
            held = self.memory.unpack(f"{count}Q", values + (8 if self.minor >= 13 else 0))
        pairs = zip(words[width - 2 :: width], held)
        return [(Object(self, key), Object(self, value)) for key, value in pairs if key and value]


class Object(NamedTuple):
    """Two are equal if they are the same object."""

    heap: Heap
    address: int

    @property
    def type_name(self) -> str:
        """As C has it: "Thread" for a class written in Python, but "_thread.RLock"."""
        return self.heap.type(self._type).name

    def is_a(self, *type_names: str) -> bool:
        return not self.heap.base_names(self._type).isdisjoint(type_names)

    @property
    def is_none(self) -> bool:
        return self.type_name == "NoneType"

    def number(self) -> int | float | None:
        """The value of a bool, an int or a float."""
        memory = self.heap.memory
        if self.is_a("float"):
            return float(struct.unpack("d", memory.read(self.address + cpython.SIZE, 8))[0])
        if not self.is_a("int"):
            return None
        (size,) = memory.unpack("q", self.address + cpython.SIZE)
        if self.heap.minor >= 12:  # the sign is in the low bits: 0 is plus, 1 zero and 2 minus
            size = (size >> 3) * (1 - (size & 3))
        if abs(size) > _MAX_DIGITS:
            return None
        digits = memory.unpack(f"{abs(size)}I", self.address + cpython.INT_DIGITS)
        value = sum(digit << 30 * index for index, digit in enumerate(digits))
        return bool(value) if self.type_name == "bool" else -value if size < 0 else value

    def text(self, limit: int = _MAX_TEXT) -> str | None:
        """The start of a str."""
        return self.heap.code.text(self.address, limit) if self.is_a("str") else None

    def length(self) -> int | None:
        """The length of a built-in container or string."""
        if self.is_a("set", "frozenset"):
            length = self.heap.memory.unpack(cpython.SET, self.address)[0]
        elif self.is_a("list", "tuple", "dict", "str", "bytes", "bytearray", "collections.deque"):
            length = self.heap.memory.word(self.address + cpython.SIZE)
        else:
            return None
        if not 0 <= length < 1 << 48:
            raise Invalid
        return length

    def items(self, limit: int = _MAX_ITEMS) -> list[Object]:
        """The first items of a list, tuple, set or deque."""
        memory, count = self.heap.memory, min(self.length() or 0, limit)
        addresses: tuple[int, ...] = ()
        if self.is_a("tuple"):
            addresses = memory.unpack(f"{count}Q", self.address + self.heap.fields.tuple_items)
        elif self.is_a("list") and count:
            addresses = memory.unpack(f"{count}Q", memory.word(self.address + cpython.LIST_ITEMS))
        elif self.is_a("collections.deque"):
            addresses = tuple(islice(self._deque_items(), count))
        elif self.is_a("set", "frozenset"):
            _, mask, table = memory.unpack(cpython.SET, self.address)
            words = memory.unpack(f"{2 * _bounded(mask + 1)}q", table)
            # An item that was removed leaves a dummy behind, whose hash is -1.
            addresses = tuple(key for key, code in zip(words[::2], words[1::2]) if code != -1)
        return [Object(self.heap, address) for address in addresses if address][:limit]

    def pairs(self) -> list[tuple[Object, Object]]:
        """The first keys and values of a dict."""
        if not self.is_a("dict"):
            return []
        _, keys, values = self.heap.memory.unpack(cpython.DICT, self.address)
        return self.heap.entries(keys, values)

    def get(self, key: str | int) -> Object | None:
        """A dict's value for this key."""
        if isinstance(key, str):
            return self.heap.names(self.address).get(key)
        return next((value for its_key, value in self.pairs() if its_key.number() == key), None)

    def attribute(self, name: str, *further: str) -> Object | None:
        """`attribute("a", "b")` is `self.a.b`, from the instance, its slots or its class."""
        found = self.attributes().get(name) or self._class_attribute(name)
        return found.attribute(*further) if found and further else found

    def attributes(self) -> dict[str, Object]:
        """What the instance itself holds: its `__dict__`, its slots and a C type's members."""
        found = dict(self._instance_dict())
        for base in self.heap.bases(self._type):
            for name, offset in self._members(base):
                if value := self.field(offset):
                    found.setdefault(name, value)
        return found

    def field(self, offset: int) -> Object | None:
        """The object that a C struct points to at this offset."""
        return self.heap.pointed_to(self.address + offset)

    def referent(self) -> Object | None:
        """What a cell holds, or a weak reference refers to."""
        refers = self.is_a("cell", "weakref", "weakref.ReferenceType")
        return self.field(cpython.SIZE) if refers else None

    @property
    def _type(self) -> int:
        return self.heap.memory.word(self.address + 8)

    def _deque_items(self) -> Iterator[int]:
        block, first = self.heap.memory.unpack(cpython.DEQUE, self.address)
        while True:
            *items, block = self.heap.memory.unpack(f"8x{cpython.DEQUE_BLOCK + 1}Q", block)
            yield from items[first:]
            first = 0

    def _members(self, base: _Type) -> Iterator[tuple[str, int]]:
        size = struct.calcsize(cpython.MEMBER)
        for index in range(_MAX_MEMBERS if base.members else 0):
            name, kind, offset = self.heap.memory.unpack(
                cpython.MEMBER, base.members + index * size
            )
            if not name:
                return
            if kind in cpython.OBJECT_MEMBERS:
                yield self.heap.memory.c_string(name, 200), offset

    def _class_attribute(self, name: str) -> Object | None:
        heap = self.heap
        for base in heap.bases(self.address if self.is_a("type") else self._type):
            # A type that is compiled in has only compiled methods, and a tensor's has hundreds.
            if base.flags & _HEAP_TYPE and (found := heap.names(base.dict).get(name)):
                if found.type_name.endswith("_tuplegetter"):  # a field of a named tuple
                    index = heap.memory.word(found.address + cpython.SIZE)
                    return next(iter(self.items()[index:]), None)
                return None if found.type_name == "member_descriptor" else found  # an empty slot
        return None

    def _instance_dict(self) -> dict[str, Object]:
        heap, kind = self.heap, self.heap.type(self._type)
        if heap.minor >= 11 and kind.flags & cpython.MANAGED_DICT:
            if values := self._values_without_a_dict(kind):
                keys = heap.memory.word(self._type + heap.fields.shared_keys)
                return _by_name(heap.entries(keys, values))
            return heap.names(heap.memory.word(self.address + cpython.DICT_BEFORE_OBJECT))
        if kind.dict_offset < 0:  # counted from the end of an object whose size varies
            (count,) = heap.memory.unpack("q", self.address + cpython.SIZE)
            end = self.address + (kind.size + abs(count) * kind.item_size + 7 & ~7)
            return heap.names(heap.memory.word(end + kind.dict_offset))
        if kind.dict_offset:
            return heap.names(heap.memory.word(self.address + kind.dict_offset))
        return {}

    def _values_without_a_dict(self, kind: _Type) -> int:
        """From 3.11 an instance keeps only an array of values, until it needs a real dict."""
        memory = self.heap.memory
        if self.heap.minor == 11:
            return memory.word(self.address + cpython.VALUES_BEFORE_OBJECT)
        if self.heap.minor == 12:
            tagged = memory.word(self.address + cpython.DICT_BEFORE_OBJECT)
            return tagged + 1 if tagged & 1 else 0
        values = self.address + kind.size
        is_valid = kind.flags & cpython.INLINE_VALUES and memory.unpack("3xB", values)[0]
        return values if is_valid else 0


def _by_name(pairs: list[tuple[Object, Object]]) -> dict[str, Object]:
    return {name: value for key, value in pairs if (name := key.text()) is not None}


def _bounded(count: int) -> int:
    if count < 0:
        raise Invalid
    return min(count, _MAX_ITEMS)
