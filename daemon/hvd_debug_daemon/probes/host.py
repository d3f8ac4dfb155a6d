"""The resources that a process has on its host."""

from __future__ import annotations

import os
import socket
from contextlib import suppress

import psutil

from hvd_debug_proto.surroundings_pb2 import Interface, Surroundings, Usage

from ..inrank.procfs import read_proc
from . import cgroups, process, shared

_MAX_INTERFACES = 32


def read(pid: int) -> Surroundings:
    found = Surroundings(
        cpus=os.cpu_count() or 0,
        affinity=process.status(pid).get("Cpus_allowed_list", ""),
        interfaces=shared.once("interfaces", _interfaces)[:_MAX_INTERFACES],
        cgroup_memory=shared.once(read_proc(pid, "cgroup"), lambda: cgroups.memory(pid)),
    )
    with suppress(OSError):
        disk = psutil.disk_usage(f"/proc/{pid}/root/dev/shm")
        found.shared_memory.CopyFrom(Usage(used_bytes=disk.used, limit_bytes=disk.total))
    return found


def _interfaces() -> list[Interface]:
    """The interfaces that are up, with their IPv4 and routable IPv6 addresses."""
    up = {name for name, stats in psutil.net_if_stats().items() if "up" in stats.flags.split(",")}
    return [
        Interface(name=name, address=found.address)
        for name, addresses in sorted(psutil.net_if_addrs().items())
        for found in addresses
        if name in up and found.family in (socket.AF_INET, socket.AF_INET6)
        if "%" not in found.address
    ]
