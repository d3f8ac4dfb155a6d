"""Connects the job's standard output and error, and gives the supervisor a copy where it can.

A file goes to the job as it is, so that fsync, seeks and a full disk act as they do without us;
the supervisor reads its copy from the file. A pipe gets a relay, which acts as the pipe does.
No relay can stand in for a terminal or a socket, whose modes and input belong to the job, so
those go to the job as they are and are not read. The exception is a launcher such as mpirun,
which only writes to them: its ranks' output is already relayed.
"""

from __future__ import annotations

import os
import stat
from contextlib import ExitStack, suppress

from .relay import Relay


def close_inherited_descriptors() -> None:
    """Lets go of the job's input, output, locks and pipes, so they close when the job says so."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            if descriptor > 2 and os.get_inheritable(descriptor):
                os.close(descriptor)
    with open(os.devnull, "r+") as nothing:
        os.dup2(nothing.fileno(), 0)
        os.dup2(nothing.fileno(), 1)


class Streams:
    def __init__(self, cleanup: ExitStack, is_already_relayed: bool) -> None:
        """`cleanup` finishes the relays, also if a later one cannot start."""
        self.relays: list[Relay] = []
        self.copies: list[int] = []  # for the supervisor to read
        targets = [fd for fd in (1, 2) if os.get_inheritable(fd)]  # the others were closed
        # One relay for both keeps their order when they go to the same place.
        is_shared = len(targets) == 2 and os.path.sameopenfile(1, 2)
        places = [targets] if is_shared else [[fd] for fd in targets]
        for descriptors in places:
            if stat.S_ISREG(os.fstat(descriptors[0]).st_mode):
                with suppress(OSError):  # we may write the file, but not read it
                    self.copies.append(_read_from_end(f"/proc/self/fd/{descriptors[0]}"))
            elif _can_relay(descriptors[0], is_already_relayed):
                self.relays.append(relay := Relay(descriptors))
                cleanup.callback(relay.finish)
                self.copies.append(relay.copy)
        self.is_partly_unread = len(self.copies) < len(places)


def _read_from_end(path: str) -> int:
    """What the file already holds is not this job's."""
    copy = os.open(path, os.O_RDONLY)
    os.lseek(copy, 0, os.SEEK_END)
    return copy


def _can_relay(descriptor: int, is_already_relayed: bool) -> bool:
    status = os.fstat(descriptor)
    if stat.S_ISFIFO(status.st_mode) or os.path.samestat(status, os.stat(os.devnull)):
        return True
    return is_already_relayed and (os.isatty(descriptor) or stat.S_ISSOCK(status.st_mode))
