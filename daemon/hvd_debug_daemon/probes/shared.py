"""Lets the ranks of one look share what is the same for the whole host.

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
    """Where looks overlap, all use the latest one's reads, so none gets an older result."""
    _looks.append({})
    try:
        yield
    finally:
        del _looks[0]


def once(key: Hashable, read: Callable[[], T]) -> T:
    """Outside a look it reads every time. A read that fails is left for the next caller to try."""
    (results,) = _looks[-1:] or [{}]
    lock, found = results.setdefault(key, (threading.Lock(), []))
    with lock:
        if not found:
            found.append(read())
    result: T = found[0]
    return result
