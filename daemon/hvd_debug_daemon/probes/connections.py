"""A process's TCP connections that are not getting through."""

from __future__ import annotations

from hvd_debug_proto.surroundings_pb2 import Connection

from . import process, tcp_table
from .tcp_table import ESTABLISHED, SYN_SENT, Row

_MAX_CONNECTIONS = 64


class ConnectionHistory:
    """Compares successive reads, since one alone cannot show that a queue does not drain."""

    def __init__(self) -> None:
        self._since: dict[bytes, float] = {}

    def read(self, pid: int, interfaces: dict[str, str]) -> list[Connection]:
        """`interfaces` gives the name for each of this host's addresses."""
        now, rows = tcp_table.dated_rows(pid)
        rows = list(filter(_is_backed_up, rows))
        before, self._since = self._since, {}
        files = set(process.open_files(pid).values()) if rows else set()
        found = [_connection(row) for row in rows if row.name in files]
        del found[_MAX_CONNECTIONS:]
        for connection in found:
            key = connection.SerializeToString()
            self._since[key] = before.get(key, now)
            connection.unchanged_s = round(now - self._since[key], 2)
            connection.interface = interfaces.get(connection.local_address, "")
        return found


def _is_backed_up(row: Row) -> bool:
    holds_bytes = row.unsent_bytes > 0 or row.unread_bytes > 0
    return row.state == SYN_SENT or (row.state == ESTABLISHED and holds_bytes)


def _connection(row: Row) -> Connection:
    return Connection(
        local_address=row.local.host,
        local_port=row.local.port,
        peer_address=row.peer.host,
        peer_port=row.peer.port,
        connecting=row.state == SYN_SENT,
        unsent_bytes=row.unsent_bytes,
        unread_bytes=row.unread_bytes,
    )
