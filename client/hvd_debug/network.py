"""Tells this host's names and addresses from other hosts'."""

from __future__ import annotations

import ipaddress
import socket


def is_this_host(name: str, *, resolve: bool = False) -> bool:
    """For a host name or an address. Only with `resolve` is DNS asked, which can be slow."""
    own = socket.gethostname()
    if is_loopback(name) or name in (own, own.partition(".")[0], "0.0.0.0", "::"):
        return True
    if _address(name):
        return name in own_addresses()
    return resolve and any(map(is_this_host, addresses_of(name)))


def is_loopback(name: str) -> bool:
    address = _address(name)
    return address.is_loopback if address else name == "localhost"


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name.removeprefix("::ffff:"))
    except ValueError:
        return None


def addresses_of(name: str) -> list[str]:
    """Sorted, and empty if the name cannot be resolved."""
    try:
        return sorted({str(entry[4][0]) for entry in socket.getaddrinfo(name, None)})
    except (OSError, UnicodeError):
        return []


def own_addresses() -> list[str]:
    """The addresses that another host might use, IPv4 first, even those of links that are down."""
    import psutil  # slow to load, and `run` imports this module before it starts the job

    found = dict.fromkeys(
        entry.address
        for entries in psutil.net_if_addrs().values()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6)
        and not (entry.address.startswith("fe80:") or is_loopback(entry.address))
    )
    return sorted(found, key=lambda address: ":" in address)


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split(endpoint: str) -> tuple[str, int]:
    """Splits HOST:PORT. Raises ValueError."""
    host, _, port = endpoint.rpartition(":")
    return host.strip("[]").removeprefix("::ffff:"), int(port)
