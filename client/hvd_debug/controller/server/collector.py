"""The collector: one process on each other host, which speaks for that host's ranks to `run`.

The sidecars start it, and start another if it dies. They hold all the evidence, so none is lost.
"""

from __future__ import annotations

import logging
import math
import os
import shutil
import signal
import time
from collections.abc import Collection
from functools import partial

from hvd_debug_daemon.inrank import variables
from hvd_debug_daemon.rpc import channels
from hvd_debug_daemon.sidecar import cleanup
from hvd_debug_proto.service_pb2 import Depth
from hvd_debug_proto.snapshot_pb2 import Job, Snapshot

from ..poll import poll
from .host_link import sources_of
from .host_uplink import HostUplink
from .registry import RankRegistry
from .service import open_relay_port, serve

_log = logging.getLogger(__name__)

_STEP_S = 0.5
_FIRST_CALL_S = 10.0
_SEARCH_S = 8.0
_LINGER_S = 3.0
_LAST_REPORTS_S = 3.0


def collect(folder: str) -> None:
    """Returns once every rank that it speaks for has ended or cannot be read."""
    cleanup.hold(folder)
    registry, started_at = RankRegistry(os.environ.get(variables.JOB, "")), time.monotonic()
    leave_at: list[float] = []
    for number in (signal.SIGTERM, signal.SIGHUP):  # a scheduler signals the ranks too
        signal.signal(number, lambda *_: leave_at.append(time.monotonic() + _LINGER_S))

    def look(depth: Depth.ValueType, suspects: Collection[int] = ()) -> Snapshot:
        return poll(sources_of(registry.ranks()), Job(), depth, suspects)

    serving = serve(registry, look, folder)
    uplink = HostUplink(
        registry,
        channels.route_to_port(os.environ),
        lambda notice: registry.notify(notice, here_too=True),
        partial(open_relay_port, registry),
    )
    search_at, searched_for = started_at + _SEARCH_S, 0
    while not serving.done() and (now := time.monotonic()) < min(leave_at, default=math.inf):
        # Once for ranks that never get a sidecar, and again whenever one loses its sidecar.
        uncovered = sum(not rank.is_covered for rank in registry.own_connections())
        if now >= search_at or uncovered > searched_for:
            registry.adopt_local_ranks()
            search_at = math.inf if now >= search_at else search_at
        searched_for = uncovered
        registry.tick_direct_ranks()
        ranks = registry.connections()
        is_needed = any(rank.is_covered and not rank.has_ended for rank in ranks)
        if not is_needed and (ranks or now - started_at > _FIRST_CALL_S):
            break
        time.sleep(_STEP_S)
    _log.info("no rank is left to speak for")
    shutil.rmtree(folder, ignore_errors=True)
    uplink.close(_LAST_REPORTS_S)
