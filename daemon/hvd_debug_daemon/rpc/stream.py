"""A stream to a controller that is opened again whenever it breaks."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import wait
from typing import Any

from google.protobuf.message import Message

from . import event_loop
from .channels import ADMITTED, WITH_KEY, Route

_log = logging.getLogger(__name__)

_SHORTEST_PAUSE_S = 0.1
_LONGEST_PAUSE_S = 30.0

Send = Callable[["Message | None"], None]


class LastingStream:
    """Calls the `Attach` of `stub`, until a stream that was sent None has ended well.

    `on_open` gets the function that sends on each new stream, from any thread. It and `on_request`
    are called on the event loop, and must not block. Past `backlog`, messages are dropped.
    """

    def __init__(
        self,
        route: Route,
        stub: Callable[[Any], Any],
        on_open: Callable[[Send], None],
        on_request: Callable[[Any], None],
        backlog: int,
    ) -> None:
        self.is_connected = False
        self.is_trusted = False  # the controller has accepted our key
        self._route, self._stub, self._backlog = route, stub, backlog
        self._on_open, self._on_request = on_open, on_request
        self._call: Any = None
        self._life = event_loop.start(self._stay_attached())

    def reopen(self) -> None:
        """Call this on the event loop."""
        self._call.cancel()

    def wait_until_closed(self, seconds: float) -> None:
        wait([self._life], seconds)

    async def _stay_attached(self) -> None:
        pause_s = _SHORTEST_PAUSE_S
        while not await self._attach():
            pause_s = _SHORTEST_PAUSE_S if self.is_connected else min(2 * pause_s, _LONGEST_PAUSE_S)
            self.is_connected = self.is_trusted = False
            await asyncio.sleep(pause_s)
        self.is_connected = False

    async def _attach(self) -> bool:
        """Returns True if the stream was closed on purpose, and all of it was read."""
        outbox: asyncio.Queue[Message | None] = asyncio.Queue()

        def send(message: Message | None) -> None:
            if outbox.qsize() < self._backlog:  # or else the other end is stopped or gone
                event_loop.get().call_soon_threadsafe(outbox.put_nowait, message)

        self._on_open(send)
        channel, metadata, waits = await self._route()
        async with channel:
            self._call = self._stub(channel).Attach(metadata=metadata, wait_for_ready=waits)
            writing = asyncio.ensure_future(self._write(outbox))
            # A broken stream ends in one of several errors, or in a cancellation.
            (error,) = await asyncio.gather(self._read(), return_exceptions=True)
            has_written_all = writing.done()
            writing.cancel()
        _log.info("the stream has ended: %s", type(error).__name__ if error else "closed")
        return has_written_all and not error

    async def _write(self, outbox: asyncio.Queue[Message | None]) -> None:
        while (message := await outbox.get()) is not None:
            await self._call.write(message)
        await self._call.done_writing()

    async def _read(self) -> None:
        admitted = (await self._call.initial_metadata()).get(ADMITTED)
        self.is_connected, self.is_trusted = bool(admitted), admitted == WITH_KEY
        _log.info("the controller has %s us", "admitted" if self.is_connected else "not admitted")
        async for request in self._call:
            self._on_request(request)
