"""Where a sidecar calls: its `run` on the launch host, and on any other that host's collector."""

from __future__ import annotations

import asyncio
import fcntl
import os
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from ..inrank import headroom, runtime_dir, variables
from ..rpc.stream import Route, Stream, dial_folder

_START_S = 5.0
_COLLECTORS_TASKS = 64


def route_to_controller(environment: Mapping[str, str]) -> Route | None:
    folder = environment.get(variables.CONTROLLER, "")
    addresses = environment.get(variables.ADDRESSES, "")
    # The id covers the host's name: another host may have a folder of the same name.
    is_here = not addresses or runtime_dir.job_id(folder) == environment.get(variables.JOB)
    if is_here and runtime_dir.belongs_to(folder, os.getuid()):
        return partial(dial_folder, folder)
    return CollectorRoute(environment) if addresses else None


class CollectorRoute:
    """Starts this host's collector if there is none, and calls it."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._folder = runtime_dir.collector_folder(dict(environment))
        self._started: list[subprocess.Popen[bytes]] = []

    async def __call__(self) -> Stream:
        self._start_unless_running()
        return await asyncio.wait_for(dial_folder(self._folder), _START_S)

    def _start_unless_running(self) -> None:
        """The collector inherits a lock and holds it for life, so only one sidecar starts one."""
        self._started = [process for process in self._started if process.poll() is None]
        with suppress(FileExistsError):
            os.mkdir(self._folder, 0o700)
        if not runtime_dir.belongs_to(self._folder, os.getuid()):
            raise OSError(f"{self._folder} is another user's")
        # The folder is gone if a collector has just ended, and is made at the next attempt.
        with (
            suppress(BlockingIOError, FileNotFoundError),
            open(f"{self._folder}/lock", "w") as lock,
        ):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if shortage := headroom.shortage(_COLLECTORS_TASKS):
                raise OSError(shortage)
            command = [sys.executable, "-m", "hvd_debug", "collector", self._folder]
            process = subprocess.Popen(command, pass_fds=[lock.fileno()], start_new_session=True)
            self._started.append(process)
