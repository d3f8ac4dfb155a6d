"""Searches a text for many words at once."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Sequence

_Hit = tuple[int, int, int]  # which word, and where it begins and ends


class WordSearch:
    def __init__(self, words: Sequence[str]) -> None:
        encoded = [word.encode() for word in words]
        self._words, self._find_all = words, _finder(encoded, overlapping=True)
        # The library uses SIMD for a leftmost search of up to 64 words, and is six times slower
        # otherwise.
        self._finders = [_finder(encoded[first : first + 64]) for first in range(0, len(words), 64)]

    def offsets(self, text: bytes) -> list[int]:
        """Where words begin, in order. A word that overlaps an earlier one may be left out."""
        return sorted(at for find in self._finders for _, at, _ in find(text))

    def words_in(self, text: str) -> set[str]:
        return {self._words[index] for index, _, _ in self._find_all(text.encode())}

    def first(self, text: bytes, start: int, end: int) -> int:
        """Where the first word in this span begins, or else `end`. Quick if it is near."""
        for size in (256, 4096, end):
            if found := self.offsets(text[start : min(start + size, end)]):
                return start + found[0]
        return end


def _finder(words: list[bytes], overlapping: bool = False) -> Callable[[bytes], list[_Hit]]:
    if sys.version_info >= (3, 15):  # the library has no wheel for it, and would need Rust
        each = list(enumerate(re.compile(re.escape(word)) for word in words))
        return lambda text: [(i, *hit.span()) for i, word in each for hit in word.finditer(text)]
    from ahocorasick_rs import BytesAhoCorasick, MatchKind

    search = BytesAhoCorasick(words, MatchKind.Standard if overlapping else MatchKind.LeftmostFirst)
    return lambda text: search.find_matches_as_indexes(text, overlapping)
