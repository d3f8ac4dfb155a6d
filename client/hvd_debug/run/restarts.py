"""Finds why a job's first attempt failed, once its launcher has started the ranks again.

`torchrun --max-restarts` replaces every rank, and the later attempts often fail for another reason.
"""

from __future__ import annotations

import os

from hvd_debug_proto.service_pb2 import STACKS
from hvd_debug_proto.snapshot_pb2 import Job

from ..api import SNAPSHOT_STALL_AFTER_S, Diagnosis
from ..controller.poll import poll
from ..hosts.registry import RankRegistry, is_elastic, world_size

_MAX_RESTARTS = "TORCHELASTIC_MAX_RESTARTS"


def first_failure(registry: RankRegistry, has_succeeded: bool) -> str | None:
    """Redacted, and empty if nothing failed. None until a later attempt has replaced every rank.

    A short second attempt may succeed before any of its sidecars has called.
    """
    everyone = registry.everyone()
    # A sidecar of the second attempt may call before one of the first, so order alone is no guide.
    ranks = list({one.number: one for one in reversed(everyone) if one.is_lost}.values())
    numbers = {one.number for one in everyone}
    has_seen_another = len(numbers) < len(everyone)
    has_ended = ranks and len(ranks) >= max(len(numbers), world_size(ranks))
    if not (has_ended and (has_succeeded or has_seen_another)) or is_elastic(everyone):
        return None
    snapshot = poll(registry.sources(ranks), Job(), STACKS)
    endings = (report.ending for report in snapshot.reports)
    if not any(ending.exception or ending.exit_code or ending.signal for ending in endings):
        return ""  # a healthy job's end does not wait for a diagnosis
    # If no other attempt was seen, there may have been none: Ray kills a healthy job's workers.
    settings = [table.values for table in snapshot.parts.variables.values()]
    settings += [report.launcher_variables for report in snapshot.reports]
    if not (has_seen_another or any(one.get(_MAX_RESTARTS, "0") != "0" for one in settings)):
        return ""
    snapshot.stall_after_s = SNAPSHOT_STALL_AFTER_S
    for finding in Diagnosis(snapshot).verdict.findings:
        if finding.kind == "crashed":
            at = finding.location
            return finding.summary + (f" ({os.path.basename(at.file)}:{at.line})" if at else "")
    return ""
