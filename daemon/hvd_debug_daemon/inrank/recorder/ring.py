"""Writes calls and notes to the file that layout.py describes.

Free slots wait in a queue, so the oldest completed call is overwritten first and an open call
never is. Threads need no lock: a slot belongs to whoever took it from the queue.
"""

from __future__ import annotations

from _collections import OrderedDict, deque  # type: ignore[import-not-found]
from _thread import _local
from _weakref import ref
from posix import readlink
from time import monotonic

from ..isolation import PrivateImports
from . import files, layout, sites
from .groups import Groups
from .layout import BEGAN, NOTHING, POLLED, POLLED_FROM, POSTED, STATE, TEXT_SIZE, THREAD, WORD

with PrivateImports():
    import _struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType, FrameType

    Site = tuple[ref[CodeType], int]  # the code that made a call, and the note that describes it

_write_call = _struct.Struct(layout.NEW_CALL).pack_into
# What `Ring.begin` raises for a detail that is no 64-bit integer.
UnfitNumber = _struct.error  # type: ignore[attr-defined]

# Slots are held by requests that nobody waits on yet, by calls that raised, and by each thread's
# last call. These limits leave the rest for calls in progress.
MAX_POSTED = 400
MAX_FAILED = 16
MAX_THREADS = 16
MAX_SITES = 2048
_POLLING_PAUSE_S = 30.0  # a longer gap between two polls begins a new wait


class Operation:
    """One function of a library, and the places that it has been called from."""

    __slots__ = ("description", "direct", "known")

    def __init__(self, library: str, name: str, kind: int) -> None:
        self.description = [library, name, kind]
        # `direct` caches calls straight from the user's code by their offset alone, because
        # hashing a code object or asking for a line is slow.
        self.direct: dict[int, Site] = {}
        self.known: dict[tuple[int, int], Site] = {}


class _ThisThread(_local):
    """`id` is the kernel's id of the thread that reads it, or 0 on the main thread."""

    def __init__(self) -> None:
        process, _, thread = readlink("/proc/thread-self").split("/")
        self.id = 0 if thread == process else int(thread)


class Ring:
    def __init__(self, path: str) -> None:
        self._path: str | None = path
        self._notes: dict[str, int] = {}
        self._dtypes: dict[tuple[str, str], int] = {}
        self._use(files.create_ring(path))
        self.groups = Groups(self)
        self._thread = _ThisThread()
        self._operations: dict[tuple[str, str, int], Operation] = {}
        self._on_gpu: set[int] = set()
        self._started: list[str] = []

    def _use(self, memory: memoryview) -> None:
        self.memory, self.words, self.times = memory, memory.cast("q"), memory.cast("d")
        self.free = deque(range(layout.CALLS_AT, layout.GROUPS_AT, layout.CALL_WORDS))
        self.posted: OrderedDict[object, int] = OrderedDict()  # slots, by the key of their request
        self._failed: deque[int] = deque()
        self._last_of_thread: OrderedDict[int, int] = OrderedDict()

    def write(self, at: int, *words: int) -> None:
        _struct.pack_into(f"={len(words)}q", self.memory, at * WORD, *words)

    def note(self, value: object) -> int:
        """The offset of a note with this value."""
        line = ascii(value) + "\n"
        if line not in self._notes and self._path is not None:
            self._notes[line] = files.append(self._path, line.encode())
        return self._notes.get(line, 0)

    def give_up(self, why: object) -> None:
        """Mark the recording as not to be trusted, and stop writing to it."""
        try:
            self.words[layout.OFF_AT] = NOTHING  # in case there is no room for the reason
            self.words[layout.OFF_AT] = self.note((why if type(why) is str else repr(why))[:200])
        finally:
            self.abandon()

    def abandon(self) -> None:
        """Send further writes to private memory. Wrappers that hold this ring stay installed."""
        self._path = None
        self._use(memoryview(bytearray(layout.MAPPED_BYTES)))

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
        if seen is None or seen[0]() is not caller.f_code:
            seen = self._place(operation, caller)
        if not self.free:
            raise MemoryError("more calls are open at once than the ring has slots")
        slot: int = self.free.popleft()
        try:
            _write_call(
                self.memory, slot * WORD, self._thread.id, seen[1],
                group, sequence, peer, tag, dtype, monotonic(),
            )  # fmt: skip
        except BaseException:
            self.forget(slot)
            raise
        return slot

    def _place(self, operation: Operation, caller: FrameType) -> Site:
        frame = sites.innermost_own(caller)
        code = frame.f_code
        key = id(code), frame.f_lasti
        seen = operation.known.get(key)
        if seen is None or seen[0]() is not code:
            if len(operation.known) >= MAX_SITES:
                return ref(code), self.note([*operation.description, None])
            note = self.note([*operation.description, sites.describe(frame)])
            seen = operation.known[key] = ref(code), note
        if frame is caller and sites.is_own(code.co_filename):
            operation.direct[frame.f_lasti] = seen
        return seen

    def end(self, slot: int, _result: object = None) -> None:
        self.times[slot] = monotonic()  # ENDED is a call's first word
        if self._last_of_thread or self.words[slot + THREAD]:
            self._keep_as_last(slot)
        else:
            self.free.append(slot)

    def _keep_as_last(self, slot: int) -> None:
        """Keep each thread's last call, so that a busy thread cannot hide another's progress."""
        thread, last = self.words[slot + THREAD], self._last_of_thread
        earlier = last.pop(thread, 0)
        last[thread] = slot
        if earlier:
            self.free.append(earlier)
        elif len(last) > MAX_THREADS:
            self.free.append(last.popitem(last=False)[1])

    def end_on_host(self, slot: int) -> None:
        """End a call that, on a GPU, has only been queued there and may still be stuck."""
        if self.words[slot + layout.DTYPE] in self._on_gpu:
            self.times[slot + layout.ENDED] = monotonic()  # first, or it would read as posted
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
        self.times[slot + layout.ENDED] = monotonic()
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

    def withdraw(self, key: object) -> None:
        """Forget a posted call, if it is still there."""
        slot = self.posted.pop(key, 0)
        if slot:
            self.forget(slot)

    def wait_on(self, slot: int, state: int = layout.WAITED_ON) -> None:
        """Note that this thread begins to wait for a posted call. Its age starts again."""
        self.times[slot + BEGAN] = monotonic()
        self.words[slot + THREAD] = self._thread.id
        self.words[slot + STATE] = state

    def polled(self, slot: int, caller: FrameType) -> None:
        """Note that a test found the call unfinished. A test from a new place restarts its age."""
        now, place = monotonic(), caller.f_lasti
        is_new = self.words[slot + POLLED_FROM] != place
        if is_new or now - self.times[slot + POLLED] > _POLLING_PAUSE_S:
            self.words[slot + POLLED_FROM] = place
            self.wait_on(slot, POSTED)
        self.times[slot + POLLED] = now

    def last_began(self) -> float:
        return max(self.times[layout.CALLS_AT + BEGAN : layout.GROUPS_AT : layout.CALL_WORDS])

    def set_started(self, library: str, started: bool = True) -> None:
        others = [name for name in self._started if name != library]
        self._started = [*others, library] if started else others
        self.words[layout.STARTED_AT] = self.note(self._started)

    def dtype(self, name: str, device: str = "") -> int:
        key = name, device
        if key not in self._dtypes:
            self._dtypes[key] = self.note(key)
            if device == "cuda":
                self._on_gpu.add(self._dtypes[key])
        return self._dtypes[key]
