"""The ranks' recent operations and histories, in the Trace Event JSON that Perfetto opens."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from statistics import median
from typing import Any

from hvd_debug_proto import history
from hvd_debug_proto.report_pb2 import COLLECTIVE, Call, RankReport
from hvd_debug_proto.snapshot_pb2 import Snapshot

from ..verdict import Verdict
from ..wording import file_and_line
from .job_facts import causes_first

_MAX_RANKS = 256
_MAX_TRACKS = 16  # for the calls of one rank that overlap
_COUNTERS = {
    "operations_per_s": "Operations a second",
    "waiting": "Share of time waiting",
    "cpu_percent": "CPU, % of a core",
    "memory_gib": "Memory, GiB",
}
# The members leave these together. A root may leave a broadcast or a gather long before the rest.
_SYNCHRONISING = ("all", "barrier", "ddp backward")
_BY_COLLECTIVES = "aligned with rank {} by the ends of their collectives"
_BY_READING = "aligned by the moment at which it was read"

_Event = dict[str, Any]
_Span = tuple[float, float, str, dict[str, Any]]  # an operation's age, length, name and details


def trace(verdict: Verdict, snapshot: Snapshot) -> dict[str, Any]:
    """A process for each rank, those at fault first. Its name says how its clock was aligned."""
    reports = list(causes_first(verdict, snapshot).values())
    events: list[_Event] = []
    for order, (report, shift_s, how) in enumerate(_aligned(reports[:_MAX_RANKS])):
        rank, host = report.identity.rank, report.identity.host
        own = [
            {"ph": "M", "name": "process_name", "args": {"name": f"rank {rank} ({host}), {how}"}},
            {"ph": "M", "name": "process_sort_index", "args": {"sort_index": order}},
            *_slices(_spans(report, snapshot), rank, shift_s),
            *_counters(report, shift_s),
        ]
        events += ({"pid": rank + 1, **event} for event in own)  # Perfetto keeps 0 for the kernel
    start = min((event["ts"] for event in events if "ts" in event), default=0)
    for event in events:
        event["ts"] = event.get("ts", start) - start
    about = {"verdict": verdict.summary, "ranks_left_out": len(reports[_MAX_RANKS:])}
    return {"traceEvents": events, "displayTimeUnit": "ms", "metadata": about}


def _aligned(reports: list[RankReport]) -> Iterator[tuple[RankReport, float, str]]:
    """Each report, the seconds to add to its ages, and how those were found."""
    ends: dict[tuple[str, int], tuple[float, int]] = {}  # an aligned age, and whose it is
    for report in reports:
        own = {
            (call.group, call.sequence): call.age_s - call.took_s
            for call in report.recording.recent
            if call.kind == COLLECTIVE and call.sequence and not call.error
            if call.name.lower().startswith(_SYNCHRONISING) and call.arguments.device != "cuda"
        }
        shared = sorted(own.keys() & ends.keys())
        shift_s = median(ends[key][0] - own[key] for key in shared) if shared else 0.0
        yield report, shift_s, _BY_COLLECTIVES.format(ends[shared[0]][1]) if shared else _BY_READING
        for key, age_s in own.items():
            ends.setdefault(key, (age_s + shift_s, report.identity.rank))


def _slices(spans: Iterable[_Span], rank: int, shift_s: float) -> Iterator[_Event]:
    """Slices on one track must nest, so operations that overlap go on further tracks."""
    first = (1 << 21) + rank * _MAX_TRACKS  # unique in the trace, and unlike any pid
    free_at: dict[int, int] = {}
    for age_s, took_s, name, details in sorted(spans, key=lambda span: -span[0]):
        start, length = -round((age_s + shift_s) * 1e6), max(round(took_s * 1e6), 0)
        tid = next((tid for tid, at in free_at.items() if at <= start), first + len(free_at))
        if tid < first + _MAX_TRACKS:
            free_at[tid] = start + length
            yield {"ph": "X", "tid": tid, "name": name, "ts": start, "dur": length, "args": details}
    for tid in free_at:
        yield {"ph": "M", "tid": tid, "name": "thread_name", "args": {"name": "Operations"}}


def _spans(report: RankReport, snapshot: Snapshot) -> Iterator[_Span]:
    """An open operation lasts up to the end."""
    sources = {"recorder": report.recording, "Flight Recorder": report.flight_recorder}
    for source, recording in sources.items():
        for call in recording.recent:
            yield call.age_s, call.took_s, call.name, _details(call, source)
        for call in recording.open:
            yield call.age_s, call.age_s, f"{call.name} (open)", _details(call, source)
    queues = snapshot.parts.names
    for one in report.horovod.process_sets:
        if one.pending in queues and (names := queues[one.pending].names):
            age_s = max(one.unchanged_s, *one.pending_s, 0.0)
            yield age_s, age_s, f"{names[0]} (open)", {"pending": len(names), "process set": one.id}


def _details(call: Call, source: str) -> dict[str, Any]:
    details = {
        "source": source,
        "line": file_and_line(call.site),
        "number": call.sequence,
        "shape": call.arguments.shape,
        "peer": str(call.peer) if call.HasField("peer") else "",
        "error": call.error,
    }
    return {name: value for name, value in details.items() if value}


def _counters(report: RankReport, shift_s: float) -> Iterator[_Event]:
    seconds = history.series(report.history, "seconds")
    for name, title in _COUNTERS.items():
        age_s = report.history.age_s + sum(seconds) + shift_s
        for length_s, value in zip(seconds, history.series(report.history, name)):
            if not math.isnan(value):
                reading = {"value": round(value, 3)}
                yield {"ph": "C", "name": title, "ts": -round(age_s * 1e6), "args": reading}
            age_s -= length_s
