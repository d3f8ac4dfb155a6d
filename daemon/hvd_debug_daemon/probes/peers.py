"""Finds the process on this host at the other end of a pipe or socket."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from contextlib import suppress

from hvd_debug_proto.report_pb2 import Step

from ..inrank import procfs
from . import process, shared, socket_diag, tcp_table
from .awaited import Awaited


def behind(pid: int, fd: int) -> Awaited | None:
    """None for a descriptor that is no pipe or socket, or whose other end is not found here."""
    name = process.link(pid, f"fd/{fd}")
    if name.startswith("socket:"):
        other_end, address = _tcp_end(pid, name) or (socket_diag.unix_peer(name), "")
        holders = {other for other, _ in _descriptors(other_end)} if other_end else set()
    elif name.startswith("pipe:"):
        writes, address = _is_writable(pid, fd), ""
        holders = {one[0] for one in _descriptors(name) if _is_writable(*one) != writes}
    else:
        return None
    kind = Step.SOCKET if name.startswith("socket:") else Step.PIPE
    holder = pid if holders == {pid} else eldest(holders - {pid})
    return Awaited(kind, address, holder) if holder else None


def all_processes() -> dict[int, procfs.Stat]:
    return shared.once("processes", procfs.processes)


def files_of(pid: int) -> dict[int, str]:
    """Empty if they cannot be read."""
    with suppress(OSError):
        return shared.once(("files", pid), lambda: process.open_files(pid))
    return {}


def eldest(pids: Collection[int]) -> int:
    """The one from which the rest descend, and so inherited a descriptor; 0 if there is none."""
    stats = all_processes() if pids else {}
    tops = [pid for pid in pids if pid in stats and stats[pid].parent not in pids]
    return tops[0] if len(tops) == 1 else 0


def _descriptors(name: str) -> Iterator[tuple[int, int]]:
    for pid in all_processes():
        yield from ((pid, fd) for fd, file in files_of(pid).items() if file == name)


def _is_writable(pid: int, fd: int) -> bool:
    with suppress(OSError):
        return bool(os.lstat(f"/proc/{pid}/fd/{fd}").st_mode & 0o200)
    return False


def _tcp_end(pid: int, name: str) -> tuple[str, str] | None:
    """The peer's socket and address. Until a connection is accepted, that is the listener's."""
    rows = tcp_table.rows(pid)
    own = next((row for row in rows if row.name == name), None)
    if own is None:
        return None
    ends = [row.name for row in rows if (row.local, row.peer) == (own.peer, own.local)]
    if ends == ["socket:[0]"]:
        there = [own.peer._replace(host=host) for host in (own.peer.host, "0.0.0.0", "::")]
        ends = [row.name for row in rows if row.state == tcp_table.LISTENING and row.local in there]
    return next(iter(ends), ""), str(own.peer)
