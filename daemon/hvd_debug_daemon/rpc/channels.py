"""gRPC channels: to a private folder's socket, or over TLS to a controller on another host."""

from __future__ import annotations

import asyncio
import hashlib
import os
import re
import textwrap
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple

import grpc

from ..inrank import runtime_dir, variables

MAX_REPLY_BYTES = 256 << 20
OPTIONS = [
    ("grpc.max_receive_message_length", MAX_REPLY_BYTES),
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 2000),
]
PASS = "hvd-debug-pass"
PING_MS = 10_000
# A socket's path holds 107 bytes at most, and gRPC reads it as part of a URI.
_PLAIN_PATH = re.compile(r"[\w./-]{1,107}", re.ASCII)
_TLS_OPTIONS = [
    ("grpc.ssl_target_name_override", variables.SERVER_NAME),
    ("grpc.max_receive_message_length", 1 << 20),
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 10_000),
    ("grpc.keepalive_time_ms", PING_MS),
    ("grpc.keepalive_timeout_ms", PING_MS),
    ("grpc.http2.ping_timeout_ms", PING_MS),
    ("grpc.http2.max_pings_without_data", 0),
]


class Route(NamedTuple):
    """How to reach a controller. `dial` has no time limit."""

    dial: Callable[[], Awaitable[grpc.aio.Channel]]
    metadata: tuple[tuple[str, str], ...] = ()


def to_folder(folder: str) -> grpc.Channel:
    return grpc.insecure_channel(socket_in(folder), OPTIONS)


def socket_in(folder: str) -> str:
    """The gRPC address of the folder's socket, valid in this process."""
    path = os.path.join(folder, runtime_dir.SOCKET)
    if not _PLAIN_PATH.fullmatch(path):
        with suppress(OSError):  # the folder is gone, which gRPC will report
            path = f"/proc/self/fd/{_open_folder(folder)}/{runtime_dir.SOCKET}"
    return f"unix:{path}"


@cache
def _open_folder(folder: str) -> int:
    return os.open(folder, os.O_PATH)


def tls_arguments(address: str, certificate: str) -> tuple[str, grpc.ChannelCredentials, Any]:
    """The arguments of a channel that trusts `certificate` (DER in unpadded base64) alone."""
    body = "\n".join(textwrap.wrap(certificate + "=" * (-len(certificate) % 4), 64))
    pem = f"-----BEGIN CERTIFICATE-----\n{body}\n-----END CERTIFICATE-----\n"
    target = f"{'ipv6' if address.startswith('[') else 'ipv4'}:{address}"
    return target, grpc.ssl_channel_credentials(pem.encode()), _TLS_OPTIONS


def pass_for(certificate: str) -> str:
    """A token that proves that the caller has the job's certificate, which the port never sends."""
    return hashlib.sha256(certificate.encode()).hexdigest()


def route_over_tls(addresses: Sequence[str], certificate: str) -> Route:
    dial = partial(_first_to_answer, addresses, certificate)
    return Route(dial, ((PASS, pass_for(certificate)),))


def route_to_controller(environment: Mapping[str, str]) -> Route | None:
    folder = environment.get(variables.CONTROLLER, "")
    addresses = environment.get(variables.ADDRESSES, "")
    # The id covers the host's name: another host may have a folder of the same name.
    is_here = not addresses or runtime_dir.job_id(folder) == environment.get(variables.JOB)
    if is_here and runtime_dir.belongs_to(folder, os.getuid()):
        return Route(partial(_dial_folder, folder))
    if addresses:
        return route_over_tls(addresses.split(","), environment.get(variables.CERTIFICATE, ""))
    return None


async def _dial_folder(folder: str) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(socket_in(folder), OPTIONS)


async def _first_to_answer(addresses: Sequence[str], certificate: str) -> grpc.aio.Channel:
    """Dials all addresses at once: some lead nowhere, and Docker's bridge leads to this host."""
    channels = [grpc.aio.secure_channel(*tls_arguments(one, certificate)) for one in addresses]
    if len(channels) == 1:
        return channels[0]
    attempts = {asyncio.ensure_future(channel.channel_ready()): channel for channel in channels}
    ready, _ = await asyncio.wait(attempts, return_when=asyncio.FIRST_COMPLETED)
    winner = attempts.pop(ready.pop())
    for attempt, channel in attempts.items():
        attempt.cancel()
        await channel.close(None)
    return winner
