"""The sidecar's main loop: it starts with its rank, watches it, and ends with it."""

from __future__ import annotations

import asyncio
import logging
import math
import os
import signal
import threading
import time
from concurrent.futures import wait
from pathlib import Path

import grpc

from hvd_debug_proto import parts, service_pb2_grpc
from hvd_debug_proto.agent_pb2 import Notice
from hvd_debug_proto.report_pb2 import Gap, RankReport
from hvd_debug_proto.service_pb2 import ReportRequest

from ..background import in_background
from ..collect.naming import identify
from ..collect.rank import Rank
from ..inrank import headroom, runtime_dir, variables
from ..rpc import channels, event_loop
from ..rpc.stream import LastingStream
from . import cleanup, routes, termination
from .watch import RankSpeaker

_log = logging.getLogger(__name__)

_LINGER_S = 2.0
_HEADROOM_PERIOD_S = 4.0
_LAST_REPORT_S = 1.5
_STOP_S = 0.2
_MAX_REQUEST_BYTES = 1 << 20
_MAX_CALLERS = 16


def run(folder: str, number: int, world_size: int, root: int) -> bool:
    """Watches the rank. Returns True if we leave early, and the rank still needs its folder."""
    cleanup.hold(folder)
    identity = identify(number, world_size, os.environ.get(variables.JOB, ""), os.getuid())
    _, started = runtime_dir.process_of(folder)
    rank = Rank(root, started, identity, Path(folder), event_loop.get())
    aborting = threading.Thread(target=termination.end_rank, args=[root, started])

    def on_notice(notice: Notice) -> None:
        if notice.aborting and os.environ.get(variables.MAY_ABORT) and not aborting.ident:
            _log.info("the controller is aborting the job")
            aborting.start()

    speaker = RankSpeaker(rank, started, os.environ, on_notice)
    _log.info("watching rank %d, pid %d; threshold %g s", number, root, speaker.stall_after_s)
    route = routes.route_to_controller(os.environ)
    stream = LastingStream(speaker, route) if route else None
    server = event_loop.start(_serve(speaker, folder)).result()
    cleanup.sweep(os.path.dirname(folder))
    shortage = _watch(speaker)
    if shortage:
        _log.warning("leaving, to free our threads for the job: %s", shortage)
    if stream:
        if not shortage:
            speaker.take_last_report()
        is_relayed = isinstance(route, routes.CollectorRoute)  # which may have to start first
        stream.close(_LAST_REPORT_S * (4 if is_relayed else 1))
    if aborting.ident:
        aborting.join()  # the rank's workers may outlive it
    if server:
        wait([event_loop.start(server.stop(None))], _STOP_S)
    return bool(shortage)


class _Service(service_pb2_grpc.SidecarServicer):
    def __init__(self, speaker: RankSpeaker) -> None:
        self._report, self._one_caller = speaker.report, asyncio.Lock()

    async def GetReport(self, request: ReportRequest, context: object) -> RankReport:
        """Serves one caller at a time, so that all of them together take one passing thread."""
        async with self._one_caller:
            report = await asyncio.wrap_future(in_background(lambda: self._report(request.depth)))
        parts.leave_out(report.parts, request.known_parts)
        return report


async def _serve(speaker: RankSpeaker, folder: str) -> grpc.aio.Server | None:
    """A sidecar without a server still reports to `run`, and says in each report what failed."""
    options = [("grpc.max_receive_message_length", _MAX_REQUEST_BYTES)]
    server = grpc.aio.server(options=options, maximum_concurrent_rpcs=_MAX_CALLERS)
    service_pb2_grpc.add_SidecarServicer_to_server(_Service(speaker), server)
    try:
        server.add_insecure_port(channels.socket_in(folder))
    except RuntimeError as error:
        _log.error("cannot serve in %s: %s", folder, error)
        why = "it cannot open its Unix socket"
        remedy = f"Set {variables.RUNTIME_DIR} to a folder on a local file system."
        speaker.gaps.append(Gap(what="sidecar", why=why, remedy=remedy))
        return None
    await server.start()
    return server


def _watch(speaker: RankSpeaker) -> str:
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

    check_at = 0.0
    while (now := time.monotonic()) < leave_at:
        if now >= check_at:
            check_at = now + _HEADROOM_PERIOD_S
            if shortage := headroom.shortage():
                return shortage
        if not speaker.watch():
            _log.info("the rank has ended")
            break
    return ""
