"""Tells whether a live rank's error is its own, or comes from another rank or the network."""

from __future__ import annotations

from hvd_debug_proto.frames import below_own_code
from hvd_debug_proto.output_pb2 import Error
from hvd_debug_proto.report_pb2 import RankReport

from .error_kinds import NETWORK, VICTIMS, classify


def is_victims_error(report: RankReport) -> bool:
    """Whether it timed out in communication, or lost its connection to a peer."""
    return error_kind(report) in (*VICTIMS, *NETWORK)


def error_kind(report: RankReport) -> Error.Kind.ValueType:
    """Classify its exception, or its last call's error, which the job may have caught."""
    if not report.HasField("ending"):
        return Error.OWN
    ending = report.ending
    files = [frame.file for frame in below_own_code(ending.frames)]
    raised = classify(f"{ending.exception}: {ending.message}", files)
    last = min(report.recording.recent, key=lambda call: call.age_s - call.took_s, default=None)
    if last and last.error and raised not in VICTIMS:
        caught = classify(last.error, [last.library.replace(".", "/")])
        if caught in (*VICTIMS, *NETWORK):
            return caught
    return raised
