"""Reads a process's TCP sockets, which show the processes that it has joined in a job."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import NamedTuple

from hvd_debug_daemon.inrank import procfs

from ..network import ESTABLISHED, LISTENING


class Socket(NamedTuple):
    port: int
    peer_port: int  # 0 for a listener
    is_local: bool  # the other end is on this host

    @property
    def other_end(self) -> Socket:
        return Socket(self.peer_port, self.port, True)


def of(pid: int) -> set[Socket]:
    """Its listeners and established connections. Empty if they cannot be read."""
    files = set()
    rows: list[list[str]] = []
    with suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                files.add(os.readlink(f"/proc/{pid}/fd/{fd}"))
        for table in ("net/tcp", "net/tcp6"):
            rows += map(str.split, procfs.read_proc(pid, table).splitlines()[1:])
    ports = {
        f"socket:[{row[9]}]": (int(row[1][-4:], 16), int(row[2][-4:], 16))
        for row in rows
        if row[3] in (ESTABLISHED, LISTENING)
    }
    here = set(ports.values())
    own = (ports[file] for file in files if file in ports)
    return {Socket(port, peer, not peer or (peer, port) in here) for port, peer in own}
