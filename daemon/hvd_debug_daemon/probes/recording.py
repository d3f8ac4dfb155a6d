"""Reads what the recorder wrote inside a rank (see recorder/layout.py).

The rank goes on writing while we read, and anything may have overwritten the file, so every
number is checked before it is used. A file that makes no sense raises ValueError.
"""

from __future__ import annotations

import json
import math
import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from hvd_debug_proto.parts import add_members
from hvd_debug_proto.report_pb2 import Call, Ending, Frame, Group, Parts, Recording

from ..inrank.recorder import layout
from . import threads

RECENT_CALLS = 32
MAX_MEMBERS = 1 << 22  # in all groups together
MAX_ENDING_BYTES = 1 << 20
MAX_TEXT = 4096
_POLLING_S = 1.0
_CALLS_END = layout.GROUPS_AT * layout.WORD
_WAITING = (layout.WAITED_ON, layout.ONE_OF_SEVERAL)


class Recorded(NamedTuple):
    recording: Recording
    ending: Ending | None


class Pulse(NamedTuple):
    completed_at: float | None  # the last operation, on time.monotonic(); polls do not count
    waiting_s: float  # the age of the oldest call that a thread waits on or polls, or 0


class _Slot(NamedTuple):
    at: int
    ended: float
    polled: float
    state: int
    text_size: int
    place: int
    group: int
    sequence: int
    peer: int
    tag: int
    dtype: int
    began: float


def pulse(folder: Path, pid: int) -> Pulse | None:
    """Whether the rank completes operations or waits, at a fraction of the cost of `read`."""
    data = _read_file(folder / f"ring-{pid}", _CALLS_END)
    if data is None:
        return None
    _check(data, _CALLS_END)
    return _pulse(data)


def read(folder: Path, pid: int, parts: Parts) -> Recorded | None:
    """None if the process has recorded nothing. The groups' members are added to `parts`."""
    with _refusing_nonsense():
        ending = _read_ending(folder / f"ending-{pid}")
        path = folder / f"ring-{pid}"
        earlier = _read_file(path, _CALLS_END)
        data = _read_file(path, layout.MAX_FILE_BYTES)
        if earlier is None or data is None:
            return None if ending is None else Recorded(Recording(), ending)
        try:
            _check(data, layout.MAPPED_BYTES)
        except ValueError:
            if ending is None:
                raise
            return Recorded(Recording(), ending)
        return Recorded(_Ring(data).recording(earlier, parts), ending)


def add_source(recorded: Recorded, pid: int) -> None:
    """Quote the user's code, as the process `pid` sees it. Calls are many, so each gets a line."""
    sites = [call.site for call in (*recorded.recording.open, *recorded.recording.recent)]
    threads.add_source(pid, [*sites, *(recorded.ending.frames if recorded.ending else ())])
    for site in sites:
        if site.context:
            index = site.line - site.context_start
            site.context_start, site.context[:] = site.line, site.context[index : index + 1]


@contextmanager
def _refusing_nonsense() -> Iterator[None]:
    """Protobuf and unpacking check the types and ranges of the notes for us."""
    try:
        yield
    except (TypeError, LookupError, OverflowError, RecursionError, AttributeError) as problem:
        raise ValueError(f"the recording is damaged: {problem}") from problem


def _read_file(path: Path, limit: int) -> bytes | None:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except FileNotFoundError:
        return None
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise ValueError(f"{path} is not a plain file")
        # Room for a note that is appended meanwhile, since a call may already refer to it.
        return os.read(descriptor, min(limit, status.st_size + 65536))
    finally:
        os.close(descriptor)


def _word(data: bytes, at: int) -> int:
    return memoryview(data)[at * layout.WORD : (at + 1) * layout.WORD].cast("q")[0]


