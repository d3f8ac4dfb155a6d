"""Checks the callers of a TLS port. Those without the user's key are also limited in rate."""

from __future__ import annotations

import hmac
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import unquote

from hvd_debug_daemon.rpc import channels, user_key
from hvd_debug_proto.agent_pb2 import AgentMessage
from hvd_debug_proto.service_pb2 import SidecarMessage

from ... import network
from ...messages import say_once
from .validation import Refused

MAX_MESSAGE_BYTES = 64 << 20  # 20,000 pending TensorFlow names take 6.5 MB on the coordinator
MAX_STREAMS_PER_ADDRESS = 512
MESSAGES_PER_S = 50  # on one stream
_BYTES_PER_S = 4 << 20  # from one address, once it has used its burst
_BURST_BYTES = 64 << 20
_KEPT_BYTES = 256 << 20  # of last reports, from one address


class Caller(NamedTuple):
    address: str
    has_key: bool


@dataclass
class _Usage:
    streams: int = 0
    kept_bytes: int = 0
    paid_until: float = field(default_factory=lambda: -_BURST_BYTES / _BYTES_PER_S)


class Admission:
    """Not thread-safe: it is used on the server's event loop alone.

    Once another host has shown the key, the hosts are known to share it. From then on it is
    required, and `on_key` is called to forget those who were admitted without it.
    """

    def __init__(
        self, certificate: str, port: int, proof: str, on_key: Callable[[], None], needs_key: bool
    ) -> None:
        self._pass, self._proof = channels.pass_for(certificate).encode(), proof.encode()
        self._port, self._on_key, self._needs_key = port, on_key, needs_key
        self._usage: defaultdict[str, _Usage] = defaultdict(_Usage)

    @contextmanager
    def admit(self, peer: str, metadata: Mapping[str, str]) -> Iterator[Caller]:
        """`peer` is ipv4:A:PORT or ipv6:[A]:PORT."""
        if not hmac.compare_digest(metadata.get(channels.PASS, "").encode(), self._pass):
            raise Refused("the caller does not have this job's certificate")
        address, port = network.split(unquote(peer).partition(":")[2])
        shown = metadata.get(channels.PROOF, "").encode()
        if self._proof and hmac.compare_digest(shown, self._proof):
            if not (self._needs_key or network.is_this_host(address)):
                self._needs_key = True
                self._on_key()
            yield Caller(address, has_key=True)
            return
        self.refuse_if_key_is_needed(address)
        if network.is_this_host(address) and network.is_another_users(port, self._port):
            raise Refused("the caller is another user")
        usage = self._usage[address]
        if usage.streams >= MAX_STREAMS_PER_ADDRESS:
            raise Refused("too many ranks call from this address")
        usage.streams += 1
        try:
            yield Caller(address, has_key=False)
        finally:
            usage.streams -= 1

    def charge(self, address: str, message: SidecarMessage | AgentMessage) -> float:
        """Returns the seconds for which the message must wait to keep its sender to the rates."""
        usage, size, now = self._usage[address], message.ByteSize(), time.monotonic()
        if _is_kept(message):
            usage.kept_bytes += size
            if usage.kept_bytes > _KEPT_BYTES:
                raise Refused("too many last reports have come from this address")
        credit_s = _BURST_BYTES / _BYTES_PER_S
        usage.paid_until = max(usage.paid_until, now - credit_s) + size / _BYTES_PER_S
        return max(usage.paid_until - now, 1 / MESSAGES_PER_S)

    def refuse_if_key_is_needed(self, address: str) -> None:
        if self._needs_key:
            say_once(
                "key",
                f"refused {address}, which lacks the key that other hosts of the job have. If it "
                f"is one of them, copy {user_key.path()} there.",
            )
            raise Refused("the caller does not have the user's key")


def _is_kept(message: SidecarMessage | AgentMessage) -> bool:
    if isinstance(message, AgentMessage):
        return bool(message.news.last_reports or message.news.HasField("parts"))
    return message.HasField("last_report")
