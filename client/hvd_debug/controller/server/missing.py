"""Finds out whether the hosts that have not called `run` lack hvd-debug."""

from __future__ import annotations

import logging
import shlex
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress

from hvd_debug_daemon.background import in_background
from hvd_debug_daemon.inrank import attach
from hvd_debug_proto.snapshot_pb2 import Absence

from ... import launcher_args
from ...errors import HvdDebugError
from ...messages import say
from .. import absences
from ..remote.hosts import CONNECT_S, host_names, ssh_command
from .connection import RankConnection

_log = logging.getLogger(__name__)

_ASK_AFTER_S = 3.0  # since the last sidecar called
_ASK_ANYWAY_S = 20.0  # when none has
_MOST_ASKED = 4
_NOT_THERE = 86  # a status that neither ssh nor a shell gives


class MissingRanks:
    def __init__(self, command: Sequence[str], port: int | None) -> None:
        self._port = port
        self._started_at = time.monotonic()
        self._hosts: list[str] = []
        with suppress(HvdDebugError):
            self._hosts = host_names(launcher_args.other_hosts(command))
        self._is_missing: dict[str, Future[bool | None]] = {}

    def investigate(self, connections: list[RankConnection]) -> None:
        """Checks once, on a few hosts that have not called, whether hvd-debug is installed."""
        since = max((connection.joined_at for connection in connections), default=self._started_at)
        if time.monotonic() - since >= (_ASK_AFTER_S if connections else _ASK_ANYWAY_S):
            for host in self._silent_hosts(connections)[:_MOST_ASKED]:
                if host not in self._is_missing:
                    self._is_missing[host] = _ask(host)

    def explain(self, connections: list[RankConnection], rendezvous: str) -> Absence:
        silent = self._silent_hosts(connections)
        answers = {h: f.result() for h, f in self._is_missing.items() if f.done() and h in silent}
        absence = absences.has_not_called(answers, self._port, rendezvous)
        absence.host = silent[0] if len(silent) == 1 and answers else ""
        return absence

    def _silent_hosts(self, connections: list[RankConnection]) -> list[str]:
        called = {connection.address for connection in connections}
        called |= {connection.identity.host.partition(".")[0] for connection in connections}
        return [h for h in self._hosts if h not in called and h.partition(".")[0] not in called]


def _ask(host: str) -> Future[bool | None]:
    """Whether the host lacks hvd-debug, asked over ssh. None if that gives no answer."""
    test = ["/bin/sh", "-c", f'[ -x "$0" ] && [ -d "$1" ] || exit {_NOT_THERE}']
    command = ssh_command(host, shlex.join([*test, sys.executable, attach.BOOTSTRAP]))

    def is_missing() -> bool | None:
        try:
            status = subprocess.run(command, capture_output=True, timeout=2 * CONNECT_S).returncode
        except (OSError, subprocess.TimeoutExpired) as error:
            _log.info("ssh to %s failed: %s", host, type(error).__name__)
            return None
        if status == _NOT_THERE:
            say(f"not installed on {host}, whose ranks will train unwatched. {absences.INSTALL}")
        return {0: False, _NOT_THERE: True}.get(status)

    return in_background(is_missing)