def _check(data: bytes, size: int) -> None:
    if len(data) < size or _word(data, layout.MAGIC_AT) != layout.MAGIC:
        raise ValueError("the recording is cut short, or of another version")
    off = _word(data, layout.OFF_AT)
    if off:
        reason = data[off : off + 400].partition(b"\n")[0] if off > 0 else b""
        raise ValueError(f"the recorder switched itself off {reason.decode(errors='replace')}")


def _pulse(data: bytes) -> Pulse:
    calls = memoryview(data)[layout.CALLS_AT * layout.WORD : _CALLS_END]
    times, words, step = calls.cast("d"), calls.cast("q"), layout.CALL_WORDS
    moments = (times[word::step].tolist() for word in (layout.BEGAN, layout.ENDED, layout.POLLED))
    now = time.monotonic()
    last_end, last_state, first_wait = 0.0, layout.WAITED_ON, now
    for state, began, ended, polled in zip(words[layout.STATE :: step].tolist(), *moments):
        if ended:
            if ended > last_end and state != layout.FAILED:
                last_end, last_state = ended, state
        elif 0 < began < first_wait and (
            state in _WAITING or (state == layout.POSTED and now - polled < _POLLING_S)
        ):
            first_wait = began
    if last_state == layout.ON_DEVICE:  # only its peers' counts can tell whether it has finished
        first_wait = min(first_wait, last_end)
    if not math.isfinite(last_end):
        raise ValueError("the recording holds an impossible time")
    return Pulse(min(last_end, now) or None, now - first_wait)


def _age(now: float, then: float) -> float:
    if not (math.isfinite(then) and then >= 0):
        raise ValueError("the recording holds an impossible time")
    return max(0.0, now - then)


