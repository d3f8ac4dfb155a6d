"""Adds to the snapshot of a hung job the values of a few ranks on each side of the hang."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from hvd_debug_proto.service_pb2 import BARE_STACKS, BRANCHES, NUMBERS, STACKS, TEXTS, Depth
from hvd_debug_proto.snapshot_pb2 import Snapshot

from ..diagnosis.kinds import KINDS
from ..verdict import Verdict
from .connect import SnapshotSource

DEPTHS = {"numbers": NUMBERS, "all": TEXTS, "none": BRANCHES}  # by the choice of --values
_WITHOUT_VALUES = {STACKS: BARE_STACKS, NUMBERS: BRANCHES, TEXTS: BRANCHES}
_PER_SIDE = 3
_LIMIT = 24  # ranks in all


def allowed_depth(depth: Depth.ValueType, choice: str) -> Depth.ValueType:
    return _WITHOUT_VALUES.get(depth, depth) if choice == "none" else depth


def limited(source: SnapshotSource, choice: str) -> SnapshotSource:
    """A source that reads no more than this choice of --values allows."""

    def look(depth: Depth.ValueType, suspects: Collection[int] = ()) -> Snapshot:
        return source(allowed_depth(depth, choice), suspects)

    return look


def add_values(snapshot: Snapshot, verdict: Verdict, source: SnapshotSource, choice: str) -> None:
    if verdict.status != "hung" or not (ranks := ranks_to_read(verdict)):
        return
    read = {report.identity.rank: report.values for report in source(DEPTHS[choice], ranks).reports}
    for report in snapshot.reports:
        report.values.extend(read.get(report.identity.rank, ()))


def ranks_to_read(verdict: Verdict) -> list[int]:
    sides: list[Sequence[int]] = []
    for finding in verdict.findings:
        sides += [side.ranks for side in finding.sides]
        if KINDS[finding.kind].is_late:
            sides += [finding.ranks, finding.waiting_ranks]
    # Spread over the side, since neighbours are alike in more than what matters.
    chosen = (rank for side in sides for rank in side[:: -(-len(side) // _PER_SIDE) or 1])
    return list(dict.fromkeys(chosen))[:_LIMIT]
