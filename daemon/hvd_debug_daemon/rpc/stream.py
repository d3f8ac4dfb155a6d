"""Keeps a speaker linked to its controller over gRPC, calling again whenever the stream breaks."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable
from concurrent.futures import wait
from typing import Any, NamedTuple

import grpc

from hvd_debug_proto.agent_pb2 import AgentMessage
from hvd_debug_proto.agent_pb2_grpc import HostsStub

from . import channels, event_loop
from .speaker import Speaker

_log = logging.getLogger(__name__)

_SHORTEST_PAUSE_S = 0.1
_LONGEST_PAUSE_S = 30.0


class Stream(NamedTuple):
    channel: grpc.aio.Channel
    call: Any


# Opens a stream to a controller. It may wait without limit. It is tried again later if it gives
# None, raises OSError or times out.
Route = Callable[[], Awaitable["Stream | None"]]


def open_stream(channel: grpc.aio.Channel, metadata: object = None) -> Stream:
    stub: Any = HostsStub(channel)  # its types are those of the blocking interface
    return Stream(channel, stub.Attach(metadata=metadata))


async def dial_folder(folder: str) -> Stream:
    channel = grpc.aio.insecure_channel(channels.socket_in(folder), channels.OPTIONS)
    return open_stream(await first_to_answer([channel]))


async def first_to_answer(candidates: list[grpc.aio.Channel]) -> grpc.aio.Channel:
    """Closes the others, and all of them if it is cancelled."""
    attempts = {asyncio.ensure_future(channel.channel_ready()): channel for channel in candidates}
    try:
        ready, _ = await asyncio.wait(attempts, return_when=asyncio.FIRST_COMPLETED)
        return attempts.pop(ready.pop())
    finally:
        for attempt, channel in attempts.items():
            attempt.cancel()
            await channel.close(None)


class LastingStream:
    def __init__(self, speaker: Speaker, route: Route, first: Stream | None = None) -> None:
        self._speaker, self._route, self._next = speaker, route, first
        self._call: Any = None
        self._life = event_loop.start(self._stay_linked())

    def switch_to(self, stream: Stream) -> None:
        """Call this on the event loop. If that stream breaks, the route is taken again."""
        self._next = stream
        self._call.cancel()

    def close(self, seconds: float) -> None:
        """Sends what is left to tell, and waits that long for it to arrive."""
        self._speaker.close()
        wait([self._life], seconds)

    async def _stay_linked(self) -> None:
        pause_s = _SHORTEST_PAUSE_S
        while True:
            stream, self._next = self._next, None
            try:
                stream = stream or await self._route()
            except (OSError, asyncio.TimeoutError) as error:
                _log.info("cannot call the controller: %r", error)
            is_done = stream is not None and await self._carry(stream)
            was_linked = self._speaker.is_linked
            self._speaker.disconnect()
            if is_done:
                return
            pause_s = _SHORTEST_PAUSE_S if was_linked else min(2 * pause_s, _LONGEST_PAUSE_S)
            await asyncio.sleep(pause_s)

    async def _carry(self, stream: Stream) -> bool:
        """Returns True if the speaker closed the stream, and the controller read all of it."""
        outbox: asyncio.Queue[AgentMessage | None] = asyncio.Queue()
        self._call = call = stream.call

        async def write() -> None:
            while (message := await outbox.get()) is not None:
                await call.write(message)
            await call.done_writing()

        async def read() -> None:
            async for request in call:
                self._speaker.receive(request)

        self._speaker.connect(
            lambda said: event_loop.get().call_soon_threadsafe(outbox.put_nowait, said)
        )
        async with stream.channel:
            writing = asyncio.ensure_future(write())
            # A broken stream ends in one of several errors, or in a cancellation.
            (error,) = await asyncio.gather(read(), return_exceptions=True)
            has_written_all = writing.done()
            writing.cancel()
        _log.info("the stream has ended: %s", type(error).__name__ if error else "closed")
        return has_written_all and not error
