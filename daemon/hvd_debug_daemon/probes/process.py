"""What the kernel says of a process and its threads."""

from __future__ import annotations

import os
import signal
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hvd_debug_proto.report_pb2 import Process

from ..inrank.procfs import command, processes, read_proc, stat, stat_fields
from . import cgroups, shared, tcp_table
from .errors import Unreadable
from .memory import Invalid, Memory
from .native_protocol import READER

_TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_PTHREAD_WORDS = 128
_TID_WORD = 90 if os.uname().machine == "x86_64" else 26  # in a pthread, on x86-64 and on arm64
_TIMER_SIGNALS = sum(1 << (n - 1) for n in (signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF))


class Usage(NamedTuple):
    state: str
    cpu_s: float
    wakeups: int


def describe(pid: int) -> Process:
    now = stat(pid)
    message = Process(
        pid=pid,
        parent_pid=now.parent,
        command=command(pid),
        state=now.state,
        stopped_by=stopped_by(pid),
        catches_timer=bool(int(status(pid).get("SigCgt", "0"), 16) & _TIMER_SIGNALS),
    )
    with suppress(OSError):
        message.working_directory = link(pid, "cwd")
    return message


def status(pid: int, name: str = "status") -> dict[str, str]:
    rows = (line.partition(":") for line in read_proc(pid, name).splitlines())
    return {key: value.strip() for key, _, value in rows}


def cpu_seconds(pid: int, name: str = "stat") -> float:
    fields = stat_fields(pid, name)
    return (int(fields[14]) + int(fields[15])) / _TICKS_PER_S


def resident_bytes(pid: int) -> int:
    return int(stat_fields(pid)[24]) * _PAGE_BYTES


def reaped_cpu_seconds(pid: int) -> float:
    """The CPU time of the children that the process has waited for, and of theirs."""
    fields = stat_fields(pid)
    return (int(fields[16]) + int(fields[17])) / _TICKS_PER_S


def thread_usage(pid: int, tid: int) -> Usage | None:
    """The thread's state and counters, or None once it has ended."""
    try:
        fields = status(pid, f"task/{tid}/status")
        cpu_s = cpu_seconds(pid, f"task/{tid}/stat")
    except OSError:
        return None
    return Usage(fields["State"][0], cpu_s, int(fields.get("voluntary_ctxt_switches", 0)))


def is_runnable(pid: int, tid: int) -> bool:
    with suppress(OSError, IndexError):
        return stat_fields(pid, f"task/{tid}/stat")[3] == "R"
    return False


def thread_list(pid: int) -> set[int]:
    return set(map(int, os.listdir(f"/proc/{pid}/task")))


def children(pid: int) -> list[int]:
    """Those of all its threads. Listing every process is slow, but some kernels offer no more."""
    if not os.path.exists("/proc/thread-self/children"):
        return [child for child, its in processes().items() if its.parent == pid]
    found: list[int] = []
    with suppress(OSError):
        for tid in thread_list(pid):
            with suppress(OSError):  # the thread has ended
                found += map(int, read_proc(pid, f"task/{tid}/children").split())
    return found


def check_system_calls(pid: int) -> None:
    """Raises `Unreadable` if the kernel does not say which call a thread sleeps in."""
    if "syscall" not in os.listdir(f"/proc/{pid}/task/{pid}"):
        raise Unreadable(
            "/proc does not show them here, as under gVisor, nor a sleeping thread's native stack",
            "The verdict rests on Python's stacks, queues and recordings.",
        )


def thread_name(pid: int, tid: int) -> str:
    """The kernel's name for the thread, or "" once it has ended."""
    with suppress(OSError):
        return read_proc(pid, f"task/{tid}/comm").strip()
    return ""


def thread_names(pid: int) -> set[str]:
    return {thread_name(pid, tid) for tid in thread_list(pid)}


