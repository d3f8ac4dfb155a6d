"""The sidecar's main loop: it starts with its rank, watches it, and ends with it."""

from __future__ import annotations

import logging
import math
import os
import signal
import threading
import time
from concurrent.futures import wait
from pathlib import Path

import grpc

from hvd_debug_proto.report_pb2 import Gap
from hvd_debug_proto.service_pb2 import COUNTERS, Hello, Pace, ReportRequest, SidecarMessage

from ..collect.naming import identify
from ..collect.rank import Rank
from ..inrank import headroom, variables
from ..rpc import event_loop
from . import cleanup, routes, termination, threshold
from .service import SidecarService, serve
from .uplink import Uplink

_log = logging.getLogger(__name__)

_LINGER_S = 2.0
_HEADROOM_PERIOD_S = 4.0
_LAST_REPORT_S = 1.5
_PACE_PERIOD_S = 5.0
_STOP_S = 0.2


def run(folder: str, number: int, world_size: int, root: int) -> bool:
    """Watches the rank. Returns True if we leave early, and the rank still needs its folder."""
    cleanup.hold(folder)
    identity = identify(number, world_size, os.environ.get(variables.JOB, ""), os.getuid())
    started = int(folder.rpartition("-")[2])
    rank = Rank(root, started, identity, Path(folder), event_loop.get())
    service = SidecarService(rank.report)
    hello = Hello(
        identity=identity,
        root_pid=root,
        stall_after_s=threshold.of(os.environ),
        rendezvous=os.environ.get(variables.RENDEZVOUS, ""),
        elastic=os.environ.get("HOROVOD_ELASTIC") == "1",
    )
    _log.info("watching rank %d, pid %d; threshold %g s", number, root, hello.stall_after_s)
    aborting = threading.Thread(target=termination.end_rank, args=[root, started])

    def on_notice(notice: ReportRequest) -> None:
        if notice.aborting and os.environ.get(variables.MAY_ABORT) and not aborting.ident:
            _log.info("the controller is aborting the job")
            aborting.start()

    route = routes.route_to_controller(os.environ)
    uplink = Uplink(route, hello, service.report, on_notice) if route else None
    server = _start_server(service, folder)
    cleanup.sweep(os.path.dirname(folder))
    shortage = _watch(rank, uplink, hello.stall_after_s)
    if shortage:
        _log.warning("leaving, to free our threads for the job: %s", shortage)
    if uplink:
        uplink.close(None if shortage else rank.report(COUNTERS))
        is_relayed = isinstance(route, routes.CollectorRoute)  # which may have to start first
        uplink.wait_until_closed(_LAST_REPORT_S * (4 if is_relayed else 1))
    if aborting.ident:
        aborting.join()  # the rank's workers may outlive it
    if server:
        wait([event_loop.start(server.stop(None))], _STOP_S)
    return bool(shortage)


def _start_server(service: SidecarService, folder: str) -> grpc.aio.Server | None:
    """A sidecar without a server still reports to `run`, and says in each report what failed."""
    try:
        return event_loop.start(serve(service, folder)).result()
    except RuntimeError as error:
        _log.error("cannot serve in %s: %s", folder, error)
        why = "it cannot open its Unix socket"
        remedy = f"Set {variables.RUNTIME_DIR} to a folder on a local file system."
        service.gaps.append(Gap(what="sidecar", why=why, remedy=remedy))
        return None


def _watch(rank: Rank, uplink: Uplink | None, stall_after_s: float) -> str:
    """Tells the controller of long waits until the rank ends, or a limit on threads comes near.

    Returns that limit, or "".
    """
    leave_at = math.inf

    def linger(*_: object) -> None:
        """Stays for the last report of the rank, which a scheduler signals too."""
        nonlocal leave_at
        leave_at = min(leave_at, time.monotonic() + _LINGER_S)

    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, linger)
    for number in (signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):  # meant for the training
        signal.signal(number, signal.SIG_IGN)

    was_waiting, check_at = False, 0.0
    told_pace, tell_at = Pace(), 0.0
    while (now := time.monotonic()) < leave_at:
        if now >= check_at:
            check_at = now + _HEADROOM_PERIOD_S
            if shortage := headroom.shortage():
                return shortage
        waiting_s = rank.tick(stall_after_s)
        is_waiting = waiting_s >= min(2.0, stall_after_s / 2)
        if is_waiting != was_waiting:
            _log.debug("the rank waits" if is_waiting else "the wait is over")
        if uplink:
            uplink.identify(rank.identity)
        if uplink and (is_waiting or was_waiting):
            uplink.send(SidecarMessage(waiting_s=waiting_s if is_waiting else 0.0))
        was_waiting = is_waiting
        if uplink and now >= tell_at and (pace := rank.pace()) != told_pace:
            uplink.send(SidecarMessage(pace=pace))
            told_pace, tell_at = pace, now + _PACE_PERIOD_S
        if rank.wait_for_end(rank.tick_period_s(stall_after_s)):
            _log.info("the rank has ended")
            break
    return ""
