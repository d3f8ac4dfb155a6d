"""The bundle's own JSON writer and reader, against protobuf's."""

import json
import re

from google.protobuf.json_format import MessageToDict, Parse
from hypothesis import given, settings
from hypothesis import strategies as st

from hvd_debug.bundle.json_form import from_json, to_json
from hvd_debug_proto.snapshot_pb2 import Snapshot


def fill(message, chance):
    """Sets most fields of every message in the schema, so that a new type of field is met."""
    for field in message.DESCRIPTOR.fields:
        cell = getattr(message, field.name)
        if chance.random() < 0.1:
            continue
        if hasattr(cell, "items"):
            key, kind = (field.message_type.fields_by_name[name] for name in ("key", "value"))
            if kind.message_type:
                fill(cell[value_of(key, chance)], chance)
            else:
                cell[value_of(key, chance)] = value_of(kind, chance)
        elif field.message_type:
            fill(cell.add() if hasattr(cell, "add") else cell, chance)
        elif hasattr(cell, "extend"):
            cell.extend(value_of(field, chance) for _ in range(2))
        else:
            setattr(message, field.name, value_of(field, chance))
    return message


def value_of(field, chance):
    if field.enum_type:
        return chance.choice(field.enum_type.values).number
    values = {
        field.TYPE_STRING: ["", 'a "b"\\\n\x1b', "层😀"],
        field.TYPE_BYTES: [b"", b"\xff\xfe\0"],
        field.TYPE_BOOL: [False, True],
        field.TYPE_DOUBLE: [0.0, 1 / 3, 1e-30, float("inf")],
        field.TYPE_FLOAT: [0.0, 6.21, 0.5, float("-inf")],
    }
    return chance.choice(values.get(field.type, [0, 7, 2**31 - 1]))


@settings(max_examples=30)
@given(st.randoms(use_true_random=True))
def test_it_writes_what_protobuf_does(chance):
    snapshot = fill(Snapshot(), chance)
    assert json.loads(to_json(snapshot)) == MessageToDict(
        snapshot, preserving_proto_field_name=True
    )


@settings(max_examples=30)
@given(st.randoms(use_true_random=True))
def test_it_reads_what_protobuf_does(chance):
    text = re.sub('"-?Infinity"', "2.5", to_json(fill(Snapshot(), chance)))
    assert from_json(text.encode(), Snapshot) == Parse(text, Snapshot())


@given(st.floats(width=32, min_value=-(2.0**100), max_value=2.0**100))
def test_no_float_loses_a_bit(value):
    snapshot = Snapshot(reports=[{"profile": {"waiting": [value]}}])
    read = Parse(to_json(snapshot), Snapshot())
    assert read.reports[0].profile.waiting == [value]
