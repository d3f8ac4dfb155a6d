"""The sidecar's gRPC service, on a Unix socket in the rank's private folder."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import grpc

from hvd_debug_proto import parts, service_pb2_grpc
from hvd_debug_proto.report_pb2 import RankReport
from hvd_debug_proto.service_pb2 import Depth, ReportRequest

from ..rpc import channels

MAX_REQUEST_BYTES = 1 << 20
MAX_REQUESTS_PER_S = 20
_MAX_CALLERS = 16


class SidecarService(service_pb2_grpc.SidecarServicer):
    def __init__(self, report: Callable[[Depth.ValueType], RankReport]) -> None:
        self._report = report
        self._lock = threading.Lock()
        self._next_turn = 0.0

    def GetReport(self, request: ReportRequest, context: object = None) -> RankReport:
        self._await_turn()
        report = self._report(request.depth)
        parts.leave_out(report.parts, request.known_parts)
        return report

    def _await_turn(self) -> None:
        """A caller in a loop must not take a core from the job."""
        with self._lock:
            now = time.monotonic()
            turn = max(now, self._next_turn)
            self._next_turn = turn + 1 / MAX_REQUESTS_PER_S
        time.sleep(turn - now)


async def serve(service: SidecarService, folder: str) -> grpc.aio.Server:
    server = grpc.aio.server(
        ThreadPoolExecutor(_MAX_CALLERS),
        options=[("grpc.max_receive_message_length", MAX_REQUEST_BYTES)],
        maximum_concurrent_rpcs=_MAX_CALLERS,
    )
    service_pb2_grpc.add_SidecarServicer_to_server(service, server)
    server.add_insecure_port(channels.socket_in(folder))
    await server.start()
    return server
