"""The operations that a GPU build of Horovod has launched, and the GPU has not finished.

An operation leaves the queue when it is launched. A pool of "finalizer" threads then waits for
each in turn, so a hang inside NCCL shows as a busy pool that takes no further work.
"""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

from ..inrank.procfs import read_proc
from . import process
from .memory import MAX_ITEMS, Invalid, Memory

# ThreadPool: a flag, a deque of functions, a mutex, a condition variable, a vector of threads.
_QUEUE = 8
_CONDITION_AT = (128, 136)  # a mutex has 40 bytes on x86-64 and 48 on Arm
_CONDITION_SIZE = 48
_FUNCTION_SIZE = 32
_FUNCTIONS_PER_BLOCK = 16
_MAX_THREADS = 64


class Pool(NamedTuple):
    """The addresses of its parts."""

    queue: int
    condition: int


class OnDevice(NamedTuple):
    operations: int
    position: tuple[int, int]  # changes whenever one is taken up


def find_pool(memory: Memory, start: int, end: int) -> Pool | None:
    """Returns None in a build without GPU support."""
    words = memory.unpack(f"{(end - start) // 8}Q", start)
    for address in (start + 8 * index for index, word in enumerate(words) if word == 1):
        for offset in _CONDITION_AT:
            pool = Pool(address + _QUEUE, address + offset)
            with suppress(Invalid):
                if memory.is_deque(pool.queue) and _threads(memory, pool):
                    return pool
    return None


def unfinished(memory: Memory, pool: Pool) -> OnDevice | None:
    """Returns None if the pool is changing, or the kernel does not show what its threads do."""
    try:
        front, front_block, _, front_node, back, back_block, _, back_node = memory.unpack(
            "8Q", pool.queue + 16
        )
        busy = sum(not _awaits_work(memory.pid, tid, pool) for tid in _threads(memory, pool))
    except (Invalid, OSError):
        return None
    queued = (back_node - front_node) // 8 * _FUNCTIONS_PER_BLOCK
    queued += ((back - back_block) - (front - front_block)) // _FUNCTION_SIZE
    return OnDevice(busy + queued, (front_node, front)) if 0 <= queued <= MAX_ITEMS else None


def _threads(memory: Memory, pool: Pool) -> list[int]:
    items = memory.vector(pool.condition + _CONDITION_SIZE, 8)
    if len(items) > _MAX_THREADS:
        raise Invalid
    tids = process.thread_ids(memory, [memory.word(at) for at in items])
    if len(tids) != len(items) or not all(tids):
        raise Invalid
    return tids


def _awaits_work(pid: int, tid: int, pool: Pool) -> bool:
    """An idle thread sleeps in futex(), whose first argument lies in the condition variable."""
    call = read_proc(pid, f"task/{tid}/syscall").split()  # or the one word "running"
    return len(call) > 3 and 0 <= int(call[1], 16) - pool.condition < _CONDITION_SIZE
