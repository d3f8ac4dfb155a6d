"""Searches a text for many words at once."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterable, Sequence


class WordSearch:
    def __init__(self, words: Sequence[str]) -> None:
        encoded = [word.encode() for word in words]
        # The library uses SIMD for a leftmost search of up to 64 words, and is six times slower
        # otherwise.
        self._finders = [_finder(encoded[first : first + 64]) for first in range(0, len(words), 64)]

    def offsets(self, text: bytes) -> list[int]:
        """Where words begin, in order. A word that overlaps an earlier one may be left out."""
        return sorted(at for find in self._finders for at in find(text))

    def first(self, text: bytes, start: int, end: int) -> int:
        """Where the first word in this span begins, or else `end`. Quick if it is near."""
        for size in (256, 4096, end):
            if found := self.offsets(text[start : min(start + size, end)]):
                return start + found[0]
        return end


def _finder(words: list[bytes]) -> Callable[[bytes], Iterable[int]]:
    if sys.version_info >= (3, 15):  # the library has no wheel for it, and would need Rust
        return lambda text: (hit.start() for w in words for hit in re.finditer(re.escape(w), text))
    from ahocorasick_rs import BytesAhoCorasick, MatchKind

    search = BytesAhoCorasick(words, matchkind=MatchKind.LeftmostFirst)
    return lambda text: (at for _, at, _ in search.find_matches_as_indexes(text))
