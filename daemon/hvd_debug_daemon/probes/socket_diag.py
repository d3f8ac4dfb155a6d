"""What /proc does not say of a socket, asked of the kernel as `ss` does.

It answers only for our own network namespace. Sockets are named as in /proc/PID/fd: "socket:[12]".
"""

from __future__ import annotations

import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

# From linux/sock_diag.h, inet_diag.h, unix_diag.h, tcp.h and net/tcp_states.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST = 4, 20, 0x301
_SHOW_INFO, _SHOW_PEER, _ANSWER = 2, 4, 2  # both INET_DIAG_INFO and UNIX_DIAG_PEER are 2
_STATES = ~(1 << 6)  # all but TIME_WAIT, in which no process has the socket
_HEADER, _ATTRIBUTE = struct.Struct("=IHH8x"), struct.Struct("=HH")
_INET_INODE, _UNIX_INODE = struct.Struct("=68xI"), struct.Struct("=4xI8x")  # in a socket's message
_TCP_INFO = struct.Struct("=44xI4xI64xQQ16xII")  # the fields of `Traffic`


class Traffic(NamedTuple):
    since_sent_ms: int
    since_received_ms: int
    bytes_sent: int
    bytes_received: int
    segments_in: int
    segments_out: int

    @property
    def received_last(self) -> bool:
        """It has received data, and sent none since."""
        has_replied = self.segments_out and self.since_sent_ms <= self.since_received_ms
        return bool(self.segments_in) and not has_replied

    @property
    def sent_last(self) -> bool:
        """It has sent data, and received none since."""
        has_reply = self.segments_in and self.since_received_ms <= self.since_sent_ms
        return bool(self.segments_out) and not has_reply


def tcp_traffic() -> dict[str, Traffic]:
    found = {}
    for family in (socket.AF_INET, socket.AF_INET6):
        request = struct.pack("=BBBxi48x", family, socket.IPPROTO_TCP, _SHOW_INFO, _STATES)
        for name, info in _ask(request, _INET_INODE):
            if len(info) >= _TCP_INFO.size:
                found[name] = Traffic(*_TCP_INFO.unpack_from(info))
    return found


def unix_peer(name: str) -> str:
    """The socket at the other end; "" if there is none."""
    request = struct.pack("=B3xi4xI8x", socket.AF_UNIX, _STATES, _SHOW_PEER)
    (inode,) = struct.unpack("=I", dict(_ask(request, _UNIX_INODE)).get(name, bytes(4)))
    return f"socket:[{inode}]" if inode else ""


def _ask(request: bytes, inode: struct.Struct) -> Iterator[tuple[str, bytes]]:
    """Each socket's name and answer. Nothing if the kernel does not take such requests."""
    header = _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST)
    family = socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG
    with suppress(OSError), socket.socket(*family) as kernel:
        kernel.send(header + request)
        while data := kernel.recv(1 << 16):
            for kind, message in _records(data, _HEADER):
                if kind != _SOCK_DIAG_BY_FAMILY:  # the end of the list, or an error
                    return
                if answer := dict(_records(message[inode.size :], _ATTRIBUTE)).get(_ANSWER):
                    yield f"socket:[{inode.unpack_from(message)[0]}]", answer


def _records(data: bytes, header: struct.Struct) -> Iterator[tuple[int, bytes]]:
    """Netlink's messages and their attributes both begin with their size and their kind."""
    while data:
        size, kind, *_ = header.unpack_from(data)
        yield kind, data[header.size : size]
        data = data[(size + 3) & ~3 :]
