"""The sidecar's life: it starts with its rank, watches it, and ends with it."""

from __future__ import annotations

import os
import signal
import time
from pathlib import Path

from hvd_debug_proto.service_pb2 import COUNTERS, Hello, SidecarMessage

from . import housekeeping, threshold
from .inside import folders, variables
from .rank import Rank, identify
from .service import SidecarService, serve
from .uplink import Uplink, controller_channel

_TICK_S = 1.0
_LINGER_S = 2.0


def live(folder: str, number: int, world_size: int, root: int) -> None:
    housekeeping.hold(folder)
    identity = identify(number, world_size, os.environ.get(variables.JOB, ""), os.getuid())
    rank = Rank(root, int(folder.rpartition("-")[2]), identity, Path(folder))
    service = SidecarService(rank.report)
    channel = controller_channel()
    hello = Hello(identity=identity, root_pid=root, stall_after_s=threshold.of(os.environ))
    uplink = Uplink(channel, service, hello) if channel else None
    server = serve(service, os.path.join(folder, folders.SOCKET))
    housekeeping.sweep(os.path.dirname(folder))
    _watch(rank, uplink, hello)
    if uplink:
        uplink.close(SidecarMessage(last_report=rank.report(COUNTERS)), seconds=1.0)
    server.stop(None)


def _watch(rank: Rank, uplink: Uplink | None, hello: Hello) -> None:
    stall_after_s = hello.stall_after_s
    leave_at = float("inf")

    def linger(*_: object) -> None:
        """A scheduler signals the rank as well, and its last report is still wanted."""
        nonlocal leave_at
        leave_at = min(leave_at, time.monotonic() + _LINGER_S)

    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, linger)
    for number in (signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):  # meant for the training
        signal.signal(number, signal.SIG_IGN)

    was_waiting = False
    while time.monotonic() < leave_at:
        waiting_s = rank.tick(stall_after_s)
        is_waiting = waiting_s >= min(2.0, stall_after_s / 2)
        if uplink and hello.identity != rank.identity:
            hello.identity.CopyFrom(rank.identity)
            uplink.send(SidecarMessage(hello=hello))
        if uplink and (is_waiting or was_waiting):
            uplink.send(SidecarMessage(waiting_s=waiting_s if is_waiting else 0.0))
        was_waiting = is_waiting
        if rank.wait_for_end(min(_TICK_S, stall_after_s / 4)):
            return
