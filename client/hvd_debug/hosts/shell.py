"""A host and the remote shell that enters it; and the hosts of `-H`, which ssh does."""

from __future__ import annotations

import logging
import re
import shlex
import socket
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..errors import HvdDebugError

_log = logging.getLogger(__name__)

MAX_HOSTS = 2048
CONNECT_S = 10
NOT_ENTERED = 255  # ssh's own status when it fails

# [USER@]HOST[:SLOTS], an IPv6 address in brackets. None begins with a dash, or holds shell syntax.
_HOST = re.compile(
    r"(?P<user>\w[\w.-]{0,63}@)?(?:(?P<name>\w[\w.-]{0,252})|\[(?P<ip>[\da-fA-F:.]{2,45})\])(:\d+)?",
    re.ASCII,
)


@dataclass(frozen=True)
class Host:
    name: str
    shell: Sequence[str]  # the words before a command that is to run there
    check: str  # what the user can type to see why it cannot be reached
    environment: Mapping[str, str] | None = None
    takes_a_line: bool = False  # as ssh does, which hands it to a login shell

    def command(self, words: Sequence[str]) -> list[str]:
        return [*self.shell, *([shlex.join(words)] if self.takes_a_line else words)]

    def run(self, words: Sequence[str], given: bytes = b"") -> tuple[int, bytes]:
        """The status and output of a short command, which reads `given` from standard input."""
        try:
            done = subprocess.run(
                self.command(words),
                input=given,
                capture_output=True,
                env=self.environment,
                timeout=2 * CONNECT_S,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            _log.info("cannot enter %s: %s", self.name, type(error).__name__)
            return NOT_ENTERED, b""
        return done.returncode, done.stdout


def host_names(entries: Sequence[str]) -> list[str]:
    """Each once, without its slots."""
    names: dict[str, None] = {}
    for entry in entries:
        if not (found := _HOST.fullmatch(entry.strip())):
            raise HvdDebugError(
                f"{entry[:80]!r} is not a host name.",
                "Give hosts as node1,node2 or node1:2,node2:2.",
            )
        names[(found["user"] or "") + (found["name"] or found["ip"])] = None
    check_count(len(names))
    return list(names)


def short_name(login: str) -> str:
    """[USER@]HOST without the user and the domain. An address stays whole."""
    name = login.rpartition("@")[2]
    return name if name.replace(".", "").isdecimal() else name.partition(".")[0]


def check_count(hosts: int) -> None:
    if hosts > MAX_HOSTS:
        raise HvdDebugError(
            f"{hosts} hosts are more than the {MAX_HOSTS} that we connect to at once.",
            "Start the job with `hvd-debug run`, which needs no remote shell.",
        )


def this_host() -> Host:
    return Host(socket.gethostname(), [], "hvd-debug jobs")


def over_ssh(name: str, options: Sequence[str] = ()) -> Host:
    ours = ["BatchMode=yes", f"ConnectTimeout={CONNECT_S}", "ClearAllForwardings=yes"]
    ssh = ["ssh", "-T", "-a", "-x", *(f"-o{option}" for option in ours), *options, "--", name]
    return Host(name, ssh, f"ssh {name} true", takes_a_line=True)
