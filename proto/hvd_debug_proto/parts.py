"""Content keys for the values that alike ranks have in common (see `Parts` in report.proto)."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from hashlib import blake2b
from typing import Any

from google.protobuf.message import Message

from .report_pb2 import Frame, Members, Names, Parts, Stack, Variables


def add_stack(parts: Parts, frames: Iterable[Frame]) -> str:
    return _add(parts.stacks, Stack(frames=frames))


def add_names(parts: Parts, names: Iterable[str]) -> str:
    return _add(parts.names, Names(names=names))


def add_members(parts: Parts, ranks: Iterable[int]) -> str:
    return _add(parts.members, Members(ranks=ranks))


def add_variables(parts: Parts, values: Mapping[str, str]) -> str:
    return _add(parts.variables, Variables(values=values))


def keys(parts: Parts) -> list[str]:
    return [key for _, table in parts.ListFields() for key in table]


def leave_out(parts: Parts, known: Iterable[str]) -> None:
    unwanted = set(known)
    for _, table in parts.ListFields():
        for key in unwanted.intersection(table):
            del table[key]


def key_of(body: Message) -> str:
    """A hash of the body, after the first letter of its table's name."""
    digest = blake2b(body.SerializeToString(deterministic=True), digest_size=10)
    return body.DESCRIPTOR.name[0].lower() + digest.hexdigest()


def _add(table: Any, body: Message) -> str:
    key = key_of(body)
    table[key].CopyFrom(body)
    return key
