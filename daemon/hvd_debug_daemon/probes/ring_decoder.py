"""Decodes a copy of the recorder's ring file (see inrank/recorder/layout.py) into a Recording."""

from __future__ import annotations

import ast
import math
import struct
import time
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

from hvd_debug_proto.parts import add_members
from hvd_debug_proto.report_pb2 import Call, CallKind, Ending, Frame, Group, Parts, Recording

from ..inrank.recorder import layout

RECENT_CALLS = 32
MAX_MEMBERS = 1 << 22  # in all groups together
MAX_TEXT = 4096
CALLS_END = layout.GROUPS_AT * layout.WORD
_UNUSED = bytes(4096)
WAITING = (layout.WAITED_ON, layout.ONE_OF_SEVERAL)


class _Slot(NamedTuple):
    at: int
    ended: float
    polled: float
    polled_from: int
    state: int
    text_size: int
    thread: int
    place: int
    group: int
    sequence: int
    peer: int
    tag: int
    dtype: int
    began: float


def age(now: float, then: float) -> float:
    if not (math.isfinite(then) and then >= 0):
        raise ValueError("the recording holds an impossible time")
    return max(0.0, now - then)


class RingDecoder:
    def __init__(self, data: bytes, frames: Mapping[int, Frame]) -> None:
        """`frames` are those of return addresses, which compiled code gives as its sites."""
        self._data, self._frames = data, frames
        self._now = time.monotonic()
        lines = data[layout.MAPPED_BYTES :].splitlines(keepends=True)
        notes = dict(zip(accumulate(map(len, lines), initial=layout.MAPPED_BYTES), lines))
        self._note = cache(lambda offset: ast.literal_eval(notes[offset].decode()))
        self._members: dict[int, list[int]] = {}  # by group id
        self._intercommunicators: set[int] = set()

    def recording(self, earlier: bytes, parts: Parts) -> Recording:
        groups = dict(self._groups(parts))
        is_miscounted = word(self._data, layout.MISCOUNTED_AT)
        if not is_miscounted:
            self._add_counts(groups)
        slots = sorted(self._settled_slots(earlier), key=lambda slot: slot.began)
        started = word(self._data, layout.STARTED_AT)
        return Recording(
            groups=groups.values(),
            counts_messages=not (is_miscounted or word(self._data, layout.UNCOUNTED_AT)),
            open=[self._call(slot) for slot in slots if not slot.ended],
            recent=[self._call(slot) for slot in _worth_keeping([s for s in slots if s.ended])],
            started=[text(name) for name in self._note(started)[:64]] if started else [],
        )

    def ending(self) -> Ending | None:
        """Compiled code's call of MPI_Finalize or MPI_Abort."""
        (left,) = struct.unpack_from("=d", self._data, layout.LEFT_AT * layout.WORD)
        if not left:
            return None
        site = self._site(self._note(word(self._data, layout.LEFT_FROM_AT))[3])
        code = word(self._data, layout.EXIT_CODE_AT) or None
        frames = [site] if site else []
        return Ending(age_s=age(self._now, left), exit_code=code, frames=frames, orderly=not code)

    def _site(self, noted: Any) -> Frame | None:
        return frame(noted) if isinstance(noted, list) else self._frames.get(noted)

    def _table(self, entry: str, start: int, end: int) -> Iterator[tuple[int, ...]]:
        """The entries between two words, less the unused ones at the end."""
        first, last = start * layout.WORD, end * layout.WORD
        while self._data.endswith(_UNUSED, first, last):  # many times as fast as rstrip
            last -= len(_UNUSED)
        table = self._data[first:last].rstrip(b"\0")
        return struct.iter_unpack(entry, table + bytes(-len(table) % struct.calcsize(entry)))

    def _groups(self, parts: Parts) -> Iterator[tuple[int, Group]]:
        known: dict[int, tuple[list[int], str]] = {}
        room = MAX_MEMBERS
        entries = self._table(layout.GROUP_ENTRY, layout.GROUPS_AT, layout.COUNTERS_AT)
        for note, collectives, identity in entries:
            if not (identity and note):
                continue
            own_rank, runs, is_inter = self._note(note)
            if is_inter:
                self._intercommunicators.add(identity)
            if note not in known:
                members = _expand(runs, room)
                room -= len(members)
                known[note] = members, add_members(parts, members)
            self._members[identity], key = known[note]
            group = Group(id=f"{identity:x}", members=key, collectives=collectives)
            group.own_rank = own_rank
            yield identity, group

    def _add_counts(self, groups: dict[int, Group]) -> None:
        entries = self._table(layout.COUNTER_ENTRY, layout.COUNTERS_AT, layout.COUNTERS_END)
        for count, kind, peer, identity in entries:
            members = self._members.get(identity, ())
            if count > 0 and 0 <= peer < len(members):
                counts = groups[identity].sent if kind == layout.SEND else groups[identity].received
                counts[members[peer]] = count

    def _settled_slots(self, earlier: bytes) -> Iterator[_Slot]:
        """The slots that two reads agree on. The rest may be torn, and are too new to matter."""
        places = range(layout.CALLS_AT, layout.GROUPS_AT, layout.CALL_WORDS)
        start = layout.CALLS_AT * layout.WORD
        reads = (
            struct.iter_unpack(layout.CALL, one[start:CALLS_END]) for one in (self._data, earlier)
        )
        for at, row, before in zip(places, *reads):
            # POLLED changes all the time in a slot that is otherwise at rest.
            is_settled = row[layout.BEGAN] and row[layout.STATE :] == before[layout.STATE :]
            if is_settled and row[layout.STATE] != layout.FORGOTTEN:
                yield _Slot(at, *row)

    def _call(self, slot: _Slot) -> Call:
        library, name, kind, site = self._note(slot.place)
        if kind not in CallKind.values():
            raise ValueError("the recording holds an unknown kind of call")
        start = layout.text_start(slot.at)
        written = self._data[start : start + min(max(slot.text_size, 0), layout.TEXT_BYTES)]
        label, shape, error = [*written.decode(errors="replace").split("\n", 2), "", ""][:3]
        call = Call(library=text(library), name=label or text(name), kind=kind)
        call.age_s, call.thread = age(self._now, slot.began), slot.thread
        if kind in (layout.SEND, layout.RECEIVE):
            call.omitted = slot.dtype
        if found := self._site(site):
            call.site.CopyFrom(found)
        if slot.ended:
            call.took_s = max(0.0, call.age_s - age(self._now, slot.ended))
            call.error = (error or "an error") if slot.state == layout.FAILED else ""
        else:
            call.blocking = slot.state in WAITING
            call.alternative = slot.state == layout.ONE_OF_SEVERAL
            if slot.polled:
                call.polled_s = age(self._now, slot.polled)
        if slot.group in self._members:
            self._add_details(call, slot, shape)
        return call

    def _add_details(self, call: Call, slot: _Slot, shape: str) -> None:
        members = self._members[slot.group]
        peer = members[slot.peer] if 0 <= slot.peer < len(members) else None
        is_inter = slot.group in self._intercommunicators
        if is_inter and peer is None and call.kind != layout.COLLECTIVE:
            return  # only the remote members can answer, and a Group does not say which they are
        call.group, call.sequence = f"{slot.group:x}", max(0, slot.sequence)
        if call.kind != layout.COLLECTIVE:
            if peer is not None:
                call.peer = peer
            if 0 <= slot.tag < 1 << 31:
                call.tag = slot.tag
            return
        if is_inter:  # its two sides give different arguments
            return
        if peer is not None:
            call.arguments.root = peer
        if shape or slot.tag >= 0:
            call.arguments.shape = shape or f"[{slot.tag}]"
        if slot.dtype:
            call.arguments.dtype, call.arguments.device = map(text, self._note(slot.dtype))


def _worth_keeping(ended: list[_Slot]) -> list[_Slot]:
    """The last calls, those that raised, and each thread's last with each peer or group."""
    last = {(slot.thread, slot.place, slot.group, slot.peer): slot for slot in ended}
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


def word(data: bytes, at: int) -> int:
    return memoryview(data)[at * layout.WORD : (at + 1) * layout.WORD].cast("q")[0]


def frame(described: Any) -> Frame:
    file, line, function, own = described
    return Frame(file=text(file), line=line, function=text(function), own=own)


def text(value: Any) -> str:
    """Protobuf refuses the lone surrogates that Python keeps undecodable file names in."""
    return str.encode(value[:MAX_TEXT], errors="replace").decode()
