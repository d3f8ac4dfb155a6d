"""Samples whether Horovod's queues hold anything, which gives the share of time spent waiting.

Horovod keeps no such total, and its operations may be made by a graph, where nothing records them.
"""

from __future__ import annotations

import time
import zlib
from concurrent.futures import Future
from contextlib import suppress

from ..background import in_background
from ..inrank import headroom
from .horovod import State
from .memory import Invalid, Memory

_PERIOD_S = 0.125
_LEAST_SAMPLES = 4


class QueueSampler:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._sizes_at: list[int] = []
        self._samples: list[bool] = []
        self._sampling: Future[None] | None = None
        self.handles = 0  # grows with each PyTorch operation

    def take(self, state: State | None) -> float | None:
        """The share of the samples since the last call that found an operation pending."""
        samples, self._samples = self._samples, []
        self._sizes_at = [one.queue_size_at for one in state.sets.values()] if state else []
        if state and self._sizes_at:
            with suppress(Invalid), Memory(self._pid) as memory:
                self.handles = sum(memory.unpack("I", at)[0] for at in state.handles_at)
            if (self._sampling is None or self._sampling.done()) and not headroom.shortage():
                self._sampling = in_background(self._sample)
        return sum(samples) / len(samples) if len(samples) >= _LEAST_SAMPLES else None

    def _sample(self) -> None:
        """Ends when the rank does, or shuts Horovod down."""
        with Memory(self._pid) as memory:
            while self._sizes_at:
                time.sleep(_until_next_sample())
                self._samples.append(any(map(memory.word, self._sizes_at)))


def _until_next_sample() -> float:
    """The moments are irregular, so that they cannot keep step with the job.

    They are the same for every rank, which takes most of the noise out of a comparison. If the
    hosts' clocks disagree, only that benefit is lost.
    """
    now = time.time()
    period = int(now / _PERIOD_S) + 1
    return (period + zlib.crc32(period.to_bytes(8, "little")) / 2**32) * _PERIOD_S - now
