"""Takes a snapshot of a whole job, in which every rank has a report or a reason for its absence."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from datetime import datetime, timezone

from hvd_debug_proto.agent_pb2 import AgentRequest
from hvd_debug_proto.service_pb2 import Depth, SnapshotRequest
from hvd_debug_proto.snapshot_pb2 import Absence, Job, Snapshot

from ..hosts.gather import gather
from ..hosts.sources import Source
from . import absences, elastic


def poll(
    sources: Sequence[Source],
    job: Job,
    depth: Depth.ValueType,
    suspects: Collection[int] = (),
    *,
    missing: Absence = absences.ON_ANOTHER_HOST,
) -> Snapshot:
    """`missing` is the reason given for a rank that has no source."""
    taken_at = datetime.now(timezone.utc).isoformat(timespec="seconds")
    snapshot = gather(sources, AgentRequest(look=SnapshotRequest(depth=depth, suspects=suspects)))
    snapshot.job.CopyFrom(job)
    snapshot.taken_at = taken_at
    # An elastic job's size is what its ranks say now.
    sizes = [report.identity.world_size for report in snapshot.reports if not report.ending.gone]
    snapshot.job.world_size = max(sizes, default=0) or snapshot.job.world_size
    known = {r.identity.rank for r in snapshot.reports} | {a.rank for a in snapshot.absences}
    for rank in range(snapshot.job.world_size):
        if rank not in known:
            snapshot.absences.add(rank=rank).MergeFrom(missing)
    elastic.settle(snapshot)
    return snapshot
