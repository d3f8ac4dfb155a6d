"""The data that a process reads and writes, from the kernel's counters at two moments.

A hung rank may still log a heartbeat, poll a file or exchange control messages. Data is told from
those by its rate, by the size of its pieces, and by an open file whose offset advances.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from hvd_debug_proto.report_pb2 import Work

from . import process, socket_diag, syscalls, tcp_table

# The least bytes a second and bytes a call that count as data. Either pair of STREAM will do.
_STREAM = ((64_000, 0), (4_000, 512))  # an open file whose offset advances
_SOCKET = ((4_000, 512),)
_ANYTHING_ELSE = ((64_000, 2048),)  # pipes, positioned reads, files that are soon closed again
# A single call counts from this size, once it has moved this many pieces.
_LARGE_CALL_BYTES, _LEAST_PIECES = 1 << 20, 2

_LOG = re.compile(r"\.(log|out|err)$|/events\.out\.tfevents")
_NOT_A_FILE = ("/dev/pts/", "/dev/null", "/dev/tty", "/proc/", "/sys/")
_MAX_FILES = 1024


class Flow(NamedTuple):
    """The totals so far in one direction."""

    size: int
    calls: int = 0


_Flows = dict[tuple[str, bool], Flow]  # by name, and whether it is written


@dataclass
class Totals:
    tasks: _Flows = field(default_factory=dict)  # the whole process, and each thread
    files: _Flows = field(default_factory=dict)
    sockets: _Flows = field(default_factory=dict)
    logged: int = 0  # the bytes written to those log files that are open
    dirtied: int = 0  # these two grow during a long write or a read of a mapped file as well
    fetched: int = 0
    long_calls: dict[int, tuple[Work, int]] = field(default_factory=dict)  # by tid, with wakeups


def read(pid: int, *, sockets: bool) -> Totals:
    """Whatever cannot be read is left out. Sockets cost a list of all those on the host."""
    totals = Totals()
    with suppress(OSError):
        for name in ("io", *map(_task, process.thread_list(pid))):
            with suppress(OSError):
                io = {key: int(value) for key, value in process.status(pid, name).items()}
                totals.tasks[name, False] = Flow(io["rchar"], io["syscr"])
                totals.tasks[name, True] = Flow(io["wchar"], io["syscw"])
                if name == "io":
                    totals.dirtied, totals.fetched = io["write_bytes"], io["read_bytes"]
        files = process.open_files(pid)
        _add_offsets(pid, files, totals)
        _add_long_calls(pid, files, totals)
        if sockets and (names := {n for n in files.values() if n.startswith("socket:")}):
            totals.sockets = _tcp_flows(pid, names)
    return totals


def between(before: Totals, after: Totals, seconds: float) -> Work | None:
    """The fastest flow of data between two readings, if there is one."""
    found = []

    def consider(
        flow: Flow, writing: bool, target: str, least: tuple[tuple[int, int], ...]
    ) -> None:
        rate, piece = flow.size / seconds, flow.size / max(flow.calls, 1)
        if any(rate >= least_rate and piece >= least_piece for least_rate, least_piece in least):
            found.append(Work(bytes_per_s=round(rate), writing=writing, target=target))

    files = sorted(_growth(before.files, after.files), key=lambda grown: -grown[2].size)
    for _, writing, flow in _growth(before.tasks, after.tasks):
        if writing:
            flow = flow._replace(size=flow.size - max(after.logged - before.logged, 0))
        # A seek moves an offset too, so the amount comes from the task's counters.
        path = next((p for p, w, moved in files if w == writing and moved.size > flow.size / 2), "")
        consider(flow, writing, path, _STREAM if path else _ANYTHING_ELSE)
    for peer, writing, flow in _growth(before.sockets, after.sockets):
        consider(flow, writing, peer.partition(" ")[0], _SOCKET)
    for writing, size in (
        (True, after.dirtied - before.dirtied),
        (False, after.fetched - before.fetched),
    ):
        if before.tasks.get(("io", writing)) == after.tasks.get(("io", writing)):
            consider(Flow(size), writing, "", _ANYTHING_ELSE)
    fastest = max(found, key=lambda work: (bool(work.target), work.bytes_per_s), default=None)
    return fastest or next(_advancing_calls(before, after), None)


def writers(before: Totals, after: Totals) -> list[int]:
    """The ids of the threads that wrote anything between two readings."""
    grown = _growth(before.tasks, after.tasks)
    tasks = [name for name, writing, flow in grown if writing and flow.size and name != "io"]
    return [int(name.split("/")[1]) for name in tasks]


def _growth(before: _Flows, after: _Flows) -> Iterator[tuple[str, bool, Flow]]:
    for key in before.keys() & after.keys():
        old, new = before[key], after[key]
        yield *key, Flow(new.size - old.size, new.calls - old.calls)


def _add_offsets(pid: int, files: dict[int, str], totals: Totals) -> None:
    """Reads /proc alone, since a stat() of the file itself can block."""
    logs: dict[str, int] = {}
    paths = {fd: p for fd, p in files.items() if p[0] == "/" and not p.startswith(_NOT_A_FILE)}
    for fd, path in list(paths.items())[:_MAX_FILES]:
        with suppress(OSError):
            info = process.status(pid, f"fdinfo/{fd}")
            offset, mode = int(info["pos"]), int(info["flags"], 8) & os.O_ACCMODE
            if mode != os.O_RDONLY and (path in (files.get(1), files.get(2)) or _LOG.search(path)):
                logs[path] = offset
                continue
            for writing, other_mode in (False, os.O_WRONLY), (True, os.O_RDONLY):
                if mode != other_mode:
                    totals.files[path, writing] = Flow(offset)
    totals.logged = sum(logs.values())


def _tcp_flows(pid: int, names: set[str]) -> _Flows:
    """These need asking for, because send() and recv() are not counted in /proc/PID/io."""
    flows: _Flows = {}
    traffic = socket_diag.tcp_traffic()
    for row in tcp_table.rows(pid):
        if row.name in names and (one := traffic.get(row.name)):
            flows[f"{row.peer} {row.name}", False] = Flow(one.bytes_received, one.segments_in)
            flows[f"{row.peer} {row.name}", True] = Flow(one.bytes_sent, one.segments_out)
    return flows


def _add_long_calls(pid: int, files: dict[int, str], totals: Totals) -> None:
    for tid in process.thread_list(pid):
        call = syscalls.transfer(pid, tid)
        if call and call.size >= _LARGE_CALL_BYTES and (usage := process.thread_usage(pid, tid)):
            path = files.get(call.fd, "")
            target = path if path.startswith("/") else ""
            work = Work(call_bytes=call.size, writing=call.writing, target=target)
            totals.long_calls[tid] = work, usage.wakeups


def _advancing_calls(before: Totals, after: Totals) -> Iterator[Work]:
    """The kernel counts a call's bytes only when it returns, but wakes it for each piece."""
    for tid in before.long_calls.keys() & after.long_calls.keys():
        (work, woken_before), (_, woken) = before.long_calls[tid], after.long_calls[tid]
        counters = _task(tid), work.writing
        is_same_call = before.tasks.get(counters) == after.tasks.get(counters)
        if is_same_call and woken - woken_before >= _LEAST_PIECES:
            yield Work(call_bytes=work.call_bytes, writing=work.writing, target=work.target)


def _task(tid: int) -> str:
    return f"task/{tid}/io"
