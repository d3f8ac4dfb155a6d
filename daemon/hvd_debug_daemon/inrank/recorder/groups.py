"""The ring's table of groups, and each group's counts of collectives and messages."""

from __future__ import annotations

from _collections import deque  # type: ignore[import-not-found]
from itertools import count

from . import layout

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any


# A group's id is its description modulo this prime, as `hash` would differ between ranks.
_ID_MODULUS = 0x4F1B_BCDC_BFA5_3E3B


class Counters(dict):  # type: ignore[type-arg]
    """By peer: the word that counts its messages, and a function that gives the next number.

    That function is atomic. With `words[at] += 1`, two threads could lose a count for good.
    """

    def __init__(self, ring: Any, group_id: int, kind: int) -> None:
        self._ring, self._group_id, self._kind = ring, group_id, kind

    def __missing__(self, peer: int) -> Any:
        if not (self._group_id and 0 <= peer < 1 << 31):  # no rank, such as PROC_NULL
            return layout.UNUSED_AT, int
        free = self._ring.groups.free_counters
        at = free.popleft() if free else layout.UNCOUNTED_AT
        if at != layout.UNCOUNTED_AT:
            self._ring.write(at, 0, self._kind, peer, self._group_id)
        return self.setdefault(peer, (at, count(1).__next__))

    def add(self, peer: int) -> int:
        """Counts a message, and returns its number."""
        at, next_number = self[peer]
        self._ring.words[at] = number = next_number()
        return number  # type: ignore[no-any-return]


class Group:
    """A communicator, window, file or process group. One that we cannot identify has the id 0."""

    def __init__(self, ring: Any, at: int, group_id: int, *members: Sequence[int]) -> None:
        self.ring, self.at, self.id, self.members = ring, at, group_id, members
        self.counter, self.collectives = at + layout.GROUP_COLLECTIVES, 0
        self.sent = Counters(ring, group_id, layout.SEND)
        self.received = Counters(ring, group_id, layout.RECEIVE)

    def count(self, step: int = 1) -> int:
        """Counts a collective, and returns its number."""
        self.ring.words[self.counter] = self.collectives = self.collectives + step
        return self.collectives


class Groups:
    def __init__(self, ring: Any) -> None:
        self._ring = ring
        self._free = deque(range(layout.GROUPS_AT, layout.COUNTERS_AT, layout.GROUP_WORDS))
        counters = range(layout.COUNTERS_AT, layout.COUNTERS_END, layout.COUNTER_WORDS)
        self.free_counters = deque(counters)
        self.unknown = Group(ring, self._free.popleft(), 0)

    def add(
        self, origin: object, members: Sequence[int], own_rank: int, remote: Sequence[int] = ()
    ) -> Group:
        """`origin` is whatever tells this group from others, and is equal on all its members.

        An intercommunicator has `remote` members too. They come first, as peers count among them.
        """
        if not self._free:
            return self.unknown
        ours, theirs = _runs(members), _runs(remote)
        description = repr((origin, sorted([ours, theirs]))).encode()
        group_id = int.from_bytes(description, "big") % _ID_MODULUS + 1
        group = Group(self._ring, self._free.popleft(), group_id, members, remote)
        note = self._ring.note([own_rank, theirs + ours, bool(remote)])
        self._ring.write(group.at, note, 0, group_id)
        return group

    def drop(self, group: Group) -> None:
        if group.id:
            self._free.append(group.at)
            for counters in (group.sent, group.received):
                used = [at for at, _ in counters.values() if at != layout.UNCOUNTED_AT]
                # Requests may outlive their group, and must not count in another's words.
                counters.update(dict.fromkeys(counters, (layout.UNUSED_AT, int)))
                self.free_counters.extend(used)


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
