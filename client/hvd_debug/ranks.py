"""Sets of ranks, and how they are written."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sized
from itertools import chain
from typing import TypeVar

MAX_RANKS = 1 << 20
_Key = TypeVar("_Key")


class RankSet:
    """An immutable set of ranks below MAX_RANKS. It is a bit mask, so huge jobs stay cheap."""

    __slots__ = ("_bits",)

    def __init__(self, ranks: Iterable[int] = ()) -> None:
        members = list(ranks)
        if members and not 0 <= min(members) <= max(members) < MAX_RANKS:
            raise ValueError(f"a rank must be between 0 and {MAX_RANKS - 1}")
        mask = bytearray(max(members, default=0) // 8 + 1)
        for rank in members:
            mask[rank >> 3] |= 1 << (rank & 7)
        self._bits = int.from_bytes(mask, "little")

    @classmethod
    def one(cls, rank: int) -> RankSet:
        return cls._of(1 << rank)

    @classmethod
    def union(cls, sets: Iterable[RankSet]) -> RankSet:
        bits = 0
        for ranks in sets:
            bits |= ranks._bits
        return cls._of(bits)

    @classmethod
    def _of(cls, bits: int) -> RankSet:
        ranks = cls.__new__(cls)
        ranks._bits = bits
        return ranks

    @property
    def first(self) -> int:
        return (self._bits & -self._bits).bit_length() - 1

    def runs(self) -> Iterator[range]:
        """Each stretch of consecutive ranks, in order."""
        start = max(self.first, 0)
        for run in re.finditer("1+", f"{self._bits >> start:b}"[::-1]):
            yield range(start + run.start(), start + run.end())

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(self.runs())

    def __len__(self) -> int:
        return f"{self._bits:b}".count("1")

    def __bool__(self) -> bool:
        return bool(self._bits)

    def __contains__(self, rank: int) -> bool:
        return bool(self._bits >> rank & 1)

    def __or__(self, other: RankSet) -> RankSet:
        return self._of(self._bits | other._bits)

    def __and__(self, other: RankSet) -> RankSet:
        return self._of(self._bits & other._bits)

    def __sub__(self, other: RankSet) -> RankSet:
        return self._of(self._bits ^ (self._bits & other._bits))

    def __le__(self, other: RankSet) -> bool:
        return self._bits & other._bits == self._bits

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RankSet) and self._bits == other._bits

    def __hash__(self) -> int:
        # An int's own hash repeats every 61 bits, which would make one-rank sets collide.
        return hash((self._bits, self._bits.bit_length()))

    def __repr__(self) -> str:
        return f"RankSet({list(self)})"


def grouped(ranks: Iterable[int], key: Callable[[int], _Key]) -> dict[_Key, RankSet]:
    groups: dict[_Key, list[int]] = {}
    for rank in ranks:
        groups.setdefault(key(rank), []).append(rank)
    return {shared: RankSet(members) for shared, members in groups.items()}


def ranges(ranks: Iterable[int], most: int = 8) -> str:
    """`0-1,3`, ending in `… (40 ranks)` when there are more than `most` ranges."""
    members = ranks if isinstance(ranks, RankSet) else RankSet(ranks)
    runs = list(members.runs())
    text = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:most])
    return text if len(runs) <= most else f"{text},… ({len(members)} ranks)"


def named(ranks: Iterable[int]) -> str:
    """`rank 2` or `ranks 0-1,3`."""
    members = ranks if isinstance(ranks, RankSet) else RankSet(ranks)
    return f"{'rank' if len(members) == 1 else 'ranks'} {ranges(members)}"


def verb(ranks: Sized, one: str, several: str) -> str:
    return one if len(ranks) == 1 else several
