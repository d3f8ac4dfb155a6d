"""Tells the errors that a rank suffers from another rank's absence from those of its own."""

from __future__ import annotations

import re

from hvd_debug_proto.frames import below_own_code
from hvd_debug_proto.report_pb2 import RankReport

_TIMED_OUT = re.compile(r"timed? ?out|deadline.?exceeded|failed to pass monitoredBarrier", re.I)
_PEER_LEFT = re.compile(
    r"connection (was likely )?(closed|reset|refused)|broken pipe|has been shut down|socket closed"
    r"|remote process exited|process fail|failed to (recv|connect)|connectFullMesh|unavailable"
    r"|communicator was aborted|collective ops is aborted",
    re.I,
)
# A download or a DataLoader can time out too, and that is the rank's own failure.
_NAMES_A_LIBRARY = re.compile(
    r"gloo|nccl|c10d|horovod|\bMPI|socket timeout|wait timeout|^Dist\w+Error|/job:|coordination",
    re.I,
)
_IN_A_LIBRARY = re.compile(
    r"-packages/(torch/distributed|horovod|mpi4py|tensorflow/python/distribute|jax/_src/distributed)"
)


def is_victims_error(report: RankReport) -> bool:
    """It timed out in communication, or lost its connection to a peer."""
    text = _error_text(report)
    return bool(_TIMED_OUT.search(text) or _PEER_LEFT.search(text)) and _in_communication(report)


def has_timed_out(report: RankReport) -> bool:
    return bool(_TIMED_OUT.search(_error_text(report))) and _in_communication(report)


def _error_text(report: RankReport) -> str:
    """A job may catch the library's error, and then raise its own or just exit."""
    last_call = min(
        report.recording.recent, key=lambda call: call.age_s - call.took_s, default=None
    )
    ending = report.ending
    return f"{ending.exception} {ending.message} {last_call.error if last_call else ''}"


def _in_communication(report: RankReport) -> bool:
    return bool(_NAMES_A_LIBRARY.search(_error_text(report))) or any(
        _IN_A_LIBRARY.search(frame.file) for frame in below_own_code(report.ending.frames)
    )
