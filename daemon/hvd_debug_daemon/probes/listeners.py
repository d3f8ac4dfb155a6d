"""Tells whether a blocked thread waits for requests, from the sockets that it waits on."""

from __future__ import annotations

import re
from contextlib import suppress

from hvd_debug_proto.report_pb2 import Listener

from ..inrank.procfs import read_proc
from . import process, shared, socket_diag, tcp_table
from .memory import Memory

_MAX_DESCRIPTORS = 4096
_EPOLL_TARGET = re.compile(r"^tfd: +(\d+)", re.M)
# A row of /proc/net/unix that has a path: its flags, inode and path.
_UNIX_SOCKET = re.compile(r"^\S+ \S+ \S+ (\w+) \S+ \S+ +(\d+) (.+)", re.M)
_UNIX_LISTENING = "00010000"


def awaited_by(pid: int, call: str, arguments: list[int]) -> Listener | None:
    """The listener for whose clients this system call waits, if there is one.

    That is a listening socket, a connection accepted from one, or a UDP socket with no fixed peer.
    """
    watched = set()
    for fd in descriptors(pid, call, arguments):
        with suppress(OSError):
            watched.add(process.link(pid, f"fd/{fd}"))
    if not any(name.startswith("socket:") for name in watched):
        return None
    own = set(process.open_files(pid).values())
    return (
        _tcp_listener(pid, own, watched) or _unix_listener(pid, own, watched) or _udp(pid, watched)
    )


def addresses(pid: int) -> list[str]:
    """Where the process listens, as `Process.listening` describes. Empty if that is unreadable."""
    found: list[str] = []
    with suppress(OSError):
        own = set(process.open_files(pid).values())
        rows = [row for row in tcp_table.rows(pid) if row.name in own]
        dialled = {row.peer.port for row in rows if row.peer.host == row.local.host}
        ends = (row.local for row in rows if row.state == tcp_table.LISTENING)
        found += (str(end) for end in ends if end.port not in dialled)
        found += _unix_sockets(pid, own)[0].values()
    return sorted(found)


def _udp(pid: int, watched: set[str]) -> Listener | None:
    for row in tcp_table.rows(pid, "udp"):
        if row.name in watched and not row.peer.port:
            return Listener(address=str(row.local))
    return None


def _tcp_listener(pid: int, own: set[str], watched: set[str]) -> Listener | None:
    rows = [row for row in tcp_table.rows(pid) if row.name in own]
    ports = {row.local.port for row in rows if row.name in watched}
    ends = [r.local for r in rows if r.state == tcp_table.LISTENING and r.local.port in ports]
    if not ends:
        return None
    served = {row.name for row in rows if row.local.port in {end.port for end in ends}}
    traffic = socket_diag.tcp_traffic()
    owes_reply = any(traffic[name].received_last for name in served & traffic.keys())
    awaits_reply = any(traffic[name].sent_last for name in (watched - served) & traffic.keys())
    return Listener(address=str(ends[0]), has_open_request=owes_reply or awaits_reply)


def _unix_sockets(pid: int, own: set[str]) -> tuple[dict[str, str], dict[str, str]]:
    """The paths of those that listen, and of accepted connections, which have their listener's."""
    listening: dict[str, str] = {}
    accepted: dict[str, str] = {}
    table = process.link(pid, "ns/net"), "unix"
    rows = shared.once(table, lambda: _UNIX_SOCKET.findall(read_proc(pid, "net/unix")))
    for flags, inode, path in rows:
        if (name := f"socket:[{inode}]") in own:
            (listening if flags == _UNIX_LISTENING else accepted)[name] = path
    return listening, accepted


def _unix_listener(pid: int, own: set[str], watched: set[str]) -> Listener | None:
    """The kernel does not say who sent last."""
    listening, accepted = _unix_sockets(pid, own)
    for name, path in (listening | accepted).items():
        if name in watched and path in listening.values():
            clients = {client for client, at in accepted.items() if at == path}
            return Listener(address=path, has_open_request=bool(clients - watched))
    return None


def descriptors(pid: int, call: str, arguments: list[int]) -> list[int]:
    """Those on which the call waits for input."""
    if call in ("accept", "accept4", "read", "readv", "recvfrom", "recvmsg"):
        return arguments[:1]
    if call.startswith("epoll"):
        targets = _EPOLL_TARGET.findall(read_proc(pid, f"fdinfo/{arguments[0]}"))
        return list(map(int, targets[:_MAX_DESCRIPTORS]))
    if call in ("poll", "ppoll") and (count := min(arguments[1], _MAX_DESCRIPTORS)):
        with Memory(pid) as memory:
            return list(memory.unpack("i4x" * count, arguments[0]))
    if call in ("select", "pselect") and (count := min(arguments[0], _MAX_DESCRIPTORS)):
        with Memory(pid) as memory:
            bits = int.from_bytes(memory.read(arguments[1], (count + 7) // 8), "little")
        return [fd for fd in range(count) if bits >> fd & 1]
    return []
