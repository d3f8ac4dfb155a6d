"""Records why a rank, or a whole host, gave no report."""

from __future__ import annotations

from hvd_debug_proto.report_pb2 import Gap
from hvd_debug_proto.snapshot_pb2 import Absence, Snapshot


def absent(cause: Absence.Cause.ValueType, why: str, remedy: str, host: str = "") -> Absence:
    return Absence(cause=cause, host=host, gap=Gap(what="report", why=why, remedy=remedy))


ENDED = absent(Absence.GONE, "the process has ended", "Look at the job's output.")


def add_missing_ranks(snapshot: Snapshot, reason: Absence) -> None:
    """Gives `reason` for every rank that the snapshot does not mention yet."""
    # An elastic job's size is what its ranks say now.
    sizes = [report.identity.world_size for report in snapshot.reports if not report.ending.gone]
    snapshot.job.world_size = max(sizes, default=0) or snapshot.job.world_size
    known = {r.identity.rank for r in snapshot.reports} | {a.rank for a in snapshot.absences}
    for rank in range(snapshot.job.world_size):
        if rank not in known:
            snapshot.absences.add(rank=rank).MergeFrom(reason)
