"""The data that a process reads and writes, from the kernel's counters at two moments.

A hung rank may still log a heartbeat, poll a file or exchange control messages. Data is told from
those by its rate, by the size of its pieces, and by an open file whose offset advances.
"""

from __future__ import annotations

import os
import re
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from hvd_debug_proto.report_pb2 import Work

from . import process

# The least bytes a second and bytes a call that count as data. Either pair of STREAM will do.
_STREAM = ((64_000, 0), (4_000, 512))  # an open file whose offset advances
_SOCKET = ((4_000, 512),)
_ANYTHING_ELSE = ((64_000, 2048),)  # pipes, positioned reads, files that are soon closed again

_LOG = re.compile(r"\.(log|out|err)$|/events\.out\.tfevents")
_NOT_A_FILE = ("/dev/pts/", "/dev/null", "/dev/tty", "/proc/", "/sys/")
_MAX_FILES = 1024

# From linux/sock_diag.h, inet_diag.h and tcp.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST = 4, 20, 0x301
_INET_DIAG_INFO, _ESTABLISHED = 2, 1 << 1
_HEADER_BYTES, _MESSAGE_BYTES = 16, 72
_TCP_INFO = struct.Struct("=120xQQ16xII")  # bytes acked and received; data segments in and out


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


def read(pid: int, *, sockets: bool) -> Totals:
    """Whatever cannot be read is left out. Sockets cost a list of all those on the host."""
    totals = Totals()
    with suppress(OSError):
        for name in ("io", *(f"task/{tid}/io" for tid in process.thread_list(pid))):
            with suppress(OSError):
                io = {key: int(value) for key, value in process.status(pid, name).items()}
                totals.tasks[name, False] = Flow(io["rchar"], io["syscr"])
                totals.tasks[name, True] = Flow(io["wchar"], io["syscw"])
                if name == "io":
                    totals.dirtied, totals.fetched = io["write_bytes"], io["read_bytes"]
        files = process.open_files(pid)
        _add_offsets(pid, files, totals)
        if sockets and (names := {n for n in files.values() if n.startswith("socket:")}):
            totals.sockets = _tcp_flows(names)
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
    return max(found, key=lambda work: (bool(work.target), work.bytes_per_s), default=None)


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


def _tcp_flows(names: set[str]) -> _Flows:
    """Asks the kernel as `ss` does, because send() and recv() are not counted in /proc/PID/io."""
    flows: _Flows = {}
    for family in (socket.AF_INET, socket.AF_INET6):
        for message in _tcp_sockets(family):
            port, address, inode = struct.unpack_from("=6x2s16x16s28xI", message)
            name, info = f"socket:[{inode}]", _attribute(message[_MESSAGE_BYTES:], _INET_DIAG_INFO)
            if name in names and len(info) >= _TCP_INFO.size:
                host = socket.inet_ntop(family, address[: 4 if family == socket.AF_INET else 16])
                peer = f"{host.removeprefix('::ffff:')}:{int.from_bytes(port, 'big')} {name}"
                sent, received, pieces_in, pieces_out = _TCP_INFO.unpack_from(info)
                flows[peer, False] = Flow(received, pieces_in)
                flows[peer, True] = Flow(sent, pieces_out)
    return flows


def _tcp_sockets(family: int) -> Iterator[bytes]:
    """The `inet_diag_msg` of each established connection in our own network namespace."""
    wanted = 1 << (_INET_DIAG_INFO - 1)
    request = struct.pack("=BBBxI48x", family, socket.IPPROTO_TCP, wanted, _ESTABLISHED)
    header = struct.pack(
        "=IHH8x", _HEADER_BYTES + len(request), _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST
    )
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(header + request)
        while data := kernel.recv(1 << 16):
            while data:
                size, kind = struct.unpack_from("=IH", data)
                if kind != _SOCK_DIAG_BY_FAMILY:  # the end of the list, or an error
                    return
                yield data[_HEADER_BYTES:size]
                data = data[(size + 3) & ~3 :]


def _attribute(data: bytes, wanted: int) -> bytes:
    while data:
        size, kind = struct.unpack_from("=HH", data)
        if kind == wanted:
            return data[4:size]
        data = data[(size + 3) & ~3 :]
    return b""
