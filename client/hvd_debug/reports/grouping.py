"""Reports say a thing once for all the ranks of which it is true."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

_K = TypeVar("_K")
_V = TypeVar("_V")


def alike(pairs: Iterable[tuple[_K, _V]]) -> dict[_K, list[_V]]:
    """The values that come with each key, in the order in which they come."""
    groups: dict[_K, list[_V]] = {}
    for key, value in pairs:
        groups.setdefault(key, []).append(value)
    return groups
