"""Infers where a launcher restarted the ranks, since by default it does not say so."""

from __future__ import annotations

from hvd_debug_proto.output_pb2 import LogPlace, Stall

MAX_ENDS = 1000


class Attempts:
    """An attempt's end was a restart if training goes on after it, or its agent ends another."""

    def __init__(self) -> None:
        # Each end is kept as a stall, which progress.py marks as passed when training goes on.
        self._ends: list[Stall] = []
        self._last_of_agent: dict[object, Stall] = {}

    @property
    def last_end(self) -> int:
        """The offset of the latest attempt's end. Repeats are not folded across it."""
        return self._ends[-1].first.offset if self._ends else 0

    @property
    def restarts(self) -> list[LogPlace]:
        return [end.first for end in self._ends if end.passed]

    def end(self, place: LogPlace, agent: object) -> Stall:
        end = Stall(first=place)
        if agent in self._last_of_agent:
            self._last_of_agent.pop(agent).passed = True
        if agent and len(self._last_of_agent) < MAX_ENDS:
            self._last_of_agent[agent] = end
        self._ends.append(end)
        del self._ends[1 : 1 - MAX_ENDS]  # the first and the latest matter
        return end

    def confirm(self, place: LogPlace) -> None:
        """Record a restart that the launcher has announced."""
        if not self._ends or self._ends[-1].passed:
            self.end(place, None)
        self._ends[-1].passed = True
