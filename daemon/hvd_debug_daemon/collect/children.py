"""The children of a rank. A DataLoader worker is often the real culprit."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

from hvd_debug_proto.report_pb2 import Parts, Process

from ..inrank import procfs
from ..probes import activity, process, threads
from ..probes.errors import Unreadable
from . import rank_process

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


def describe(pid: int) -> Process:
    stat = procfs.stat(pid)
    message = Process(
        pid=pid,
        parent_pid=stat.parent,
        command=procfs.command(pid),
        state=stat.state,
        stopped_by=process.stopped_by(pid),
    )
    with suppress(OSError):
        message.working_directory = process.working_directory(pid)
    return message


def read(pid: int, before: list[Child], *, stacks: bool) -> list[Child]:
    earlier = {child.process.pid: child.threads for child in before}

    def read_one(child: int) -> Child | None:
        try:
            found = Child(describe(child), [threads.from_kernel(child, child)])
        except OSError:
            return None
        with suppress(OSError, Unreadable):
            if stacks and rank_process.is_python(child):
                found.threads = threads.from_python(child) or found.threads
                threads.add_source(child, [f for t in found.threads for f in t.frames])
        threads.carry_sleep(earlier.get(child, []), found.threads)
        return found

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return list(filter(None, pool.map(read_one, rank_process.descendants(pid)[:MAX_CHILDREN])))


def measure_activity(pid: int, own: list[threads.Sample], children: list[Child]) -> None:
    """Of the rank and, in the same second, of the children that are in the user's code."""
    busy = [c for c in children if any(frame.own for t in c.threads for frame in t.frames)]
    wanted = own[:1] + [thread for thread in own[1:] if any(f.own for f in thread.frames)]
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        for child in busy[:_AT_ONCE]:
            pool.submit(activity.measure, child.process.pid, child.threads)
        activity.measure(pid, wanted)
