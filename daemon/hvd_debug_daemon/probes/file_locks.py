"""Finds the process on this host that holds a file's lock, or that keeps a lock file open."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ..inrank.procfs import read_proc
from . import peers

# A row of /proc/locks: its number, an arrow if it is a request that waits for the lock of that
# number, the pid of its taker, which may have ended, and the inode. Devices are compared later,
# since overlayfs and btrfs give `stat` other numbers than here.
_ROW = r"(?m)^(\d+): +(-> +)?(?:FLOCK|POSIX|OFDLCK) +\w+ +\w+ +(-?\d+) \w+:\w+:{inode} "


def holder(pid: int, path: str) -> int:
    """Who holds the lock on what `pid` knows as `path`; 0 if nobody here does."""
    with suppress(OSError, ValueError):
        file = os.stat(f"/proc/{pid}/root{path}")
        rows = re.findall(_ROW.format(inode=file.st_ino), Path("/proc/locks").read_text())
        in_the_way = {number for number, arrow, taker in rows if arrow and int(taker) == pid}
        held = [(number, int(taker)) for number, arrow, taker in rows if not arrow]
        takers = [taker for number, taker in held if number in in_the_way or not in_the_way]
        # A lock outlives its taker in the children that inherited the descriptor.
        for candidates in [takers, peers.all_processes()] if takers else []:
            for other, fd in _descriptors(candidates, path, file):
                if "\nlock:" in read_proc(other, f"fdinfo/{fd}") and (other != pid or in_the_way):
                    return other
    return 0


def opener(pid: int, path: str) -> int:
    """The one other process that has the file open; 0 if there is none, or several."""
    with suppress(OSError, ValueError):
        file = os.stat(f"/proc/{pid}/root{path}")
        others = {other for other, _ in _descriptors(peers.all_processes(), path, file)} - {pid}
        # Another waiter opens the file for a moment at each attempt, so look twice.
        return peers.eldest({other for other, _ in _descriptors(others, path, file)})
    return 0


def _descriptors(pids: Iterable[int], path: str, file: os.stat_result) -> Iterator[tuple[int, int]]:
    """Only files of the same name are examined, as another may be on a hung file system."""
    names = {os.path.basename(path), os.path.basename(os.path.realpath(path))}
    for pid in pids:
        for fd, name in peers.files_of(pid).items():
            with suppress(OSError):
                is_alike = os.path.basename(name) in names
                if is_alike and os.path.samestat(os.stat(f"/proc/{pid}/fd/{fd}"), file):
                    yield pid, fd
