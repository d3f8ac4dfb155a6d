"""Writes and reads protobuf's JSON form, about ten times as fast as `json_format` does.

That library converts and checks every value in Python. Here a message that recurs is written
once, and a message's constructor does most of the reading.
"""

from __future__ import annotations

import json
import struct
from base64 import b64decode, b64encode
from collections.abc import Callable
from functools import cache, lru_cache, partial
from json.encoder import encode_basestring_ascii
from typing import Any, TypeVar

from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from ..columns import is_map

_M = TypeVar("_M", bound=Message)
_Writer = Callable[[Any], str]
_LONGEST_CACHED = 8192  # bytes of a message


def to_json(message: Message) -> str:
    """Fields have their names from the schema, and those with default values are left out."""
    return (
        "{" + ",".join([_field_writer(field)(value) for field, value in message.ListFields()]) + "}"
    )


def from_json(text: bytes, kind: type[_M]) -> _M:
    """Raises some error for a field that the schema lacks, and for a number such as "NaN"."""
    return kind(**_arguments(kind.DESCRIPTOR, json.loads(text)))


def _arguments(schema: Any, fields: dict[str, Any]) -> dict[str, Any]:
    """Converts the values that a constructor does not take in their JSON form."""
    for name, value in fields.items():
        if read := _reader(schema.fields_by_name[name]):
            fields[name] = list(map(read, value)) if isinstance(value, list) else read(value)
    return fields


@cache
def _reader(field: Any) -> Callable[[Any], Any] | None:
    if is_map(inner := field.message_type):
        key_field, value_field = inner.fields
        key = str if key_field.type == Field.TYPE_STRING else int
        read = _reader(value_field) or (lambda value: value)
        if value_field.message_type:  # older releases of protobuf take no dict here
            kind = GetMessageClass(value_field.message_type)
            return lambda table: {key(k): kind(**read(v)) for k, v in table.items()}
        return lambda table: {key(k): read(v) for k, v in table.items()}
    return partial(_arguments, inner) if inner else _READERS.get(field.type)


@cache
def _field_writer(field: Any) -> _Writer:
    start = f'"{field.name}":'
    if is_map(field.message_type):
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
_READERS: dict[int, Callable[[Any], Any]] = {
    Field.TYPE_BYTES: partial(b64decode, validate=True),
    **dict.fromkeys((Field.TYPE_INT64, Field.TYPE_UINT64), int),
}
