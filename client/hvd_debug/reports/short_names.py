"""Shortens long operation names, such as TensorFlow's, to the parts that tell them apart."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import Counter
from functools import cached_property
from itertools import groupby
from os.path import commonprefix

from ..verdict import Finding, RankState, Side, Stall, Verdict, Waiting
from .plain import cut

_LONGEST = 1000
# A word with its numbers and the punctuation after it: "cond_12/".
_PIECE = re.compile(r"[^\W\d_]+(?:[_.:]?\d+)*[\W_]*|[\W\d_]+")
_OPERATION_TYPE = re.compile(r"Horovod[A-Z]")


class ShortNames:
    """Two names of a verdict never get the same short form, unless they are absurdly long."""

    def __init__(self, verdict: Verdict, width: int = 56) -> None:
        self._width = width
        sides = [side for finding in verdict.findings for side in finding.sides]
        holders: list[Finding | Side | Stall | Waiting | RankState]
        holders = [*verdict.findings, *sides, *verdict.stalls, *verdict.waits, *verdict.rank_states]
        names = {name for each in holders for name in each.operations}
        self._long = sorted({name[:_LONGEST] for name in names if len(name) > self._width})
        self._owners: dict[str, str] = {}

    def within(self, text: str) -> str:
        """The text with each long name in it shortened."""
        found = [name for name in self._long if name in text] if len(text) > self._width else []
        for name in sorted(found, key=len, reverse=True):
            if name in text:
                text = text.replace(name, self._shortened(name))
        return text

    def _shortened(self, name: str) -> str:
        pieces = _PIECE.findall(name)
        kept = self._essential(name, pieces)
        room = self._width - sum(len(pieces[index]) + 1 for index in kept)
        # Then the rarest pieces, and of equally rare ones the later, which name the layer.
        for index in sorted(range(len(pieces)), key=lambda i: (self._counts[pieces[i]], -i)):
            if index not in kept:
                room -= len(pieces[index]) + (not kept & {index - 1, index + 1})
                if room < 0:
                    break
                kept.add(index)
        runs = groupby(range(len(pieces)), key=kept.__contains__)
        short = "".join("".join(pieces[i] for i in run) if keep else "…" for keep, run in runs)
        short = cut(short, 2 * self._width)
        return short if self._owners.setdefault(short, name) == name else name

    def _essential(self, name: str, pieces: list[str]) -> set[int]:
        """The operation's type, and where the name first differs from the most similar ones."""
        types = [index for index, piece in enumerate(pieces) if _OPERATION_TYPE.match(piece)]
        kept = set(types[-1:] or [0])
        place = bisect_left(self._long, name)
        for other in {*self._long[max(place - 1, 0) : place + 2]} - {name}:
            shared = commonprefix([pieces, _PIECE.findall(other)])  # noqa: RUF071
            kept.add(min(len(shared), len(pieces) - 1))
        return kept

    @cached_property
    def _counts(self) -> Counter[str]:
        sample = self._long[:: len(self._long) // 1000 + 1]
        return Counter(piece for name in sample for piece in set(_PIECE.findall(name)))
