"""The one event loop that gRPC allows a process, on a thread of its own.

Every server and lasting stream runs on it. An idle one then costs no thread and no CPU, whereas
gRPC's blocking interface wakes up to ten times a second for each.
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
_log = logging.getLogger(__name__)


@cache
def get() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    # A peer's broken stream is no news for the user.
    loop.set_exception_handler(lambda _, context: _log.debug("%s", context["message"]))
    logging.getLogger("grpc").addHandler(logging.NullHandler())
    in_background(loop.run_forever)
    return loop


def start(work: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(work, get())
