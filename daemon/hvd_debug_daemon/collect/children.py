"""Reads the children of a rank. A DataLoader worker is often the real culprit."""

from __future__ import annotations

import os
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from hvd_debug_proto.report_pb2 import Parts, Process

from ..background import in_background
from ..inrank import headroom, launchers, procfs
from ..probes import activity, process, threads
from ..probes.errors import Unreadable
from . import rank_process

MAX_CHILDREN = 64
_MAX_SAMPLED = 7


@dataclass
class Child:
    process: Process
    threads: list[threads.Sample]

    @property
    def runs_own_code(self) -> bool:
        return any(frame.own for thread in self.threads for frame in thread.frames)

    def message(self, parts: Parts) -> Process:
        message = Process(threads=[thread.message(parts) for thread in self.threads])
        message.MergeFrom(self.process)
        return message


def find(pid: int, rank: int) -> list[int]:
    """The descendants that work for this rank, oldest first.

    Lightning's rank 0 is the parent of the other ranks, and a rank that is pid 1 adopts our
    sidecar. Those are left out, with their own descendants.
    """

    def is_foreign(child: int) -> bool:
        with suppress(OSError):
            return child == os.getpid() or _is_another_rank(child, pid, rank)
        return False

    return rank_process.descendants(pid, is_foreign)


def _is_another_rank(child: int, parent: int, rank: int) -> bool:
    """True if the child has a number that it cannot have inherited from this rank."""
    ours, theirs = procfs.environment(parent), procfs.environment(child)
    if any(theirs.get(n) not in (None, ours.get(n), str(rank)) for n in launchers.RANK_VARIABLES):
        return True
    # A rank may set LOCAL_RANK as it runs, so this counts only for a new start of its own script.
    scripts = {launchers.program(procfs.command(pid)) for pid in (child, parent)}
    return len(scripts) == 1 and theirs.get("LOCAL_RANK", "0") != ours.get("LOCAL_RANK", "0")


def read(pids: list[int], before: list[Child], now: float, *, stacks: bool) -> list[Child]:
    earlier = {child.process.pid: child.threads for child in before}
    found = []
    for pid in pids[:MAX_CHILDREN]:
        with suppress(OSError, Unreadable):  # what was read by then stands
            found.append(child := Child(process.describe(pid), [threads.from_kernel(pid, pid)]))
            if stacks and rank_process.is_python(pid):
                child.threads = threads.from_python(pid) or child.threads
                threads.add_lines(pid, child.threads)
    for child in found:
        threads.date_sleep(earlier.get(child.process.pid, []), child.threads, now)
    return found


def measure_activity(
    pid: int, own: list[threads.Sample], children: list[Child], now: float
) -> None:
    """Samples the rank and, in the same second, those children that are in the user's code."""

    def measure(child: Child) -> None:
        with suppress(OSError, Unreadable):
            activity.measure(child.process.pid, child.threads, now)

    busy = [child for child in children if child.runs_own_code][:_MAX_SAMPLED]
    while busy and headroom.shortage():  # near a limit on threads, one after another
        measure(busy.pop())
    others = [in_background(partial(measure, child)) for child in busy]
    try:
        activity.measure(pid, own, now)
    finally:
        wait(others)
