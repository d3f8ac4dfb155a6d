"""Reads a process's state, environment and command from /proc."""

from __future__ import annotations

import os


class Stat:
    """`started` is in clock ticks since boot. With it a pid names one process, even if reused."""

    def __init__(self, state: str, parent: int, started: int) -> None:
        self.state, self.parent, self.started = state, parent, started


def stat(pid: int) -> Stat:
    fields = stat_fields(pid)
    return Stat(fields[3], int(fields[4]), int(fields[22]))


def processes() -> dict[int, Stat]:
    """All on this host, oldest first."""
    stats = {}
    for name in filter(str.isdecimal, os.listdir("/proc")):
        try:
            stats[int(name)] = stat(int(name))
        except (OSError, IndexError):  # it has just ended
            continue
    return dict(sorted(stats.items(), key=lambda item: (item[1].started, item[0])))


def stat_fields(pid: int, name: str = "stat") -> list[str]:
    """The fields, indexed as in proc(5), from 3. The name before them may hold any character."""
    return ["", "", "", *read_proc(pid, name).rpartition(")")[2].split()]


def read_proc(pid: int, name: str) -> str:
    with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
        return file.read().decode(errors="replace")


def environment(pid: int) -> dict[str, str]:
    """The environment that the process was started with."""
    pairs = (entry.partition("=") for entry in read_proc(pid, "environ").split("\0"))
    return {name: value for name, equals, value in pairs if equals}


def is_traced(pid: int) -> bool:
    return read_proc(pid, "status").partition("TracerPid:")[2].split()[:1] not in ([], ["0"])


def command(pid: int) -> list[str]:
    return read_proc(pid, "cmdline").rstrip("\0").split("\0")
