"""`snapshot` for a job whose `run` is at hand: it asks that for the finished report, and prints it.

Loading click, protobuf, gRPC and the diagnosis would take longer than the answer does. Whatever is
not plain, including every error, is left to the full command. run/report_server.py is the far end.
"""

from __future__ import annotations

import json
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import suppress

from hvd_debug_daemon.inrank import runtime_dir, variables

from .reports.plain import accept_any_text, terminal_of
from .version import VERSION

SOCKET = "report.sock"
_FLAGS = ("--json", "--anonymize")
_OPTIONS = ("--pid", "--job", "--stall-after")
_ACCEPT_S = 2.0  # `run` may be stopped


def run(arguments: list[str]) -> int | None:
    """The exit status, or None if no `run` has answered."""
    options = _parse(arguments)
    if options is None or os.environ.get(variables.LOG) or not (sys.stdout and sys.stderr):
        return None
    accept_any_text(sys.stdout, sys.stderr)
    request = {"version": VERSION, "options": options, "terminal": terminal_of(sys.stdout)}
    for folder in _folders():
        with suppress(OSError, ValueError):
            if (status := _ask(folder, json.dumps(request))) is not None:
                return status
    return None


def _parse(arguments: list[str]) -> dict[str, str] | None:
    options, words = {}, iter(arguments)
    for word in words:
        name, equals, value = word.partition("=")
        if word not in _FLAGS and name not in _OPTIONS:
            return None
        options[name] = value if equals or word in _FLAGS else next(words, "")
    return options


def _folders() -> Iterator[str]:
    """Those of this user's living `run`s."""
    environment = dict(os.environ)
    base = runtime_dir.base(environment)
    with suppress(OSError):
        for name in os.listdir(base):
            folder = os.path.join(base, name)
            if name.startswith(runtime_dir.PREFIX) and os.path.exists(f"{folder}/{SOCKET}"):
                with suppress(OSError, ValueError):
                    is_alive = runtime_dir.folder_of(int(name.split("-")[2]), environment) == folder
                    if is_alive and runtime_dir.belongs_to(folder, os.getuid()):
                        yield folder


def socket_path(folder: str) -> str:
    """Valid in this process, and short enough for a socket wherever the folder is."""
    return f"/proc/self/fd/{os.open(folder, os.O_PATH)}/{SOCKET}"


def _ask(folder: str, request: str) -> int | None:
    with socket.socket(socket.AF_UNIX) as link, link.makefile("rb") as lines:
        link.settimeout(_ACCEPT_S)
        link.connect(socket_path(folder))
        link.sendall(f"{request}\n".encode())
        for reply in map(json.loads, lines):
            if "within_s" in reply:
                link.settimeout(reply["within_s"])
            elif "progress" in reply:
                print(reply["progress"], file=sys.stderr, flush=True)
            else:
                try:
                    print(reply["report"], flush=True)
                except BrokenPipeError:  # as under `| head`
                    os._exit(1)
                return int(reply["status"])
    return None
