"""The threads and frames of another process's Python: the ways in to its objects.

with python_frames.attach(pid) as python:
    for thread in python.threads():
        step = thread.frames()[-1].lookup("step")
"""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NamedTuple

from ..inrank import HIDDEN_FILE
from . import cpython, shared
from .memory import Invalid, Memory, mapped_files
from .python_code import RawFrame, RawStack
from .python_objects import Heap, Object, Pages

_MAX_THREADS = 4096
_MAX_FRAMES = 4096
_ATTEMPTS = 50
_BACK_OFF_S = 0.0002
_TAG_BITS = 3  # from 3.14, of a frame's references. With both set, it is an integer


class Frame(NamedTuple):
    heap: Heap
    address: int

    @property
    def place(self) -> RawFrame:
        return self.heap.code.frame(*self.position())

    def position(self) -> tuple[int, int]:
        """The address of its code object, and the offset of its instruction in the bytecode."""
        heap, memory, fields = self.heap, self.heap.memory, self.heap.fields.frame
        code = memory.word(self.address + fields.code) & ~_TAG_BITS
        if heap.minor < 11:
            (last,) = memory.unpack("i", self.address + fields.position)
            return code, last * 2 if heap.minor == 10 else last
        bytecode = code + heap.fields.bytecode + heap.code.layout.longer_by
        if fields.copy:  # the code then has a counted array of copies in that place
            (copy,) = memory.unpack("i", self.address + fields.copy)
            bytecode = memory.word(memory.word(bytecode) + 8 + 8 * copy)
        return code, memory.word(self.address + fields.position) - bytecode

    @property
    def start(self) -> RawFrame:
        return self.heap.code.start(self._code.address)

    def locals(self) -> dict[str, Object]:
        """The variables that are set, with those of enclosing functions that this one uses."""
        start, found = self.address + self.heap.fields.frame.variables, {}
        for index, name in enumerate(self._names()):
            value = self._reference(start + 8 * index)
            if value and value.type_name == "cell":
                value = value.referent()
            if value:
                found[name] = value
        return found

    def globals(self) -> dict[str, Object]:
        return self.heap.names(self.heap.memory.word(self.address + self.heap.fields.frame.globals))

    def lookup(self, name: str) -> Object | None:
        """What a name means in this frame. Built-in names are not looked up."""
        return (self.locals() if name in self._names() else self.globals()).get(name)

    def awaited(self) -> Object | None:
        """What a suspended coroutine awaits: the top of its value stack."""
        heap, fields = self.heap, self.heap.fields.frame
        if heap.minor <= 9 or heap.minor >= 14:
            end = heap.memory.word(self.address + fields.top)
        else:
            (depth,) = heap.memory.unpack("i", self.address + fields.top)
            slots = depth + len(self._names()) if heap.minor == 10 else depth
            end = self.address + fields.variables + 8 * slots
        if heap.minor >= 15:  # an iterator has its position above it
            end -= 8
        is_empty = end <= self.address + fields.variables + 8 * len(self._names())
        return None if is_empty else self._reference(end - 8)

    @property
    def _code(self) -> Object:
        code = self._reference(self.address + self.heap.fields.frame.code)
        if code is None or code.type_name != "code":
            raise Invalid
        return code

    def _names(self) -> list[str]:
        tuples = filter(None, map(self._code.field, self.heap.fields.variable_names))
        return [name.text() or "" for names in tuples for name in names.items()]

    def _reference(self, address: int) -> Object | None:
        bits = self.heap.memory.word(address)
        is_object = bits > _TAG_BITS and bits & _TAG_BITS != _TAG_BITS
        return Object(self.heap, bits & ~_TAG_BITS) if is_object else None


