"""Samples the threads of a process for one second, to tell whether each sleeps, spins or moves."""

from __future__ import annotations

import time
from collections import Counter
from concurrent.futures import wait
from contextlib import suppress

from hvd_debug_proto.report_pb2 import Burst

from ..background import in_background
from . import compiled, process, sampler, source
from .memory import Invalid
from .python_code import RawStack
from .threads import Sample

LONG_SLEEP_S = 1.0
_STATE_PERIOD_S = 0.04
_RATE_HZ = 50


def all_asleep(threads: list[Sample], now: float) -> bool:
    """The threads have slept for so long that sampling them would show nothing new."""
    return all(now - thread.asleep_since >= LONG_SLEEP_S for thread in threads)


def measure(pid: int, threads: list[Sample], now: float) -> None:
    """Sets each thread's `burst`. This takes no time if all are asleep."""
    if all_asleep(threads, now):
        for thread in threads:
            thread.burst = Burst(seconds=now - thread.asleep_since, own_places=[1], stacks=1)
        return
    # On a crowded host a busy thread gets little CPU, so count how often it wants some.
    states: dict[int, list[process.Usage]] = {thread.tid: [] for thread in threads}
    is_compiled = not any(thread.pthread for thread in threads)
    record = compiled.record if is_compiled else _record_python
    start, recording = time.monotonic(), in_background(lambda: record(pid, list(states)))
    while True:
        for tid, usages in states.items():
            usages.extend(filter(None, [process.thread_usage(pid, tid)]))
        if wait([recording], _STATE_PERIOD_S).done:
            break
    seconds = time.monotonic() - start
    stacks = recording.result()
    for thread in threads:
        seen = stacks.get(thread.tid or thread.pthread)
        if seen and states[thread.tid]:
            thread.burst = _burst(seconds, states[thread.tid], seen)


def _record_python(pid: int, tids: list[int]) -> dict[int, Counter[RawStack]]:
    with suppress(Invalid):  # it has just ended
        looks = sampler.sample(pid, (), tids, _RATE_HZ)
        return {tid: Counter(look.stack for look in seen) for (_, tid), seen in looks.items()}
    return {}


def _burst(seconds: float, usages: list[process.Usage], stacks: Counter[RawStack]) -> Burst:
    places: Counter[RawStack] = Counter()
    for stack, count in stacks.items():
        places[tuple(frame for frame, own in zip(stack, source.own_flags(stack)) if own)] += count
    return Burst(
        seconds=seconds,
        cpu_percent=100 * (usages[-1].cpu_s - usages[0].cpu_s) / seconds,
        runnable=sum(usage.state == "R" for usage in usages) / len(usages),
        wakeups=usages[-1].wakeups - usages[0].wakeups,
        own_places=sorted(places.values(), reverse=True),
        stacks=len(stacks),
    )
