"""Validates the rank numbers, ages and keys that the diagnosis uses without checking them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from operator import attrgetter
from typing import Any

from google.protobuf.message import Message

from hvd_debug_proto.report_pb2 import Parts
from hvd_debug_proto.snapshot_pb2 import Snapshot

from ..ranks import MAX_RANKS
from .layout import MAX_RANK_BITS

_LARGEST_MEASURE = 1e12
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
_MAPS_BY_RANK = {"Group.sent", "Group.received"}


class InvalidData(Exception):
    """A bundle or a report is refused. The message is a clause that says why."""


def check(snapshot: Snapshot) -> None:
    check_fields(snapshot, snapshot.parts)
    groups = [members.ranks for members in snapshot.parts.members.values()]
    ranks = [report.identity.rank for report in snapshot.reports]
    if sum(ranks) + sum(max(group, default=0) for group in groups) > MAX_RANK_BITS:
        raise InvalidData("it has too many ranks and groups")


def check_fields(message: Message, parts: Parts) -> None:
    _check_fields([message], lambda table, key: key in getattr(parts, table))


def _check_fields(messages: list[Any], has_part: Callable[[str, str], bool]) -> None:
    """Check each field by its name and type, so that fields added later are checked too."""
    if not messages:
        return
    schema = messages[0].DESCRIPTOR
    is_one = len(messages) == 1  # then the unset fields, which are valid, can be skipped
    for field in [field for field, _ in messages[0].ListFields()] if is_one else schema.fields:
        name = f"{schema.name}.{field.name}"
        if field.type == field.TYPE_MESSAGE:
            inner = list(_values(messages, field.name))
            if inner and isinstance(inner[0], Message):
                _check_fields(inner, has_part)
            elif inner and name in _MAPS_BY_RANK:
                _check_ranks(name, {r for each in messages for r in getattr(each, field.name)})
        elif field.type in (field.TYPE_DOUBLE, field.TYPE_FLOAT):
            if not all(abs(value) < _LARGEST_MEASURE for value in _values(messages, field.name)):
                raise InvalidData(f"{name} is not a finite number of a likely size")
        elif name in _KEYS:
            keys = set(_values(messages, field.name)) - {""}
            if not all(has_part(_KEYS[name], key) for key in keys):
                raise InvalidData(f"{name} refers to a part that is missing")
        elif field.type == field.TYPE_INT32 and _counts_ranks(field.name):
            _check_ranks(name, set(_values(messages, field.name)))


def _check_ranks(field: str, ranks: set[int]) -> None:
    if ranks and not 0 <= min(ranks) <= max(ranks) < MAX_RANKS:
        raise InvalidData(f"{field} is not between 0 and {MAX_RANKS - 1:,}")


def _counts_ranks(field: str) -> bool:
    return field.endswith(("rank", "ranks")) or field in ("world_size", "peer")


def _values(messages: list[Any], name: str) -> Iterable[Any]:
    sample = getattr(messages[0], name)
    cells = map(attrgetter(name), messages)
    if isinstance(sample, Message):
        return (getattr(message, name) for message in messages if message.HasField(name))
    if isinstance(sample, Mapping):
        return chain.from_iterable(cell.values() for cell in cells)
    return cells if isinstance(sample, (str, bytes, int, float)) else chain.from_iterable(cells)
