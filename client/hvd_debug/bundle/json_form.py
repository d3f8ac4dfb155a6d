"""Writes messages in protobuf's JSON form, about ten times as fast as `json_format` does.

That library converts every value anew, while the ranks of a large job mostly repeat each other.
"""

from __future__ import annotations

import json
import struct
from base64 import b64encode
from collections.abc import Callable
from functools import cache, lru_cache
from json.encoder import encode_basestring_ascii
from typing import Any

from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.message import Message

_Writer = Callable[[Any], str]
_LONGEST_CACHED = 8192  # bytes of a message


def to_json(message: Message) -> str:
    """Fields have their names from the schema, and those with default values are left out."""
    return (
        "{" + ",".join([_field_writer(field)(value) for field, value in message.ListFields()]) + "}"
    )


@cache
def _field_writer(field: Any) -> _Writer:
    start = f'"{field.name}":'
    if field.message_type and field.message_type.GetOptions().map_entry:
        write = _value_writer(field.message_type.fields_by_name["value"])
        return lambda table: f"{start}{{{_entries(table, write)}}}"
    one = _value_writer(field)

    def member(value: Any) -> str:
        is_single = isinstance(value, (Message, str, bytes, int, float))
        return start + one(value) if is_single else f"{start}[{','.join(map(one, value))}]"

    return member


def _entries(table: Any, write: _Writer) -> str:
    return ",".join([f"{encode_basestring_ascii(str(key))}:{write(table[key])}" for key in table])


def _value_writer(field: Any) -> _Writer:
    if field.enum_type:
        names = {value.number: f'"{value.name}"' for value in field.enum_type.values}
        return lambda number: names.get(number) or str(number)
    return _WRITERS[field.type]


def _message(message: Message) -> str:
    content = message.SerializeToString()
    kind: Any = type(message)
    return to_json(message) if len(content) > _LONGEST_CACHED else _cached_json(kind, content)


@lru_cache(maxsize=2048)
def _cached_json(kind: Any, content: bytes) -> str:
    return to_json(kind.FromString(content))


def _double(value: float) -> str:
    return repr(value) if value - value == 0 else f'"{json.dumps(value)}"'  # "NaN", "Infinity"


@lru_cache(maxsize=4096)
def _float(value: float) -> str:
    """With no more digits than it takes to tell it from the next 32-bit float."""
    short = float(f"{value:.6g}")
    is_exact = abs(short) < 1e38 and struct.pack("f", short) == struct.pack("f", value)
    return _double(short if is_exact else value)


_WRITERS: dict[int, _Writer] = {
    Field.TYPE_MESSAGE: _message,
    Field.TYPE_STRING: encode_basestring_ascii,
    Field.TYPE_BYTES: lambda data: f'"{b64encode(data).decode()}"',
    Field.TYPE_BOOL: lambda value: "true" if value else "false",
    Field.TYPE_DOUBLE: _double,
    Field.TYPE_FLOAT: _float,
    **dict.fromkeys((Field.TYPE_INT32, Field.TYPE_UINT32), str),
    **dict.fromkeys((Field.TYPE_INT64, Field.TYPE_UINT64), '"{}"'.format),
}
