"""This host's addresses, and whose its sockets are."""

from __future__ import annotations

import ipaddress
import os
import socket
from contextlib import suppress

import psutil

_ESTABLISHED, _LISTENING = "01", "0A"


def own_addresses() -> list[str]:
    """All that another host might use. A link that looks down may be up a moment later."""
    found = [
        entry.address
        for entries in psutil.net_if_addrs().values()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6)
    ]
    usable = [one for one in found if not (is_loopback(one) or one.startswith("fe80:"))]
    return sorted(set(usable), key=lambda address: (":" in address, found.index(address)))


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def is_this_host(name: str) -> bool:
    try:
        addresses = {str(entry[4][0]) for entry in socket.getaddrinfo(name, None)}
    except (OSError, UnicodeError):
        return False
    own = {*own_addresses(), "0.0.0.0", "::"}
    return any(address in own or is_loopback(address) for address in addresses)


def bind(port: int, *, shared: bool = False) -> socket.socket:
    """On every interface. Linux lets only the same user share a port."""
    family = socket.AF_INET6 if socket.has_dualstack_ipv6() else socket.AF_INET
    bound = socket.socket(family)
    try:
        if family == socket.AF_INET6:
            bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        bound.setsockopt(
            socket.SOL_SOCKET, socket.SO_REUSEPORT if shared else socket.SO_REUSEADDR, 1
        )
        bound.bind(("", port))
    except OSError:
        bound.close()
        raise
    return bound


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split(endpoint: str) -> tuple[str, int]:
    """Raises ValueError."""
    host, _, port = endpoint.rpartition(":")
    return host.strip("[]").removeprefix("::ffff:"), int(port)


def is_another_users(port: int, peer_port: int = 0) -> bool:
    """Of this host's socket with these ports; without a peer, of the one that listens."""
    wanted = (f":{port:04X}", f":{peer_port:04X}")
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with suppress(FileNotFoundError), open(table) as rows:
            for _, local, remote, state, _, _, _, uid, *_ in map(str.split, rows):
                is_it = (local[-5:], remote[-5:]) == wanted and state in (_ESTABLISHED, _LISTENING)
                if is_it and int(uid) not in (0, os.getuid()):
                    return True
    return False
