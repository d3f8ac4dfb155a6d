"""Finds the work that a rank's stacks do not show: data being moved, and busy children."""

from __future__ import annotations

from collections import deque
from contextlib import suppress
from dataclasses import dataclass

from hvd_debug_proto.report_pb2 import Identity, Work

from ..clock import Clock
from ..inrank import launchers, procfs
from ..probes import process, transfers
from . import children

_WINDOW_S = 1.0
_HISTORY_S = 17.0  # reaches the sidecar's previous look at an idle rank
_STATE_SAMPLES = 5
_BUSY_PERCENT = 15.0  # a shell loop that polls and sleeps takes a few
_MAX_MEASURED = 16


@dataclass
class _Reading:
    at: float
    place: object  # where the rank's main thread was
    totals: dict[int, transfers.Totals]  # by pid, for the rank and some descendants
    cpu_s: dict[int, float]  # for each descendant, with the children that it has reaped
    reaped_cpu_s: float  # for the rank's own reaped children


class WorkMeter:
    """Measures over one second, and also back to earlier looks, as data may move in bursts."""

    def __init__(self, pid: int, identity: Identity, clock: Clock) -> None:
        self._pid, self._identity, self._clock = pid, identity, clock
        self._history: deque[_Reading] = deque(maxlen=8)
        self._programs: dict[int, str] = {}

    def note(self, place: object, descendants: list[int]) -> None:
        """Keeps a reading. It is compared only with later ones at the same place in the code."""
        self._history.append(self._read(place, descendants, sockets=False))

    def forget(self) -> None:
        self._history.clear()

    def writers(self) -> list[int]:
        """The threads, the descendants' too, that wrote between the readings that are kept."""
        readings = list(self._history)
        found = set()
        for earlier, later in zip(readings, readings[1:]):
            for pid in earlier.totals.keys() & later.totals.keys():
                found.update(transfers.writers(earlier.totals[pid], later.totals[pid]))
        return sorted(found)

    def measure(self, *, is_asleep: bool, is_idle: bool) -> Work | None:
        """Takes a second, unless the rank and its children have been still for that long.

        `is_asleep` speaks of the user's threads, and `is_idle` of all that could move data.
        """
        self._programs = {}
        place = self._history[-1].place if self._history else None
        first = last = self._read(place, self._descendants(), sockets=not is_asleep)
        ages = (_WINDOW_S, _HISTORY_S)
        earlier = [
            r for r in self._history if r.place == place and ages[0] <= first.at - r.at < ages[1]
        ]
        running: list[int] = []
        if not (is_idle or (is_asleep and earlier and earlier[-1].cpu_s == first.cpu_s)):
            for _ in range(_STATE_SAMPLES):
                self._clock.sleep(_WINDOW_S / _STATE_SAMPLES)
                descendants = self._descendants()
                running += [pid for pid in descendants if process.is_runnable(pid, pid)][:1]
            last = self._read(place, descendants, sockets=not is_asleep)
            earlier.append(first)
        windows = (self._between(start, last, running) for start in reversed(earlier))
        return next(filter(None, windows), None)

    def _between(self, first: _Reading, last: _Reading, running: list[int]) -> Work | None:
        seconds = last.at - first.at
        used = {pid: cpu_s - first.cpu_s.get(pid, 0.0) for pid, cpu_s in last.cpu_s.items()}
        total_s = sum(last.cpu_s.values(), last.reaped_cpu_s)
        percent = round(100 * (total_s - sum(first.cpu_s.values(), first.reaped_cpu_s)) / seconds)
        flows = {
            pid: transfers.between(first.totals[pid], totals, seconds)
            for pid, totals in last.totals.items()
            if pid in first.totals
        }
        # On a crowded host a busy child gets little CPU, so count how often one wants some.
        is_busy = percent >= _BUSY_PERCENT or len(running) > _STATE_SAMPLES / 2
        own = flows.pop(self._pid, None)
        if own and (own.target or not is_busy):  # a reaped child's bytes count as its parent's
            return own
        moving = {pid: flow for pid, flow in flows.items() if flow}
        if is_busy and (running or used):
            child, work = running[-1] if running else max(used, key=used.__getitem__), Work()
        elif moving:
            child, work = max(moving.items(), key=lambda item: item[1].bytes_per_s)
        else:
            return own
        work.child_pid, work.children_cpu_percent = child, max(percent, 0)
        work.child_program = self._programs.get(child, "")
        return work

    def _descendants(self) -> list[int]:
        found = children.find(self._pid, self._identity.rank)
        for pid in found:  # a compiler may be gone by the time that it is named
            with suppress(OSError):
                self._programs[pid] = launchers.program(procfs.command(pid))
        return found

    def _read(self, place: object, descendants: list[int], *, sockets: bool) -> _Reading:
        totals = {pid: transfers.read(pid, sockets=False) for pid in descendants[-_MAX_MEASURED:]}
        totals[self._pid] = transfers.read(self._pid, sockets=sockets)
        cpu_s = {}
        for pid in descendants:
            with suppress(OSError):
                cpu_s[pid] = process.cpu_seconds(pid) + process.reaped_cpu_seconds(pid)
        reaped_s = process.reaped_cpu_seconds(self._pid)
        return _Reading(self._clock.monotonic(), place, totals, cpu_s, reaped_s)
