"""Serves a job's state to Prometheus, and /healthz to a liveness probe."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socket import AF_INET, AF_INET6
from typing import TYPE_CHECKING

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from hvd_debug_daemon.background import in_background

if TYPE_CHECKING:
    from .job_watch import JobWatch

_TEXT = "text/plain; version=0.0.4; charset=utf-8"
_PATIENCE_S = 10  # with a caller that sends nothing


def of_job(watch: JobWatch) -> Iterator[Metric]:
    """The series are the same for a job of any size."""
    job, status, slow = watch.job, watch.job.status, watch.stragglers
    state = "hung" if watch.watchdog.is_hung else "progressing" if status.is_working else "unknown"
    states = {name: name == state for name in ("unknown", "progressing", "hung")}
    trends = {kind: any(one.kind == kind for one in slow.trends) for kind in ("slowdown", "memory")}
    yield _labelled("job_info", "The job's id, for --job.", "id", {job.description.id: 1})
    yield _labelled("state", "1 for the job's state.", "state", states)
    yield _labelled("trend", "1 while the job has this trend.", "kind", trends)
    yield CounterMetricFamily(
        "hvd_debug_operations", "Operations completed, summed over the ranks.", status.operations
    )
    parts = GaugeMetricFamily(
        "hvd_debug_step_time_ratio",
        "Where the time goes, for each set of alike ranks. Set 0 waits least.",
        labels=["set", "part"],
    )
    for index, alike in enumerate(slow.step_times):
        for part, share in alike.parts().items():
            parts.add_metric([str(index), part], share)
    yield parts
    at_fault = [rank for one in slow.stragglers if one.kind != "turns" for rank in one.ranks]
    gauges = {
        "ranks": ("Ranks that are being watched.", job.rank_count),
        "oldest_wait_seconds": ("The age of the oldest wait; 0 below 2 s.", status.waiting_s),
        "stragglers": ("Ranks that are stragglers.", len(set(at_fault))),
        "straggler_rank": ("The costliest straggler, or -1.", at_fault[0] if at_fault else -1),
        "straggler_lost_ratio": (
            "The share of the job's time that the costliest straggler takes.",
            next((one.lost_fraction for one in slow.stragglers), 0),
        ),
    }
    for name, (description, value) in gauges.items():
        yield GaugeMetricFamily(f"hvd_debug_{name}", description, value)


def _labelled(name: str, description: str, label: str, values: Mapping[str, float]) -> Metric:
    gauge = GaugeMetricFamily(f"hvd_debug_{name}", description, labels=[label])
    for key, value in values.items():
        gauge.add_metric([key], value)
    return gauge


def serve(
    address: tuple[str, int],
    collect: Callable[[], Iterable[Metric]],
    is_unhealthy: Callable[[], bool],
) -> None:
    """Neither function may reach a rank, since anyone may call. Raises OSError or UnicodeError."""

    class Metrics(Collector):
        def collect(self) -> Iterable[Metric]:
            return collect()

    class Handler(BaseHTTPRequestHandler):
        timeout = _PATIENCE_S

        def do_GET(self) -> None:
            if self.path.partition("?")[0] != "/healthz":
                self._answer(HTTPStatus.OK, generate_latest(Metrics()))
            elif is_unhealthy():
                self._answer(HTTPStatus.SERVICE_UNAVAILABLE, b"hung\n")
            else:
                self._answer(HTTPStatus.OK, b"ok\n")

        def _answer(self, status: HTTPStatus, body: bytes) -> None:
            self.send_response(status)
            self.send_header("Content-Type", _TEXT)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object, **__: object) -> None:
            """Standard error is the job's."""

    class Server(ThreadingHTTPServer):
        address_family = AF_INET6 if ":" in address[0] else AF_INET

        def handle_error(self, *_: object) -> None:
            """A caller that hangs up is no news."""

    in_background(Server(address, Handler).serve_forever)
