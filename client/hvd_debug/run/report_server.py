"""Answers a thin `snapshot` (see thin_snapshot.py), on a socket in the job's private folder."""

from __future__ import annotations

import json
import logging
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from hvd_debug_daemon.background import in_background

from ..api import SNAPSHOT_STALL_AFTER_S
from ..controller.connect import SnapshotSource
from ..diagnosis.analysis import Analysis
from ..discovery import select_job
from ..errors import HvdDebugError
from ..live import diagnose_source
from ..reports.plain import Terminal
from ..reports.text import for_terminal
from ..thin_snapshot import socket_path
from ..verdict import EXIT_HUNG
from ..version import VERSION
from ..wording import still_watching

_log = logging.getLogger(__name__)

_LOOKS_S = 120.0
_Reply = Callable[[dict[str, object]], None]


def serve_reports(folder: str, job_id: str, look: SnapshotSource) -> None:
    """Closing a connection without a report makes the caller do the work itself."""

    def serve(caller: socket.socket) -> None:
        def reply(message: dict[str, object]) -> None:
            caller.sendall(f"{json.dumps(message)}\n".encode())

        with caller, caller.makefile("rb") as lines:
            try:
                _answer(json.loads(lines.readline()), job_id, look, reply)
            except Exception as error:  # noqa: BLE001
                _log.info("a snapshot is left to its caller: %r", error)

    def accept(listener: socket.socket) -> None:
        with listener:
            while True:
                in_background(partial(serve, listener.accept()[0]))

    with suppress(OSError):
        listener = socket.create_server(socket_path(folder), family=socket.AF_UNIX)
        in_background(partial(accept, listener))


def _answer(request: Any, job_id: str, look: SnapshotSource, reply: _Reply) -> None:
    options = request["options"]
    stall_after_s = float(options.get("--stall-after", SNAPSHOT_STALL_AFTER_S))
    clashes = options.keys() >= {"--pid", "--job"}
    if request["version"] != VERSION or clashes or not 0.5 <= stall_after_s < 1e6:
        return
    reply({"within_s": 2 * stall_after_s + _LOOKS_S})
    if not _is_meant(options, job_id):
        return
    told: list[float] = []

    def on_waiting(seconds: float) -> None:
        reply({"within_s": seconds + _LOOKS_S})
        if not told:
            told.append(seconds)
            reply({"progress": still_watching(seconds)})

    found = diagnose_source(look, stall_after_s, on_waiting, anonymize="--anonymize" in options)
    if found.verdict.status == "unknown" and not Analysis(found.snapshot).readable:
        return
    if "--json" in options:
        report = json.dumps(found.verdict.to_dict())
    else:
        report = for_terminal(found.verdict, found.snapshot, Terminal(*request["terminal"]))
    reply({"report": report, "status": EXIT_HUNG if found.verdict.status == "hung" else 0})


def _is_meant(options: dict[str, str], job_id: str) -> bool:
    if "--job" in options:
        return options["--job"] == job_id
    pid = int(options["--pid"]) if "--pid" in options else None
    try:
        return pid == os.getppid() or select_job(pid).id == job_id
    except HvdDebugError:
        return False
