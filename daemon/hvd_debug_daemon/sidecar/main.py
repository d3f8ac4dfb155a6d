"""The sidecar's life: it starts with its rank, watches it, and ends with it."""

from __future__ import annotations

import os
import signal
import threading
import time
from concurrent.futures import wait
from pathlib import Path

from hvd_debug_proto.service_pb2 import COUNTERS, Hello, ReportRequest, SidecarMessage

from ..collect.naming import identify
from ..collect.rank import Rank
from ..inrank import variables
from ..rpc import channels, event_loop
from . import cleanup, termination, threshold
from .service import SidecarService, serve
from .uplink import Uplink

_TICK_S = 1.0
_WORKING_TICK_S = 2.0
_LINGER_S = 2.0
_LAST_REPORT_S = 1.5
_STOP_S = 0.2


def live(folder: str, number: int, world_size: int, root: int) -> None:
    cleanup.hold(folder)
    identity = identify(number, world_size, os.environ.get(variables.JOB, ""), os.getuid())
    started = int(folder.rpartition("-")[2])
    rank = Rank(root, started, identity, Path(folder))
    service = SidecarService(rank.report)
    hello = Hello(
        identity=identity,
        root_pid=root,
        stall_after_s=threshold.of(os.environ),
        rendezvous=os.environ.get(variables.RENDEZVOUS, ""),
        elastic=os.environ.get("HOROVOD_ELASTIC") == "1",
    )
    ending = threading.Thread(target=termination.end_rank, args=[root, started])

    def on_notice(notice: ReportRequest) -> None:
        if notice.aborting and os.environ.get(variables.MAY_ABORT) and not ending.ident:
            ending.start()

    route = channels.route_to_controller(os.environ)
    uplink = Uplink(route, hello, service.GetReport, on_notice) if route else None
    server = event_loop.start(serve(service, folder)).result()
    cleanup.sweep(os.path.dirname(folder))
    _watch(rank, uplink, hello.stall_after_s)
    if uplink:
        uplink.close(rank.report(COUNTERS))
        uplink.wait_until_closed(_LAST_REPORT_S)
    if ending.ident:
        ending.join()  # the rank's workers may outlive it
    wait([event_loop.start(server.stop(None))], _STOP_S)


def _watch(rank: Rank, uplink: Uplink | None, stall_after_s: float) -> None:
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
        if uplink:
            uplink.identify(rank.identity)
        if uplink and (is_waiting or was_waiting):
            uplink.send(SidecarMessage(waiting_s=waiting_s if is_waiting else 0.0))
        was_waiting = is_waiting
        # A wait is noticed within two ticks, and most carry their own start time.
        period_s = _WORKING_TICK_S if rank.is_working else _TICK_S
        if rank.wait_for_end(min(period_s, stall_after_s / 8)):
            return
