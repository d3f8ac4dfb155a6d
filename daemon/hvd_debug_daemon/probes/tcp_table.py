"""The TCP sockets of a process's network namespace, from /proc/PID/net/tcp and tcp6."""

from __future__ import annotations

import os
import socket
import struct
import time
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from ..inrank.procfs import read_proc
from . import shared

ESTABLISHED, SYN_SENT, LISTENING = 1, 2, 10


class Endpoint(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


class Row(NamedTuple):
    name: str  # as in /proc/PID/fd: "socket:[12]"
    state: int
    local: Endpoint
    peer: Endpoint  # its port is 0 for a listener
    unsent_bytes: int
    unread_bytes: int


def rows(pid: int, protocol: str = "tcp") -> list[Row]:
    """The tables for "udp" have the same form."""
    return dated_rows(pid, protocol)[1]


def dated_rows(pid: int, protocol: str = "tcp") -> tuple[float, list[Row]]:
    """With the time of the read. Ranks share one, as the kernel is slow to list its sockets."""
    return shared.once((os.readlink(f"/proc/{pid}/ns/net"), protocol), lambda: _read(pid, protocol))


def _read(pid: int, protocol: str) -> tuple[float, list[Row]]:
    lines = read_proc(pid, f"net/{protocol}").splitlines()[1:]
    with suppress(FileNotFoundError):  # a kernel may lack IPv6
        lines += read_proc(pid, f"net/{protocol}6").splitlines()[1:]
    found = []
    for _, local, peer, state, queues, _, _, _, _, inode, *_ in map(str.split, lines):
        unsent, unread = (int(size, 16) for size in queues.split(":"))
        ends = _endpoint(local), _endpoint(peer)
        found.append(Row(f"socket:[{inode}]", int(state, 16), *ends, unsent, unread))
    return time.monotonic(), found


@lru_cache(maxsize=1024)
def _endpoint(text: str) -> Endpoint:
    """The address is written as 32-bit words in the host's byte order."""
    words, _, port = text.partition(":")
    count = len(words) // 8
    packed = struct.pack(f"={count}I", *struct.unpack(f">{count}I", bytes.fromhex(words)))
    host = socket.inet_ntop(socket.AF_INET if count == 1 else socket.AF_INET6, packed)
    return Endpoint(host.removeprefix("::ffff:"), int(port, 16))
