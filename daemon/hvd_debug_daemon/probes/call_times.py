"""When each call in the recorder's ring began and ended, at a fraction of the cost of decoding."""

from __future__ import annotations

import os
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from ..inrank.recorder import layout
from .recording import read_file
from .ring_decoder import CALLS_END, WAITING, word

_NOTE_BYTES = 80  # enough for a call's library and name
_BACKWARD = b"DDP backward"


class TimedCall(NamedTuple):
    began: float  # on time.monotonic()
    ended: float  # 0 while it is open
    thread: int
    state: int
    place: int
    group: int
    sequence: int
    peer: int

    @property
    def blocks(self) -> bool:
        return self.state in WAITING

    @property
    def is_meeting(self) -> bool:
        """Whether it is a collective without a root, which no member leaves before all come."""
        return self.sequence > 0 and self.peer == layout.NOTHING and self.blocks


class RecentCalls(NamedTuple):
    since: float  # later than was asked for, if the ring does not reach so far back
    completed: int  # by all threads
    calls: list[TimedCall]  # the training thread's, oldest first


_FIELDS = (layout.THREAD, layout.STATE, layout.PLACE, layout.GROUP, layout.SEQUENCE, layout.PEER)


class CallTimes:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._is_backward: dict[int, bool] = {}

    def between(self, since: float, now: float) -> RecentCalls | None:
        """The calls that were open at some time in between. None if the rank records none."""
        data = read_file(self._path, CALLS_END)
        if data is None or len(data) < CALLS_END or word(data, layout.OFF_AT):
            return None
        table, step = memoryview(data)[layout.CALLS_AT * layout.WORD :], layout.CALL_WORDS
        times = [table.cast("d")[at::step].tolist() for at in (layout.BEGAN, layout.ENDED)]
        if not any(times[0]):
            return None
        words = [table.cast("q")[at::step].tolist() for at in _FIELDS]
        rows = (row for row in zip(*times, *words) if 0 < row[0] < now and not 0 < row[1] <= since)
        calls = [call for call in map(TimedCall._make, rows) if call.state != layout.FORGOTTEN]
        calls = sorted(call if call.ended <= now else call._replace(ended=0.0) for call in calls)
        starts = [call.began for call in calls if call.ended]
        if len(starts) > layout.CALLS // 2:
            since = max(since, starts[len(starts) // 8])  # skip old calls that the ring has pinned
        # The thread with the most calls trains. A listener waits all the time, in few calls.
        counts = Counter(call.thread for call in calls if call.ended)
        trainer = max(counts, key=counts.__getitem__, default=0)
        completed = sum(call.ended > since for call in calls)
        return RecentCalls(since, completed, [call for call in calls if call.thread == trainer])

    def is_backward(self, call: TimedCall) -> bool:
        """Whether the call is a whole backward pass of DDP, which computes before it waits."""
        if call.place not in self._is_backward:
            ring = os.open(self._path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                note = os.pread(ring, _NOTE_BYTES, max(call.place, 0)).partition(b"\n")[0]
            finally:
                os.close(ring)
            self._is_backward[call.place] = _BACKWARD in note
        return self._is_backward[call.place]
