"""Runs work on a thread that holds up neither its caller nor the exit of the process."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")


def in_background(work: Callable[[], T]) -> Future[T]:
    """Starts `work` on a daemon thread. An executor would wait at exit for a read that is stuck."""
    future: Future[T] = Future()

    def run() -> None:
        with suppress(InvalidStateError):  # the caller has cancelled the future
            try:
                future.set_result(work())
            except Exception as error:  # noqa: BLE001
                future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
