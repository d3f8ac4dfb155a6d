"""Opens a link over TLS to a controller on another host, if both ends prove the job's key."""

from __future__ import annotations

import asyncio
import logging
import os
import socket
import textwrap
from collections.abc import Callable, Sequence
from contextlib import suppress

import grpc

from hvd_debug_daemon.background import in_background
from hvd_debug_daemon.inrank import variables
from hvd_debug_daemon.rpc.channels import MAX_REPLY_BYTES
from hvd_debug_daemon.rpc.stream import Stream, first_to_answer, open_stream

from .. import network
from . import trust
from .trust import JobKey

_log = logging.getLogger(__name__)

PING_MS = 10_000
_PROOF_S = 30.0
_MAX_ADDRESSES = 32
TLS_OPTIONS = [
    ("grpc.ssl_target_name_override", variables.SERVER_NAME),
    ("grpc.max_receive_message_length", MAX_REPLY_BYTES),
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 10_000),
    ("grpc.keepalive_time_ms", PING_MS),
    ("grpc.keepalive_timeout_ms", PING_MS),
    ("grpc.http2.ping_timeout_ms", PING_MS),
    ("grpc.http2.max_pings_without_data", 0),
]


class Caller:
    """Asks `find_key` at each call until a key is accepted, since one may be brought meanwhile."""

    def __init__(self, find_key: Callable[[], JobKey]) -> None:
        self.key: JobKey | None = None  # once it has been accepted
        self._find_key = find_key

    async def dial(self, addresses: Sequence[str], certificate: str) -> Stream | None:
        """Waits for the certificate's holder. Nothing of the job passes until it proves the key."""
        # All addresses at once: some lead nowhere, and Docker's bridge leads to this host.
        targets = (tls_arguments(address, certificate) for address in addresses)
        channel = await first_to_answer([grpc.aio.secure_channel(*t, TLS_OPTIONS) for t in targets])
        # Not sooner: the controller makes the user's key just before it listens.
        key = await asyncio.wrap_future(in_background(lambda: self.key or self._find_key()))
        names = [socket.gethostname(), os.environ.get("SLURMD_NODENAME", "")]
        names += network.own_addresses()[:_MAX_ADDRESSES]
        metadata = (
            (trust.PROOF, key.proof(trust.CALLER, certificate)),
            (trust.NAMES, os.fsencode(" ".join(names))),
            (trust.SLURM_JOB, os.fsencode(os.environ.get("SLURM_JOB_ID", ""))),
        )
        stream = open_stream(channel, metadata)
        with suppress(asyncio.TimeoutError):
            shown = await asyncio.wait_for(stream.call.initial_metadata(), _PROOF_S)
            if key.is_proved_by(shown.get(trust.PROOF, ""), trust.CONTROLLER, certificate):
                self.key = key
                return stream
        _log.info("%s did not prove our key. %s", addresses[0], key.problem)
        await channel.close(None)
        return None


def tls_arguments(address: str, certificate: str) -> tuple[str, grpc.ChannelCredentials]:
    """The target and credentials of a channel that trusts this certificate alone."""
    body = "\n".join(textwrap.wrap(certificate + "=" * (-len(certificate) % 4), 64))
    pem = f"-----BEGIN CERTIFICATE-----\n{body}\n-----END CERTIFICATE-----\n"
    target = f"{'ipv6' if address.startswith('[') else 'ipv4'}:{address}"
    return target, grpc.ssl_channel_credentials(pem.encode())
