"""The one event loop that gRPC allows a process, on a thread of its own.

All that stays connected runs here. An idle stream or server then costs no thread and no CPU,
whereas gRPC's blocking interface wakes up to ten times a second for each.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Coroutine
from concurrent.futures import Future
from functools import cache
from typing import Any, TypeVar

from ..background import in_background

T = TypeVar("T")


@cache
def get() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)  # a peer's broken stream is no news for the user
    logging.getLogger("grpc").addHandler(logging.NullHandler())
    in_background(loop.run_forever)
    return loop


def start(work: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(work, get())
