"""A process's TCP connections that are not getting through."""

from __future__ import annotations

import ipaddress
import os
import struct
import time
from collections.abc import Iterator
from contextlib import suppress

from hvd_debug_proto.surroundings_pb2 import Connection

from ..inrank.procfs import read_proc
from . import process, shared

_ESTABLISHED, _SYN_SENT, _LISTENING = "01", "02", "0A"
_MAX_CONNECTIONS = 64


class ConnectionHistory:
    """Compares successive reads, since one alone cannot show that a queue does not drain."""

    def __init__(self) -> None:
        self._since: dict[bytes, float] = {}

    def read(self, pid: int, interfaces: dict[str, str]) -> list[Connection]:
        """`interfaces` gives the name for each of this host's addresses."""
        now, rows = shared.once(os.readlink(f"/proc/{pid}/ns/net"), lambda: _backed_up(pid))
        before, self._since = self._since, {}
        files = set(process.open_files(pid).values()) if rows else set()
        found = [_connection(row) for row in rows if f"socket:[{row[9]}]" in files]
        del found[_MAX_CONNECTIONS:]
        for connection in found:
            key = connection.SerializeToString()
            self._since[key] = before.get(key, now)
            connection.unchanged_s = round(now - self._since[key], 2)
            connection.interface = interfaces.get(connection.local_address, "")
        return found


def listening(pid: int) -> list[tuple[str, int]]:
    """The address and port of each TCP socket on which the process listens."""
    files = set(process.open_files(pid).values())
    rows = (row for row in _rows(pid) if row[3] == _LISTENING and f"socket:[{row[9]}]" in files)
    return [_endpoint(row[1]) for row in rows]


def _rows(pid: int) -> Iterator[list[str]]:
    for table in ("net/tcp", "net/tcp6"):
        with suppress(FileNotFoundError):
            yield from map(str.split, read_proc(pid, table).splitlines()[1:])


def _backed_up(pid: int) -> tuple[float, list[list[str]]]:
    """The time, and the rows of the network namespace's connections that are backed up."""
    rows = [
        row
        for row in _rows(pid)
        if row[3] == _SYN_SENT or (row[3] == _ESTABLISHED and any(_queued(row)))
    ]
    return time.monotonic(), rows


def _queued(row: list[str]) -> list[int]:
    return [int(size, 16) for size in row[4].split(":")]


def _connection(row: list[str]) -> Connection:
    local, peer, (unsent, unread) = _endpoint(row[1]), _endpoint(row[2]), _queued(row)
    return Connection(
        local_address=local[0],
        local_port=local[1],
        peer_address=peer[0],
        peer_port=peer[1],
        connecting=row[3] == _SYN_SENT,
        unsent_bytes=unsent,
        unread_bytes=unread,
    )


def _endpoint(text: str) -> tuple[str, int]:
    """The kernel prints an address as 32-bit words in the host's byte order."""
    words, _, port = text.partition(":")
    packed = b"".join(struct.pack("=I", int(words[i : i + 8], 16)) for i in range(0, len(words), 8))
    address = ipaddress.ip_address(packed)
    return str(getattr(address, "ipv4_mapped", None) or address), int(port, 16)
