"""Caches host-wide reads for the length of one look at all ranks.

Without it, a look at n ranks that have no sidecars would list all processes and sockets n times.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")

_looks: list[dict[Hashable, tuple[threading.Lock, list[Any]]]] = []


@contextmanager
def one_look() -> Iterator[None]:
    """Turns the cache on. Overlapping looks share the newest cache, so none gets a stale result."""
    _looks.append({})
    try:
        yield
    finally:
        del _looks[0]


def once(key: Hashable, read: Callable[[], T]) -> T:
    """Calls `read` once in a look, and every time outside one. A failure is not cached."""
    (results,) = _looks[-1:] or [{}]
    lock, found = results.setdefault(key, (threading.Lock(), []))
    with lock:
        if not found:
            found.append(read())
    result: T = found[0]
    return result
