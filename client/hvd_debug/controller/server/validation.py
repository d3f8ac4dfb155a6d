"""Validates the messages of a caller that has only the job's certificate, and may be anyone."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from google.protobuf.message import Message

from hvd_debug_proto import parts
from hvd_debug_proto.agent_pb2 import AgentMessage, News
from hvd_debug_proto.report_pb2 import Identity, Parts, RankReport
from hvd_debug_proto.service_pb2 import Hello, SidecarMessage

from ...bundle.checks import InvalidData, check_fields

MAX_RANKS = 1 << 17
MAX_RANKS_PER_HOST = 512  # in one message
_MAX_HELLO_BYTES = 2048
_MOST_RANK_BITS = 1 << 26  # a set of ranks takes a bit for each, up to its highest
_LONGEST_S = 1e9


class Refused(Exception):
    """A caller is turned away. It is sent the message, which must reveal nothing of the job."""


def validate(message: SidecarMessage | AgentMessage) -> None:
    """Raises `Refused` for a message that is malformed or out of range."""
    name = message.WhichOneof("body")
    body = getattr(message, name) if name else None
    if isinstance(body, Hello):
        _check_hello(body)
    elif isinstance(body, float):
        _check_seconds(body)
    elif isinstance(body, RankReport):
        _check_reports(body, [body], body.parts)
    elif isinstance(body, News):
        for hello in body.hellos:
            _check_hello(hello)
        _check_reports(body, [last.report for last in body.last_reports], body.parts)
    elif isinstance(message, AgentMessage):
        if message.more or name in ("relay", "shares"):
            raise Refused("only a caller with the user's key may speak for other hosts")
        _check_reports(message.snapshot, message.snapshot.reports, message.snapshot.parts)
    elif body is not None:
        _check_reports(body, [], Parts())


def _check_hello(hello: Hello) -> None:
    if hello.ByteSize() > _MAX_HELLO_BYTES or len(hello.sender) != 16:
        raise Refused("the Hello is malformed")
    _check_identity(hello.identity)
    _check_seconds(hello.stall_after_s)


def _check_reports(whole: Message, reports: Iterable[RankReport], shared: Parts) -> None:
    """`whole` holds the reports, and `shared` all the parts that they may refer to."""
    for count, report in enumerate(reports, 1):
        _check_identity(report.identity)
        if count > MAX_RANKS_PER_HOST or (report is not whole and report.HasField("parts")):
            raise Refused("the reports are too many, or have parts of their own")
    highest = [max(group.ranks, default=0) for group in shared.members.values()]
    if sum(highest) > _MOST_RANK_BITS or max(highest, default=0) >= MAX_RANKS:
        raise Refused("the groups are too many, or a member is out of range")
    if renamed := _key_by_content(shared):
        _rename(whole, renamed)
    try:
        check_fields(whole, shared)
    except InvalidData as error:
        raise Refused(str(error)) from None


def _check_identity(identity: Identity) -> None:
    if not 0 <= identity.rank < (identity.world_size or MAX_RANKS) <= MAX_RANKS:
        raise Refused("the rank or the world size is out of range")


def _check_seconds(seconds: float) -> None:
    if not 0 <= seconds < _LONGEST_S:
        raise Refused("a time is out of range")


def _key_by_content(shared: Parts) -> dict[str, str]:
    """Recomputes the keys, and returns those that changed. No sender may choose a shared key.

    An honest sender's keys can differ too: protobuf versions order a map differently.
    """
    renamed = {}
    for _, table in shared.ListFields():
        keys = {key: parts.key_of(table[key]) for key in table}
        moved = {key: table[key].SerializeToString() for key in keys if key != keys[key]}
        for key in moved:
            del table[key]
        for key, content in moved.items():
            table[keys[key]].ParseFromString(content)
            renamed[key] = keys[key]
    renamed.pop("", None)
    return renamed


def _rename(message: Message, renamed: Mapping[str, str]) -> None:
    for described, value in message.ListFields():
        if isinstance(value, str) and value in renamed:
            setattr(message, described.name, renamed[value])
        elif described.message_type and not isinstance(value, Mapping):
            for inner in [value] if isinstance(value, Message) else value:
                _rename(inner, renamed)
