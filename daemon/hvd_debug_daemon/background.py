"""Work that must hold up neither its caller nor the exit of the process."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")


def in_background(work: Callable[[], T]) -> Future[T]:
    """On a daemon thread, unlike an executor's, since a read may be stuck for good."""
    future: Future[T] = Future()

    def run() -> None:
        with suppress(InvalidStateError):  # the caller has cancelled the future
            try:
                future.set_result(work())
            except Exception as error:  # noqa: BLE001
                future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
