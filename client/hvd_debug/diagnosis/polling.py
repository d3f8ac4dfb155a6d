"""Recognises the requests that a rank keeps testing, as with `MPI_Test`."""

from __future__ import annotations

from hvd_debug_proto.report_pb2 import Call, RankReport

from .evidence import Evidence

_POLLING_S = 10.0  # a request that has not been tested for this long is no longer polled


def is_being_tested(call: Call) -> bool:
    return call.HasField("polled_s") and call.polled_s < _POLLING_S and not call.blocking


def may_be_polling(evidence: Evidence, report: RankReport) -> bool:
    """Whether the main thread keeps testing a request and sleeping, so that it may be waiting."""
    is_asleep = all(thread.state != "R" for thread in report.process.threads[:1])
    return is_asleep and any(
        is_being_tested(call) and not call.thread and call.polled_s < evidence.threshold_s / 2
        for call in report.recording.open
    )
