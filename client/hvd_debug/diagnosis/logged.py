"""The verdict that a job's output alone supports."""

from __future__ import annotations

from hvd_debug_proto.output_pb2 import OutputEvidence

from ..verdict import Stall, Verdict


def diagnose_output(evidence: OutputEvidence) -> Verdict:
    stalls = [
        Stall(list(s.missing_ranks), list(s.operations), s.count, s.truncated)
        for s in evidence.stalls
    ]
    if stalls:
        return Verdict("hung", None, "Horovod warned of a stall", stalls=stalls)
    return Verdict("unknown", None, "the output shows neither a stall nor a failure")
