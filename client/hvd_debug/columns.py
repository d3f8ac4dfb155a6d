"""Each field of a snapshot with its distinct values, so that alike ranks are looked at once.

Visiting every message of a large job from Python would take many seconds, so protobuf's parser
does it: encoded messages that are joined parse as one, in which a repeated field has the values
of them all.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cache
from itertools import chain, repeat
from typing import Any, NamedTuple

from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from hvd_debug_proto.snapshot_pb2 import Snapshot

# Lists whose items mean something only together.
_READ_WHOLE = ("command", "context", "traceback")
_BATCH = 512  # reports, so that a large snapshot is never held twice


class Column(NamedTuple):
    """A value is a string or a number, a tuple for _READ_WHOLE, or a pair from a map of strings."""

    path: tuple[Any, ...]  # the descriptors of the fields that lead to it, and its own
    values: dict[Any, None]  # in the order in which they occur

    @property
    def name(self) -> str:
        return str(self.path[-1].name)

    @property
    def is_map(self) -> bool:
        return bool(self.path[-1].message_type)

    def rewrite(self, snapshot: Snapshot, changes: Mapping[Any, Any]) -> None:
        """Replaces each value that is a key of `changes`."""
        if not (changes := {old: new for old, new in changes.items() if new != old}):
            return
        name, keys = self.name, {old[0] for old in changes if self.is_map}
        for message in _holders(snapshot, self.path):
            cell = getattr(message, name)
            if isinstance(cell, str):
                if cell in changes:
                    setattr(message, name, changes[cell])
            elif self.is_map:
                for key in keys if len(keys) < len(cell) else list(cell):
                    if new := changes.get((key, cell.get(key))):
                        del cell[key]
                        cell[new[0]] = new[1]
            elif name in _READ_WHOLE:
                if new := changes.get(tuple(cell[:])):
                    cell[:] = new
            elif not changes.keys().isdisjoint(cell):
                cell[:] = [changes.get(text, text) for text in cell]


def columns(snapshot: Snapshot, *types: int) -> list[Column]:
    """The fields of these types that are set anywhere, in the order of the schema."""
    found: dict[tuple[Any, ...], dict[Any, None]] = {}

    def read(path: tuple[Any, ...], schema: Any, encoded: Collection[bytes]) -> None:
        for twin, cells in _joined(schema, types).FromString(b"".join(encoded)).ListFields():
            field = schema.fields_by_name[twin.name]
            inner, values = field.message_type, cells[:]
            if is_map(inner) and inner.fields_by_name["value"].type == Field.TYPE_STRING:
                entries: Any = map(GetMessageClass(inner).FromString, set(values))
                values = sorted((entry.key, entry.value) for entry in entries)
            elif inner:
                read((*path, field), inner, dict.fromkeys(values))
                continue
            elif field.name in _READ_WHOLE:
                messages = map(GetMessageClass(schema).FromString, encoded)
                values = filter(None, (tuple(getattr(one, field.name)[:]) for one in messages))
            found.setdefault((*path, field), {}).update(dict.fromkeys(values))

    read(
        (),
        Snapshot.DESCRIPTOR,
        [without(snapshot, "reports").SerializeToString(deterministic=True)],
    )
    reports = Snapshot.DESCRIPTOR.fields_by_name["reports"]
    for start in range(0, len(snapshot.reports), _BATCH):
        batch = [one.SerializeToString() for one in snapshot.reports[start : start + _BATCH]]
        read((reports,), reports.message_type, batch)
    in_order = sorted(found, key=lambda path: [field.index for field in path])
    return [Column(path, found[path]) for path in in_order]


def without(snapshot: Snapshot, *names: str) -> Snapshot:
    """A copy that lacks these fields, and costs nothing for them."""
    return Snapshot(**{f.name: value for f, value in snapshot.ListFields() if f.name not in names})


def is_map(schema: Any) -> bool:
    """Whether this is the type of a map's entries."""
    return bool(schema and schema.GetOptions().map_entry)


@cache
def _joined(schema: Any, types: tuple[int, ...]) -> Any:
    """A twin of a type of message, in which each field is repeated and messages stay encoded."""
    file = FileDescriptorProto(name="joined.proto", syntax="proto3")
    twins = file.message_type.add(name="Joined").field
    for field in schema.fields:
        if field.message_type or field.type in types:
            kind = Field.TYPE_BYTES if field.message_type else field.type
            twins.add(name=field.name, number=field.number, type=kind, label="LABEL_REPEATED")
    pool = DescriptorPool()
    pool.Add(file)
    return GetMessageClass(pool.FindMessageTypeByName("Joined"))


def _holders(snapshot: Snapshot, path: tuple[Any, ...]) -> Iterator[Any]:
    """The messages that have the path's last field."""

    def within(message: Message, name: str) -> Iterable[Any]:
        cell = getattr(message, name)
        if isinstance(cell, Message):
            return [cell]
        return cell.values() if isinstance(cell, Mapping) else cell

    messages: Iterator[Any] = iter([snapshot])
    for field in path[:-1]:
        if not is_map(field.containing_type):  # Python shows a map's values without their entries
            messages = chain.from_iterable(map(within, messages, repeat(field.name)))
    return messages
