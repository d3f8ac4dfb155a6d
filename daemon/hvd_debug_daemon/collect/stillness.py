"""For how long each thread has done nothing but sleep or poll in one place."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import suppress
from typing import NamedTuple

from ..probes import process, python_frames, syscalls
from ..probes.memory import Invalid
from ..probes.process import Usage
from ..probes.threads import Sample

_POLLING_CPU = 0.1  # of a core; a loop that uses more does some work between its sleeps


class _Rest(NamedTuple):
    since: float
    usage: Usage | None  # as of `seen_at`
    seen_at: float
    poll: Hashable  # what it polls for, and where; None if it is in no such loop
    strayed: bool = False  # the last look found it elsewhere


class Stillness:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._rests: dict[int, _Rest] = {}

    def update(self, threads: list[Sample], now: float, *, may_poll: bool) -> None:
        """Sets each thread's `still_s`. Without `may_poll`, a thread that has woken starts anew."""
        rests = {}
        for thread in threads:
            old = self._rests.get(thread.tid)
            if old and thread.usage and thread.usage.state != "R" and old.usage == thread.usage:
                rest = old._replace(seen_at=now)
            else:
                matters = thread is threads[0] or any(frame.own for frame in thread.frames)
                poll = self._poll(thread) if may_poll and matters else None
                rest = _after_waking(old, _Rest(now, thread.usage, now, poll))
            rests[thread.tid], thread.still_s = rest, now - rest.since
        self._rests = rests

    def look_back(self, threads: list[Sample], now: float) -> None:
        """Adds the sleep from before our first look, which the scheduler knows."""
        for thread in threads:
            rest = self._rests.get(thread.tid)
            if rest and rest.usage and rest.usage.state != "R":
                slept_s = process.longest_sleep_s(self._pid, thread.tid)
                if process.thread_usage(self._pid, thread.tid) == rest.usage:
                    self._rests[thread.tid] = rest._replace(since=min(rest.since, now - slept_s))
                    thread.still_s = max(thread.still_s, slept_s - (now - rest.seen_at))
                    if slept_s > now - rest.seen_at:
                        thread.asleep_since = min(thread.asleep_since, now - slept_s)

    def _poll(self, thread: Sample) -> Hashable:
        is_timed = thread.is_sleeping or syscalls.futex_has_timeout(self._pid, thread.tid)
        if not (thread.pthread and is_timed):
            return None
        from ..probes import polled_files, source_frames  # slow to load

        with suppress(Invalid, OSError), python_frames.attach(self._pid) as python:
            for found in (one for one in python.threads() if one.pthread == thread.pthread):
                stack = source_frames.with_source(found.frames())
                if any(polled_files.polling_loops(stack)):
                    places = [scope.place for scope in stack]
                    return (*places, *polled_files.position(stack))
        return None


def _after_waking(old: _Rest | None, new: _Rest) -> _Rest:
    """A loop that polls is now and then caught on another of its lines, but not twice running."""
    if old is None or old.poll is None or not (old.usage and new.usage):
        return new
    cpu_s = new.usage.cpu_s - old.usage.cpu_s
    if cpu_s > _POLLING_CPU * max(new.seen_at - old.seen_at, 1.0):
        return new
    if new.poll == old.poll:
        return new._replace(since=old.since)
    if new.poll is None and not old.strayed:
        return new._replace(since=old.since, poll=old.poll, strayed=True)
    return new
