"""Writes calls and groups to the mapped file that layout.py describes.

Free slots wait in a queue, so the oldest completed call is overwritten first and an open call
never is. Threads need no lock: a slot belongs to whoever took it from the queue.
"""

from __future__ import annotations

import json
import mmap
import os
import struct
from collections import OrderedDict, defaultdict, deque
from hashlib import blake2b
from time import monotonic

from . import layout, sites
from .hide_frames import conceal
from .layout import BEGAN, ENDED, NOTHING, POSTED, STATE, TEXT_SIZE, WORD

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from types import CodeType, FrameType
    from typing import Any

# Requests that nobody ever waits on must not use up the slots.
MAX_POSTED = 400
MAX_FAILED = 16
MAX_SITES = 2048

_write_call = layout.NEW_CALL.pack_into


class Operation:
    """One function of a library, and the places that it has been called from."""

    __slots__ = ("description", "direct", "known")

    def __init__(self, library: str, name: str, kind: int) -> None:
        self.description = [library, name, kind]
        # By instruction offset, because hashing a code object or asking for a line is slow.
        self.direct: dict[int, tuple[CodeType, int]] = {}
        self.known: dict[tuple[int, int], tuple[CodeType, int]] = {}


class Group:
    """A communicator or process group. An id of 0 stands for one that we cannot identify."""

    __slots__ = ("at", "collectives", "counter", "id", "members", "received", "sent")

    def __init__(self, identity: int, at: int, members: Sequence[int]) -> None:
        self.id = identity
        self.at = at
        self.counter = at + layout.GROUP_COLLECTIVES
        self.collectives = 0
        self.members = members
        self.sent: dict[int, int] = defaultdict(int)
        self.received: dict[int, int] = defaultdict(int)


