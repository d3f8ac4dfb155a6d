"""A host and the command that starts our agent on it; and the hosts of `-H`, reached by ssh."""

from __future__ import annotations

import re
import shlex
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...errors import HvdDebugError
from ...own_command import own_command
from . import wire

MAX_HOSTS = 2048
CONNECT_S = 10

# [USER@]HOST[:SLOTS], an IPv6 address in brackets. None begins with a dash, or holds shell syntax.
_HOST = re.compile(
    r"(?P<user>\w[\w.-]{0,63}@)?(?:(?P<name>\w[\w.-]{0,252})|\[(?P<ip>[\da-fA-F:.]{2,45})\])(:\d+)?",
    re.ASCII,
)
# One line with no quote, backslash or `!` that a login shell such as csh or fish would read.
_START_AGENT = (
    f'echo "{wire.REACHED}"; '
    'for c in "$0" hvd-debug "$HOME/.local/bin/hvd-debug"; do '
    'command -v "$c" >/dev/null && exec "$c" agent; done; '
    f'echo "{wire.NOT_INSTALLED}"'
)


@dataclass(frozen=True)
class Host:
    name: str
    command: Sequence[str]
    # What the user can type to see why it cannot be reached.
    check: str
    environment: Mapping[str, str] | None = None


def agent_command() -> list[str]:
    """A remote shell has activated no environment, so our own path is tried before its PATH."""
    return ["/bin/sh", "-c", _START_AGENT, own_command()]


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


def check_count(hosts: int) -> None:
    if hosts > MAX_HOSTS:
        raise HvdDebugError(
            f"{hosts} hosts are more than the {MAX_HOSTS} that we connect to at once.",
            "Start the job with `hvd-debug run`, which needs no remote shell.",
        )


def this_host() -> Host:
    return Host(socket.gethostname(), agent_command(), "hvd-debug jobs")


def over_ssh(name: str) -> Host:
    return Host(name, ssh_command(name, shlex.join(agent_command())), f"ssh {name} true")


def ssh_command(name: str, line: str) -> list[str]:
    options = ["BatchMode=yes", f"ConnectTimeout={CONNECT_S}", "ClearAllForwardings=yes"]
    ssh = ["ssh", "-T", "-a", "-x", *(f"-o{option}" for option in options)]
    return [*ssh, "--", name, line]
