"""Samples the Python stacks of some processes for a second, without pausing them."""

from __future__ import annotations

import random
import time
from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

from . import process, python_frames
from .memory import Invalid
from .python_code import RawStack
from .python_frames import Thread

_OTHERS_EVERY = 5  # samples, for children and for idle threads


class Look(NamedTuple):
    at: float  # on time.monotonic()
    stack: RawStack
    is_running: bool


def sample(
    pid: int, children: Sequence[int], closely: Collection[int] = (), rate_hz: int = 100
) -> dict[tuple[int, int], list[Look]]:
    """The looks at each thread, by its process and its tid.

    Most threads are idle helpers. So one that has not moved is looked at less often, unless it is
    the main one or is to be watched `closely`.
    """
    with ExitStack() as stack:
        threads = _threads(stack, pid)
        for child in children:
            with suppress(Invalid, OSError):
                threads += _threads(stack, child)[:1]
        looks: dict[tuple[int, int], list[Look]] = {(of, tid): [] for of, tid, _ in threads}
        end, count = time.monotonic() + 1, 0
        while (now := time.monotonic()) < end:
            for of, tid, thread in threads:
                seen = looks[of, tid]
                is_idle = len(seen) > 1 and seen[0].stack == seen[-1].stack == seen[-2].stack
                is_minor = of != pid or (is_idle and tid != pid and tid not in closely)
                if is_minor and count % _OTHERS_EVERY:
                    seen += [last._replace(at=now) for last in seen[-1:]]
                    continue
                with suppress(Invalid):
                    seen.append(
                        Look(time.monotonic(), thread.stack(), process.is_runnable(of, tid))
                    )
            count += 1
            time.sleep(random.uniform(0.5, 1.5) / rate_hz)  # so as not to keep step with the job
        return looks


def _threads(stack: ExitStack, pid: int) -> list[tuple[int, int, Thread]]:
    """Each thread, with its pid and tid, oldest first."""
    python = stack.enter_context(python_frames.attach(pid))
    threads = python.threads()
    tids = process.thread_ids(python.heap.memory, [thread.pthread for thread in threads])
    return [(pid, tid or thread.pthread, thread) for tid, thread in zip(tids, threads)]