class Ring:
    def __init__(self, path: str) -> None:
        self._path: str | None = path
        self._use(_create(path))
        self.free = deque(range(layout.CALLS_AT, layout.GROUPS_AT, layout.CALL_WORDS))
        self.posted: OrderedDict[object, int] = OrderedDict()
        self._failed: deque[int] = deque()
        self._free_groups = deque(range(layout.GROUPS_AT, layout.GROUPS_END, layout.GROUP_WORDS))
        self.unknown_group = Group(0, self._free_groups.popleft(), ())
        self._notes: dict[str, int] = {}
        self._operations: dict[tuple[str, str, int], Operation] = {}
        self._dtypes: dict[tuple[str, str], int] = {}
        self._on_gpu: set[int] = set()
        self._started: list[str] = []

    def _use(self, memory: Any) -> None:
        self.memory = memory
        self.words = memoryview(memory).cast("q")
        self.times = memoryview(memory).cast("d")

    def operation(self, library: str, name: str, kind: int) -> Operation:
        key = library, name, kind
        return self._operations.get(key) or self._operations.setdefault(key, Operation(*key))

    def begin(
        self,
        operation: Operation,
        caller: FrameType,
        group: int = 0,
        sequence: int = 0,
        peer: int = NOTHING,
        tag: int = NOTHING,
        dtype: int = 0,
    ) -> int:
        """Open a call that the thread waits on, and return its slot."""
        seen = operation.direct.get(caller.f_lasti)
        if seen is None or seen[0] is not caller.f_code:
            seen = self.place(operation, caller)
        slot = self.free.popleft()
        try:
            _write_call(
                self.memory, slot * WORD, seen[1], group, sequence, peer, tag, dtype, monotonic()
            )
        except struct.error:  # the library is about to refuse these arguments itself
            _write_call(self.memory, slot * WORD, seen[1], 0, 0, NOTHING, NOTHING, 0, monotonic())
        return slot

    def place(self, operation: Operation, caller: FrameType) -> tuple[CodeType, int]:
        frame = sites.innermost_own(caller)
        code = frame.f_code
        key = id(code), frame.f_lasti  # the entry keeps the code, and so its id, alive
        seen = operation.known.get(key)
        if seen is None:
            if len(operation.known) >= MAX_SITES:
                return code, self.note([*operation.description, None])
            note = self.note([*operation.description, sites.describe(frame)])
            seen = operation.known[key] = code, note
        if frame is caller and sites.is_own(code.co_filename):
            operation.direct[frame.f_lasti] = seen
        return seen

    def end(self, slot: int) -> None:
        self.times[slot] = monotonic()  # ENDED is a call's first word
        self.free.append(slot)

    def end_on_host(self, slot: int) -> None:
        """NCCL's calls return once the work is queued on the GPU, where it may still be stuck."""
        self.times[slot + ENDED] = monotonic()
        if self.words[slot + layout.DTYPE] in self._on_gpu:
            self.words[slot + STATE] = layout.ON_DEVICE
        self.end(slot)

    def forget(self, slot: int) -> None:
        """Close a call that was no operation after all, or whose end we will never see."""
        self.words[slot + STATE] = layout.FORGOTTEN
        self.free.append(slot)

    def fail(self, slot: int, error: BaseException) -> None:
        """Close a call that raised, and keep it: it shows whom this rank was waiting for."""
        start = layout.text_start(slot)
        text = bytes(self.memory[start : start + self.words[slot + TEXT_SIZE]]) or b"\n"
        message = error.args[0] if error.args and isinstance(error.args[0], str) else ""
        problem = f"{type(error).__name__}: {message}" if message else type(error).__name__
        self._write_text(slot, text[:120] + b"\n" + problem.encode(errors="replace"))
        self.words[slot + STATE] = layout.FAILED
        self.times[slot + ENDED] = monotonic()
        self._failed.append(slot)
        if len(self._failed) > MAX_FAILED:
            self.free.append(self._failed.popleft())

    def label(self, slot: int, name: str = "", shape: str = "") -> None:
        self._write_text(slot, f"{name}\n{shape[:100]}".encode(errors="replace"))

    def _write_text(self, slot: int, text: bytes) -> None:
        text = text[: layout.TEXT_BYTES]
        start = layout.text_start(slot)
        self.memory[start : start + len(text)] = text
        self.words[slot + TEXT_SIZE] = len(text)

    def post(self, key: object, slot: int) -> None:
        """Leave a non-blocking call open, in `posted`, with no thread waiting on it."""
        self.words[slot + STATE] = POSTED
        posted = self.posted
        earlier = posted.pop(key, 0)
        if earlier:  # MPI gives one handle to all the sends that it finished at once
            self.end(earlier)
        posted[key] = slot
        if len(posted) > MAX_POSTED:
            self.forget(posted.popitem(last=False)[1])

    def wait_on(self, slot: int, state: int = layout.WAITED_ON) -> None:
        """A wait is as old as the waiting, however long ago the request was posted."""
        self.times[slot + BEGAN] = monotonic()
        self.words[slot + STATE] = state

    def add_group(self, origin: object, members: Sequence[int], own_rank: int) -> Group:
        """`origin` is whatever tells this group from others, and is equal on all its members."""
        if not self._free_groups:
            return self.unknown_group
        runs = _runs(members)
        digest = blake2b(repr((origin, runs)).encode(), digest_size=7).digest()
        group = Group(int.from_bytes(digest, "little") + 1, self._free_groups.popleft(), members)
        note = self.note([own_rank, runs])
        layout.GROUP_ENTRY.pack_into(self.memory, group.at * WORD, note, 0, group.id)
        return group

    def drop_group(self, group: Group) -> None:
        if group.id:
            self._free_groups.append(group.at)

    def count_collective(self, group: Group, step: int = 1) -> int:
        self.words[group.counter] = group.collectives = group.collectives + step
        return group.collectives

    def set_started(self, library: str, started: bool = True) -> None:
        self._started = [name for name in self._started if name != library] + [library] * started
        self.words[layout.STARTED_AT] = self.note(self._started)

    def dtype(self, name: str, device: str = "") -> int:
        key = name, device
        if key not in self._dtypes:
            self._dtypes[key] = self.note(key)
            if device == "cuda":
                self._on_gpu.add(self._dtypes[key])
        return self._dtypes[key]

    def note(self, value: object) -> int:
        line = json.dumps(value) + "\n"
        if line not in self._notes and self._path is not None:
            self._notes[line] = _append(self._path, line.encode())
        return self._notes.get(line, 0)

    def give_up(self, problem: Exception) -> None:
        self.words[layout.OFF_AT] = NOTHING
        try:
            self.words[layout.OFF_AT] = self.note(repr(problem)[:200])
        finally:
            self.abandon()

    def abandon(self) -> None:
        """Send further writes nowhere. Wrappers that hold this ring may still be running."""
        self._path = None
        self._use(bytearray(layout.MAPPED_BYTES))
        # Those that hold the mapping itself write only to a slot from one of these two.
        self.free.clear()
        self.posted.clear()
        self.free = deque(range(layout.CALLS_AT, layout.GROUPS_AT, layout.CALL_WORDS))
        self.posted = OrderedDict()


def _create(path: str) -> mmap.mmap:
    """The file appears whole, and replaces the one from before an `exec`."""
    draft = path + ".new"
    descriptor = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600)
    try:
        # Touching a page that a full file system cannot supply would raise SIGBUS.
        os.posix_fallocate(descriptor, 0, layout.MAPPED_BYTES)
        os.write(descriptor, struct.pack("=q", layout.MAGIC))
        memory = mmap.mmap(descriptor, layout.MAPPED_BYTES)
        os.rename(draft, path)
    except OSError:
        os.unlink(draft)
        raise
    finally:
        os.close(descriptor)
    return memory


def _append(path: str, line: bytes) -> int:
    # Opened anew each time: a job may close descriptors that it does not know, and reuse them.
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW)
    try:
        written = os.write(descriptor, line)
        end = os.lseek(descriptor, 0, os.SEEK_CUR)
    finally:
        os.close(descriptor)
    if written < len(line) or end > layout.MAX_FILE_BYTES:
        raise OSError("no room for more call sites and groups")
    return end - written


def _runs(members: Sequence[int]) -> list[list[int]]:
    """Members as (first, step, count), since real groups are strides through the world."""
    runs: list[list[int]] = []
    for member in members:
        if runs and runs[-1][2] == 1:
            runs[-1][1:] = member - runs[-1][0], 2
        elif runs and member == runs[-1][0] + runs[-1][1] * runs[-1][2]:
            runs[-1][2] += 1
        else:
            runs.append([member, 1, 1])
    return runs


conceal(globals())
