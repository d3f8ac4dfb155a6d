"""Starts, in the supervisor, the sidecars that this host's ranks ask for.

`inrank/sidecar_start.py` is the ranks' side.
"""

from __future__ import annotations

import logging
import os
import select
import signal
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path

from hvd_debug_daemon.inrank import runtime_dir, sidecar_start
from hvd_debug_daemon.probes.death import Death, is_alive
from hvd_debug_daemon.sidecar import cleanup

_REAP_PERIOD_MS = 1000
_RECHECK_MS = 20
_SWEEP_PERIOD_S = 60
_log = logging.getLogger(__name__)


class SidecarParent:
    """Create it before the supervisor is forked, so that no rank can ask too early."""

    def __init__(self, folder: str, job_id: str) -> None:
        self._folder, self._job_id, self._requests = folder, job_id, -1
        self._base = runtime_dir.base(dict(os.environ))
        self._sidecars: dict[str, subprocess.Popen[bytes]] = {}  # by the rank's folder
        self._lock = threading.Lock()
        self.may_start = False
        if folder:
            with suppress(OSError):  # the ranks then start their sidecars themselves
                os.mkfifo(os.path.join(folder, sidecar_start.REQUESTS), 0o600)
                self._requests = os.open(os.path.join(folder, sidecar_start.REQUESTS), os.O_RDWR)

    def hand_to(self, supervisor: int) -> None:
        """In the wrapper."""
        if self._requests >= 0:
            os.close(self._requests)
            with suppress(OSError):
                text = f"{supervisor} {sidecar_start.namespaces()}"
                Path(self._folder, sidecar_start.PARENT).write_text(text)

    def listen(self) -> None:
        """From now on a rank's end is noted. Its sidecar has to wait until `may_start` is set."""
        if self._requests >= 0:
            threading.Thread(target=self._serve, daemon=True).start()

    def end(self) -> None:
        """Ends the sidecars whose ranks have ended, so that none is left to a subreaper."""
        self._lock.acquire()  # for good: no further sidecar starts
        for folder, sidecar in self._sidecars.items():
            root, started = runtime_dir.process_of(folder)
            if sidecar.poll() is None and not is_alive(root, started):
                os.killpg(sidecar.pid, signal.SIGKILL)
                sidecar.wait()
        cleanup.sweep(self._base, job=self._job_id)

    def _serve(self) -> None:
        readable = select.poll()
        readable.register(self._requests, select.POLLIN)
        sweep_at = time.monotonic() + _SWEEP_PERIOD_S
        asked: list[str] = []
        while True:
            if time.monotonic() >= sweep_at:  # for ranks that have ended without a sidecar
                sweep_at += _SWEEP_PERIOD_S
                cleanup.sweep(self._base)
            wait_ms = _RECHECK_MS if asked else _REAP_PERIOD_MS
            # Each line is written at once, and this takes all that a pipe can hold.
            lines = os.read(self._requests, 1 << 20) if readable.poll(wait_ms) else b""
            for folder in os.fsdecode(lines).splitlines():
                asked.append(folder)
                with suppress(ValueError, RuntimeError):  # the second if no thread is left
                    Death(*runtime_dir.process_of(folder), folder=Path(folder))
            if self.may_start:
                self._start_all(asked)
                asked.clear()

    def _start_all(self, folders: list[str]) -> None:
        with self._lock:
            for folder in folders:
                try:
                    self._sidecars[folder] = _start(folder)
                except (OSError, ValueError) as error:
                    _log.warning("no sidecar for %s: %s", folder, error)
            self._sidecars = {at: one for at, one in self._sidecars.items() if one.poll() is None}


def _start(folder: str) -> subprocess.Popen[bytes]:
    request = Path(folder, sidecar_start.REQUEST)
    command, _, variables = request.read_bytes().partition(b"\0\0")
    request.unlink()
    return subprocess.Popen(
        command.split(b"\0"),
        env=dict(entry.split(b"=", 1) for entry in variables.split(b"\0")),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        start_new_session=True,
    )
