"""Reads the children of a rank. A DataLoader worker is often the real culprit."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from hvd_debug_proto.report_pb2 import Parts, Process

from ..inrank import headroom, launchers, procfs
from ..probes import activity, process, threads
from ..probes.errors import Unreadable
from . import rank_process

T = TypeVar("T")
R = TypeVar("R")

MAX_CHILDREN = 64
_AT_ONCE = 8


@dataclass
class Child:
    process: Process
    threads: list[threads.Sample]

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

    def read_one(pid: int) -> Child | None:
        try:
            found = Child(process.describe(pid), [threads.from_kernel(pid, pid)])
        except OSError:
            return None
        with suppress(OSError, Unreadable):
            if stacks and rank_process.is_python(pid):
                found.threads = threads.from_python(pid) or found.threads
                threads.add_lines(pid, found.threads)
        threads.date_sleep(earlier.get(pid, []), found.threads, now)
        return found

    pids = pids[:MAX_CHILDREN]
    return list(filter(None, _side_by_side(read_one, pids) if stacks else map(read_one, pids)))


def measure_activity(
    pid: int, own: list[threads.Sample], children: list[Child], now: float
) -> None:
    """Samples the rank and, in the same second, those children that are in the user's code."""
    busy = [c for c in children if any(frame.own for t in c.threads for frame in t.frames)]

    def measure(child: Child | None) -> None:
        if child is None:
            activity.measure(pid, own, now)
            return
        with suppress(OSError, Unreadable):
            activity.measure(child.process.pid, child.threads, now)

    _side_by_side(measure, [None, *busy[: _AT_ONCE - 1]])


def _side_by_side(work: Callable[[T], R], items: list[T]) -> list[R]:
    """Maps `work` over the items on several threads, or on none near a limit on threads."""
    if len(items) < 2 or headroom.shortage():
        return list(map(work, items))
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return list(pool.map(work, items))