class _Ring:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._now = time.monotonic()
        self._notes: dict[int, Any] = {}
        self._members: dict[int, list[int]] = {}  # by group id
        self._noted_bytes = 0

    def recording(self, earlier: bytes, parts: Parts) -> Recording:
        groups = list(self._groups(parts))
        slots = sorted(self._settled_slots(earlier), key=lambda slot: slot.began)
        started = _word(self._data, layout.STARTED_AT)
        return Recording(
            groups=groups,
            open=[self._call(slot) for slot in slots if not slot.ended],
            recent=[self._call(slot) for slot in _telling([s for s in slots if s.ended])],
            started=[_text(name) for name in self._note(started)[:64]] if started else [],
        )

    def _note(self, offset: int) -> Any:
        if offset not in self._notes:
            if not layout.MAPPED_BYTES <= offset < len(self._data):
                raise ValueError("the recording refers to a note that it does not hold")
            line = self._data[offset : self._data.index(b"\n", offset)]
            self._noted_bytes += len(line)
            if self._noted_bytes > len(self._data):
                raise ValueError("the recording's notes overlap")
            self._notes[offset] = json.loads(line)
        return self._notes[offset]

    def _groups(self, parts: Parts) -> Iterator[Group]:
        table = self._data[_CALLS_END : layout.TEXTS_START].rstrip(b"\0")
        table += bytes(-len(table) % layout.GROUP_ENTRY.size)
        known: dict[int, tuple[list[int], str]] = {}
        room = MAX_MEMBERS
        for note, collectives, identity in layout.GROUP_ENTRY.iter_unpack(table):
            if not (identity and note):
                continue
            own_rank, runs = self._note(note)
            if note not in known:
                members = _expand(runs, room)
                room -= len(members)
                known[note] = members, add_members(parts, members)
            self._members[identity], key = known[note]
            yield Group(id=f"{identity:x}", members=key, collectives=collectives, own_rank=own_rank)

    def _settled_slots(self, earlier: bytes) -> Iterator[_Slot]:
        """A slot that changed between two reads may be torn, and is too young to matter."""
        places = range(layout.CALLS_AT, layout.GROUPS_AT, layout.CALL_WORDS)
        rows = layout.CALL.iter_unpack(self._data[layout.CALLS_AT * layout.WORD : _CALLS_END])
        for slot in (_Slot(at, *row) for at, row in zip(places, rows) if row[layout.BEGAN]):
            start = slot.at * layout.WORD
            if slot.state != layout.FORGOTTEN:
                # POLLED changes all the time in a slot that is otherwise at rest.
                rest = slice(start + layout.STATE * layout.WORD, start + layout.CALL.size)
                if self._data[rest] == earlier[rest]:
                    yield slot

    def _call(self, slot: _Slot) -> Call:
        library, name, kind, site = self._note(slot.place)
        if kind not in (layout.COLLECTIVE, layout.SEND, layout.RECEIVE, layout.STARTUP):
            raise ValueError("the recording holds an unknown kind of call")
        start = layout.text_start(slot.at)
        text = self._data[start : start + min(max(slot.text_size, 0), layout.TEXT_BYTES)]
        label, shape, error = [*text.decode(errors="replace").split("\n", 2), "", ""][:3]
        call = Call(library=_text(library), name=label or _text(name), kind=kind)
        call.age_s = _age(self._now, slot.began)
        if site is not None:
            call.site.CopyFrom(_frame(site))
        if slot.ended:
            call.took_s = max(0.0, call.age_s - _age(self._now, slot.ended))
            call.error = (error or "an error") if slot.state == layout.FAILED else ""
        else:
            call.blocking = slot.state in _WAITING
            call.alternative = slot.state == layout.ONE_OF_SEVERAL
            if slot.polled:
                call.polled_s = _age(self._now, slot.polled)
        if slot.group in self._members:
            self._add_details(call, slot, shape)
        return call

    def _add_details(self, call: Call, slot: _Slot, shape: str) -> None:
        members = self._members[slot.group]
        call.group, call.sequence = f"{slot.group:x}", max(0, slot.sequence)
        peer = members[slot.peer] if 0 <= slot.peer < len(members) else None
        if call.kind != layout.COLLECTIVE:
            if peer is not None:
                call.peer = peer
            if 0 <= slot.tag < 1 << 31:
                call.tag = slot.tag
            return
        if peer is not None:
            call.arguments.root = peer
        if shape or slot.tag >= 0:
            call.arguments.shape = shape or f"[{slot.tag}]"
        if slot.dtype:
            call.arguments.dtype, call.arguments.device = map(_text, self._note(slot.dtype))


def _telling(ended: list[_Slot]) -> list[_Slot]:
    """The last calls, those that raised, and the last one with each peer or group."""
    last = {(slot.place, slot.group, slot.peer): slot for slot in ended}
    keep = {slot.at for slot in (*ended[-RECENT_CALLS:], *last.values())}
    return [slot for slot in ended if slot.at in keep or slot.state == layout.FAILED]


def _expand(runs: Any, room: int) -> list[int]:
    members: list[int] = []
    for first, step, count in runs:
        last = first + step * (count - 1)
        if not (0 < count <= room - len(members) and min(first, last) >= 0):
            raise ValueError("the recording holds an impossible group")
        members.extend(range(first, first + step * count, step))
    return members


def _read_ending(path: Path) -> Ending | None:
    data = _read_file(path, MAX_ENDING_BYTES)
    if data is None:
        return None
    written = json.loads(data)
    return Ending(
        age_s=_age(time.monotonic(), written["at"]),
        exit_code=written.get("exit_code"),
        exception=_text(written.get("exception", "")),
        message=_text(written.get("message", "")),
        frames=[_frame(frame) for frame in written["frames"][-200:]],
        orderly=written["orderly"],
    )


def _frame(described: Any) -> Frame:
    file, line, function, own = described
    return Frame(file=_text(file), line=line, function=_text(function), own=own)


def _text(value: Any) -> str:
    """Protobuf refuses the lone surrogates that Python keeps undecodable file names in."""
    return str.encode(value[:MAX_TEXT], errors="replace").decode()
