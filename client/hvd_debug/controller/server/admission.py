"""Checks the callers of the TLS port, limits their rates, and validates their messages."""

from __future__ import annotations

import hmac
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from urllib.parse import unquote

from google.protobuf.message import Message

from hvd_debug_daemon.rpc import channels
from hvd_debug_daemon.sidecar.uplink import MAX_OFFERED_KEYS
from hvd_debug_proto import parts
from hvd_debug_proto.report_pb2 import Identity, RankReport
from hvd_debug_proto.service_pb2 import Hello, SidecarMessage

from ... import network
from ...bundle.checks import InvalidData, check_report

MAX_MESSAGE_BYTES = 16 << 20  # 20,000 pending TensorFlow names take 6.5 MB on the coordinator
MAX_RANKS = 1 << 16
MAX_STREAMS_PER_ADDRESS = 512
MESSAGES_PER_S = 50  # on one stream
_BYTES_PER_S = 4 << 20  # from one address, once it has used its burst
_BURST_BYTES = 64 << 20
_KEPT_BYTES = 256 << 20  # of last reports, from one address
_MAX_HELLO_BYTES = 2048
_MOST_RANK_BITS = 1 << 24  # a set of ranks takes a bit for each, up to its highest
_LONGEST_S = 1e9


class Refused(Exception):
    """A caller is turned away. It is sent the message, which must reveal nothing of the job."""


@dataclass
class _Usage:
    streams: int = 0
    kept_bytes: int = 0
    paid_until: float = field(default_factory=lambda: -_BURST_BYTES / _BYTES_PER_S)


class Admission:
    """Not thread-safe: it is used on the server's event loop alone."""

    def __init__(self, certificate: str, port: int) -> None:
        self._pass, self._port = channels.pass_for(certificate).encode(), port
        self._usage: defaultdict[str, _Usage] = defaultdict(_Usage)

    @contextmanager
    def admit(self, peer: str, metadata: Mapping[str, str]) -> Iterator[str]:
        """Admits a caller and yields its address. `peer` is ipv4:A:PORT or ipv6:[A]:PORT."""
        if not hmac.compare_digest(metadata.get(channels.PASS, "").encode(), self._pass):
            raise Refused("the caller does not have this job's certificate")
        address, port = network.split(unquote(peer).partition(":")[2])
        if network.is_this_host(address) and network.is_another_users(port, self._port):
            raise Refused("the caller is another user")
        usage = self._usage[address]
        if usage.streams >= MAX_STREAMS_PER_ADDRESS:
            raise Refused("too many ranks call from this address")
        usage.streams += 1
        try:
            yield address
        finally:
            usage.streams -= 1

    def charge(self, address: str, message: SidecarMessage) -> float:
        """Returns the seconds for which the message must wait to keep its sender to the rates."""
        usage, size, now = self._usage[address], message.ByteSize(), time.monotonic()
        if message.HasField("last_report"):
            usage.kept_bytes += size
            if usage.kept_bytes > _KEPT_BYTES:
                raise Refused("too many last reports have come from this address")
        credit_s = _BURST_BYTES / _BYTES_PER_S
        usage.paid_until = max(usage.paid_until, now - credit_s) + size / _BYTES_PER_S
        return max(usage.paid_until - now, 1 / MESSAGES_PER_S)


def validate(message: SidecarMessage, known_parts: Collection[str] = ()) -> None:
    """Raises `Refused` for a message that is malformed or out of range."""
    body = message.WhichOneof("body")
    if body == "hello":
        _check_hello(message.hello)
    elif body == "waiting_s":
        _check_seconds(message.waiting_s)
    elif body == "pace":
        _check_seconds(message.pace.waiting)
    elif body == "offer":
        if len(message.offer.keys) > MAX_OFFERED_KEYS:
            raise Refused("too many keys are offered")
    elif body:
        report: RankReport = getattr(message, body)
        _check_identity(report.identity)
        groups = report.parts.members.values()
        if sum(max(group.ranks, default=0) for group in groups) > _MOST_RANK_BITS:
            raise Refused("the report has too many groups")
        if any(max(group.ranks, default=0) >= MAX_RANKS for group in groups):
            raise Refused("a group has a rank that is out of range")
        _key_by_content(report)
        try:
            check_report(report, known_parts if body == "report" else ())
        except InvalidData as error:
            raise Refused(str(error)) from None


def _check_hello(hello: Hello) -> None:
    if hello.ByteSize() > _MAX_HELLO_BYTES or len(hello.sender) != 16:
        raise Refused("the Hello is malformed")
    _check_identity(hello.identity)
    _check_seconds(hello.stall_after_s)


def _check_identity(identity: Identity) -> None:
    if not 0 <= identity.rank < (identity.world_size or MAX_RANKS) <= MAX_RANKS:
        raise Refused("the rank or the world size is out of range")


def _check_seconds(seconds: float) -> None:
    if not 0 <= seconds < _LONGEST_S:
        raise Refused("a time is out of range")


def _key_by_content(report: RankReport) -> None:
    """Recomputes the parts' keys. Parts are shared, so no sender may choose its own keys.

    An honest sender's keys can differ too: protobuf versions order a map differently.
    """
    renamed = {}
    for _, table in report.parts.ListFields():
        keys = {key: parts.key_of(table[key]) for key in table}
        moved = {key: table[key].SerializeToString() for key in keys if key != keys[key]}
        for key in moved:
            del table[key]
        for key, content in moved.items():
            table[keys[key]].ParseFromString(content)
            renamed[key] = keys[key]
    renamed.pop("", None)
    if renamed:
        _rename(report, renamed)


def _rename(message: Message, renamed: Mapping[str, str]) -> None:
    for described, value in message.ListFields():
        if isinstance(value, str) and value in renamed:
            setattr(message, described.name, renamed[value])
        elif described.message_type and not isinstance(value, Mapping):
            for inner in [value] if isinstance(value, Message) else value:
                _rename(inner, renamed)