class Thread(NamedTuple):
    heap: Heap
    address: int

    @property
    def pthread(self) -> int:
        """What `threading.get_ident` returns in it."""
        return self.heap.memory.word(self.address + self.heap.fields.thread.pthread)

    def frames(self) -> list[Frame]:
        """Outermost first, and without those of our own recorder."""
        return [frame for frame in self._of_python(self._records()) if _is_visible(frame.place)]

    def stack(self) -> RawStack:
        """The places of `frames`, read afresh.

        A frame that returns or yields under the read cuts the stack short. So a stack counts only
        if it begins with a frame that is marked as a thread's first, or if it never changes.
        """
        memory, (fields, marks) = self.heap.memory, self.heap.fields.frame.is_outermost
        stacks = []
        for attempt in range(_ATTEMPTS):
            memory.forget()
            with suppress(Invalid):
                records = self._records()
                positions = [frame.position() for frame in self._of_python(records)]
                places = (self.heap.code.frame(*one, with_class=True) for one in positions)
                stacks.append(tuple(filter(_is_visible, places)))
                if not records or memory.unpack(fields, records[0]) == marks:
                    return stacks[-1]
            time.sleep(attempt * _BACK_OFF_S)  # it may have lost its CPU halfway into a call
        if not stacks or stacks.count(stacks[0]) < _ATTEMPTS:
            raise Invalid
        return stacks[0]

    def name(self) -> str:
        """That of the `threading.Thread` whose method is its outermost frame, or ""."""
        with suppress(Invalid, IndexError, KeyError):
            if name := self._of_python(self._records())[0].locals()["self"].attribute("_name"):
                return name.text() or ""
        return ""

    def _records(self) -> list[int]:
        """The address of each frame, outermost first."""
        memory, fields = self.heap.memory, self.heap.fields
        address = memory.word(self.address + fields.thread.frame)
        if fields.thread.frame_in_cframe is not None:
            address = memory.word(address + fields.thread.frame_in_cframe)
        return _chain(self.heap, address, fields.frame.previous, _MAX_FRAMES)[::-1]

    def _of_python(self, records: list[int]) -> list[Frame]:
        """Leaves out the frames that only mark a call from C."""
        read, owner = self.heap.memory.read, self.heap.fields.frame.owner
        return [
            Frame(self.heap, at)
            for at in records
            if not owner or read(at + owner, 1)[0] < cpython.FIRST_SHIM_OWNER
        ]

    def exception(self) -> Object | None:
        """The exception that the thread is handling, in `except`, `finally` or `__exit__`."""
        memory, fields = self.heap.memory, self.heap.fields.thread
        item = memory.word(self.address + fields.handled)
        for _ in range(_MAX_FRAMES):  # each running generator has an item of its own
            value, item = memory.unpack(fields.handled_item, item)
            if value and Object(self.heap, value).is_a("BaseException"):
                return Object(self.heap, value)
            if not item:
                break
        return None


class Python:
    def __init__(self, memory: Memory, found: cpython.Interpreter) -> None:
        self.heap, self.image = Heap(memory, found.layout), found.image
        self._runtime, self._offsets = found.runtime, found.offsets
        self._interpreter = memory.word(found.runtime + found.offsets.interpreters + 8)

    @property
    def is_finalizing(self) -> bool:
        """Whether the script, its threads and its exit handlers have all ended."""
        return self.heap.memory.word(self._runtime + self._offsets.finalizing) != 0

    def threads(self) -> list[Thread]:
        """Those of the main interpreter, oldest first. It has none before and after its life."""
        if not self._interpreter:
            return []
        newest = self.heap.memory.word(self._interpreter + self._offsets.threads)
        addresses = _chain(self.heap, newest, cpython.NEXT_THREAD, _MAX_THREADS)
        return [Thread(self.heap, address) for address in reversed(addresses)]

    def holds_gil(self, thread: Thread) -> bool:
        owner = self._interpreter if self.heap.minor >= 12 else self._runtime
        return self.heap.memory.unpack(cpython.GIL, owner + self._offsets.gil) == (
            thread.address,
            1,
        )


@contextmanager
def attach(pid: int, files: Mapping[str, int] | None = None) -> Iterator[Python]:
    """Raises `Invalid` if the process has no Python that we know. `files` are its mapped files."""
    with Pages(pid) as memory:
        key = "python", pid
        found = shared.once(key, lambda: cpython.find(memory, files or mapped_files(pid)))
        yield Python(memory, found)


def frame_of(generator: Object) -> Frame | None:
    """The frame of a generator or coroutine. That of one that has finished may be `Invalid`."""
    if not generator.is_a("generator", "coroutine", "async_generator"):
        return None
    heap = generator.heap
    at = generator.address + heap.fields.frame.in_generator
    address = at if heap.minor >= 11 else heap.memory.word(at)
    return Frame(heap, address) if address else None


def start_of(function: Object) -> RawFrame | None:
    """Where a function that is written in Python is defined."""
    code = function.is_a("function") and function.field(function.heap.fields.function_code)
    return function.heap.code.start(code.address) if code else None


def traceback_of(exception: Object) -> list[tuple[Frame, RawFrame]]:
    """Each frame that the exception has passed and its place then, down to where it was raised."""
    heap, entries = exception.heap, []
    first = heap.memory.word(exception.address + heap.fields.traceback)
    for address in _chain(heap, first, cpython.SIZE, _MAX_FRAMES):
        _, at, offset = heap.memory.unpack(cpython.TRACEBACK, address)
        frame = Frame(
            heap, heap.memory.word(at + cpython.FRAME_IN_OBJECT) if heap.minor > 10 else at
        )
        entries.append((frame, heap.code.frame(frame._code.address, offset)))
    return [(frame, place) for frame, place in entries if _is_visible(place)]


def _is_visible(place: RawFrame) -> bool:
    # From 3.13 a call of a class goes through a frame whose code has no file of its own.
    return not place.file.startswith(HIDDEN_FILE) and place.file != place.function


def _chain(heap: Heap, first: int, next_at: int, limit: int) -> list[int]:
    """The nodes of a linked list."""
    nodes: dict[int, None] = {}
    while first:
        if first in nodes or len(nodes) >= limit:
            raise Invalid
        nodes[first] = None
        first = heap.memory.word(first + next_at)
    return list(nodes)
