"""What the kernel says of a process and its threads."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import NamedTuple

from ..inrank.procfs import command, read_proc, stat_fields
from . import cgroups
from .memory import Invalid, Memory
from .native_protocol import READER

_TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_PTHREAD_BYTES = 1024  # glibc keeps the tid at 720 on x86-64 and at 208 on arm64


class Usage(NamedTuple):
    state: str
    cpu_s: float
    wakeups: int


def status(pid: int, name: str = "status") -> dict[str, str]:
    rows = (line.partition(":") for line in read_proc(pid, name).splitlines())
    return {key: value.strip() for key, _, value in rows}


def cpu_seconds(pid: int, name: str = "stat") -> float:
    fields = stat_fields(pid, name)
    return (int(fields[14]) + int(fields[15])) / _TICKS_PER_S


def thread_usage(pid: int, tid: int) -> Usage | None:
    """None once the thread has ended."""
    try:
        fields = status(pid, f"task/{tid}/status")
        cpu_s = cpu_seconds(pid, f"task/{tid}/stat")
    except OSError:
        return None
    return Usage(fields["State"][0], cpu_s, int(fields.get("voluntary_ctxt_switches", 0)))


def has_memory(pid: int) -> bool:
    """A dying process gives up its memory some time before it becomes a zombie."""
    try:
        return not read_proc(pid, "statm").startswith("0 ")
    except OSError:
        return False


def working_directory(pid: int) -> str:
    return os.readlink(f"/proc/{pid}/cwd".encode()).decode(errors="replace")


def stopped_by(pid: int) -> str:
    fields = status(pid)
    if fields["State"][0] == "T":
        return "a signal"
    if fields["State"][0] == "t":
        tracer = int(fields["TracerPid"])
        return "" if _is_our_reader(tracer) else f"a debugger (pid {tracer})"
    return "the cgroup freezer" if cgroups.is_frozen(pid) else ""


def thread_ids(pid: int, pthreads: list[int]) -> dict[int, int]:
    """The kernel's id of each pthread, found in the thread's own descriptor."""
    tids = set(map(int, os.listdir(f"/proc/{pid}/task")))
    found = {}
    with Memory(pid) as memory:
        for pthread in pthreads:
            with suppress(Invalid):
                # The descriptor ends its page, and is more than twice this long.
                words = memory.unpack(f"{_PTHREAD_BYTES // 8}Q", pthread)
                # The tid has 8 bytes to itself, which tells it from half of a pointer.
                found[pthread] = next((w for w in words if w in tids or w >> 32 == pid), 0)
    return {pthread: word & 0xFFFFFFFF for pthread, word in found.items()}


def _is_our_reader(tracer: int) -> bool:
    try:
        words = command(tracer)
    except OSError:  # it has gone, and so has the pause
        return True
    return READER in words or not any(words)