def longest_sleep_s(pid: int, *tids: int) -> float:
    """How long the idlest of these threads, or of all, has not run; 0 if the kernel does not say.

    Stopping a process wakes all its threads, so it has not been suspended in that time.
    """
    try:
        last_ran = {tid: _last_ran_s(f"{pid}/task/{tid}") for tid in tids or thread_list(pid)}
        _, tid = min((moment, tid) for tid, moment in last_ran.items() if moment)
        cpu = int(stat_fields(pid, f"task/{tid}/stat")[39])
        return max(shared.once(("clock", cpu), lambda: _clock_of(cpu)) - last_ran[tid], 0.0)
    except (OSError, ValueError, IndexError):
        return 0.0


def _clock_of(cpu: int) -> float:
    """Reads a CPU's scheduler clock, by moving this thread there: each CPU has its own.

    The move is slow if ranks spin on that CPU, and holds the GIL, so callers cache the result.
    """
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [cpu])
    try:
        return _last_ran_s("thread-self")
    finally:
        os.sched_setaffinity(0, allowed)


def _last_ran_s(task: str) -> float:
    text = Path("/proc", task, "sched").read_text(errors="replace")
    return float(text.rpartition("se.exec_start")[2].split()[1]) / 1000


def is_running(pid: int, started: int) -> bool:
    """False if the pid has been reused, or the process has given up its memory, as it dies."""
    with suppress(OSError, IndexError):
        fields = stat_fields(pid)
        return int(fields[22]) == started and fields[23] != "0"
    return False


def link(pid: int, name: str) -> str:
    """Where a link in /proc/PID leads, as valid UTF-8."""
    return os.readlink(f"/proc/{pid}/{name}".encode()).decode(errors="replace")


def open_files(pid: int) -> dict[int, str]:
    """The path, or a name such as `socket:[12]`, of each file descriptor."""
    files = {}
    for fd in os.listdir(f"/proc/{pid}/fd"):
        with suppress(OSError):
            files[int(fd)] = link(pid, f"fd/{fd}")
    return files


def tcp_rows(pid: int) -> list[tcp_table.Row]:
    """The TCP sockets that the process has open."""
    files = set(open_files(pid).values())
    return [row for row in tcp_table.rows(pid) if row.name in files]


def stopped_by(pid: int) -> str:
    """What has stopped the process, in the words of `Process.stopped_by`, or ""."""
    fields = status(pid)
    if fields["State"][0] == "T":
        return "a signal"
    if fields["State"][0] == "t":
        tracer = int(fields["TracerPid"])
        return "" if _is_our_reader(tracer) else f"a debugger (pid {tracer})"
    return "the cgroup freezer" if cgroups.is_frozen(pid) else ""


def thread_ids(memory: Memory, pthreads: list[int]) -> list[int]:
    """Finds the kernel's id of each pthread in glibc's descriptor of that thread, or gives 0."""
    tids = _by_own_id(memory.pid)

    def find(pthread: int) -> int:
        with suppress(Invalid):
            # This stays within the descriptor, which is more than twice as long.
            words = memory.unpack(f"{_PTHREAD_WORDS}Q", pthread)
            # If it is not in its usual place, it is known by having 8 bytes to itself.
            fits = (words[_TID_WORD] & 0xFFFFFFFF, *words)
            return next((tids[word] for word in fits if word in tids), 0)
        return 0

    return list(map(find, pthreads))


def _by_own_id(pid: int) -> dict[int, int]:
    """Each thread's id, by the one that it knows itself by. Those differ in a container."""
    tids, own = thread_list(pid), {}
    if len(status(pid).get("NSpid", "").split()) < 2:
        return {tid: tid for tid in tids}
    for tid in tids:
        with suppress(OSError):
            own[int(status(pid, f"task/{tid}/status")["NSpid"].split()[-1])] = tid
    return own


def _is_our_reader(tracer: int) -> bool:
    try:
        words = command(tracer)
    except OSError:  # it has just ended, which ends the pause too
        return True
    return READER in words or not any(words)
