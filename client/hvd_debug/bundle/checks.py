"""Validates the rank numbers, ages and keys that the diagnosis uses without checking them."""

from __future__ import annotations

from google.protobuf.descriptor import FieldDescriptor as Field

from hvd_debug_proto.snapshot_pb2 import Snapshot

from ..columns import columns, is_map
from ..ranks import MAX_RANKS
from .layout import MAX_RANK_BITS

_MEASURES, _LARGEST_MEASURE = (Field.TYPE_DOUBLE, Field.TYPE_FLOAT), 1e12
_RANK_NUMBERS = ("rank", "ranks", ".world_size", ".peer", "Group.sent", "Group.received")
# The table of Parts that each key field refers to.
_KEYS = {
    "RankReport.environment": "variables",
    "RankReport.versions": "variables",
    "RankReport.scripts": "variables",
    "NativeThread.stack": "stacks",
    "Thread.stack": "stacks",
    "ProcessSet.members": "members",
    "ProcessSet.pending": "names",
    "Negotiation.ready": "members",
    "Submission.ranks": "members",
    "Group.members": "members",
}


class InvalidData(Exception):
    """A bundle or a report is refused. The message is a clause that says why."""


def check(snapshot: Snapshot) -> None:
    """Checks each field by its name and type, so that fields added later are checked too."""
    for column in columns(snapshot, Field.TYPE_STRING, Field.TYPE_INT32, *_MEASURES):
        field, values = column.path[-1], column.values
        named = column.path[-2] if is_map(field.containing_type) else field
        name = f"{named.containing_type.name}.{named.name}"
        if field.type in _MEASURES and not all(abs(one) < _LARGEST_MEASURE for one in values):
            raise InvalidData(f"{name} is not a finite number of a likely size")
        if name in _KEYS and not all(key in getattr(snapshot.parts, _KEYS[name]) for key in values):
            raise InvalidData(f"{name} refers to a part that is missing")
        counts_ranks = field.type == Field.TYPE_INT32 and name.endswith(_RANK_NUMBERS)
        if counts_ranks and not 0 <= min(values) <= max(values) < MAX_RANKS:
            raise InvalidData(f"{name} is not between 0 and {MAX_RANKS - 1:,}")
    groups = [members.ranks for members in snapshot.parts.members.values()]
    ranks = [report.identity.rank for report in snapshot.reports]
    if sum(ranks) + sum(max(group, default=0) for group in groups) > MAX_RANK_BITS:
        raise InvalidData("it has too many ranks and groups")
