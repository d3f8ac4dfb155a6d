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

from ..background import in_background
from ..inrank import runtime_dir, variables
from . import user_key

MAX_REPLY_BYTES = (2 << 30) - 1  # the most that gRPC allows
OPTIONS = [
    ("grpc.max_receive_message_length", MAX_REPLY_BYTES),
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 2000),
]
PASS = "hvd-debug-pass"
PROOF = "hvd-debug-proof"
# In a controller's initial metadata, which a refused caller does not get.
ADMITTED = "hvd-debug-admitted"
WITH_KEY = "with key"  # as its value
KEY_S = 5.0
PING_MS = 10_000
# A socket's path holds 107 bytes at most, and gRPC reads it as part of a URI.
_PLAIN_PATH = re.compile(r"[\w./-]{1,107}", re.ASCII)
TLS_OPTIONS = [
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


class Dialled(NamedTuple):
    channel: grpc.aio.Channel
    metadata: tuple[tuple[str, str], ...] = ()
    waits: bool = False  # for a server that is not there yet, and does not fail at once


# How to reach a controller. It has no time limit.
Route = Callable[[], Awaitable[Dialled]]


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
    return target, grpc.ssl_channel_credentials(pem.encode()), TLS_OPTIONS


def pass_for(certificate: str) -> str:
    """A token that proves that the caller has the job's certificate, which the port never sends."""
    return hashlib.sha256(certificate.encode()).hexdigest()


async def dial_folder(folder: str) -> Dialled:
    return Dialled(grpc.aio.insecure_channel(socket_in(folder), OPTIONS), waits=True)


async def dial_tls(addresses: Sequence[str], certificate: str) -> Dialled:
    """The key is read anew each time, since `run` may have made it only a moment ago."""
    channel = await _first_to_answer(addresses, certificate)
    proof = ""
    with suppress(asyncio.TimeoutError):  # a hung home folder may be the very fault of the job
        reading = in_background(partial(user_key.proof_for, certificate))
        proof = await asyncio.wait_for(asyncio.wrap_future(reading), KEY_S)
    return Dialled(channel, ((PASS, pass_for(certificate)), (PROOF, proof)))


def route_to_port(environment: Mapping[str, str]) -> Route:
    """The route to the TLS port of the job's `run`."""
    addresses = environment[variables.ADDRESSES].split(",")
    return partial(dial_tls, addresses, environment.get(variables.CERTIFICATE, ""))


async def _first_to_answer(addresses: Sequence[str], certificate: str) -> grpc.aio.Channel:
    """Dials all addresses at once: some lead nowhere, and Docker's bridge leads to this host."""
    channels = [grpc.aio.secure_channel(*tls_arguments(one, certificate)) for one in addresses]
    attempts = {asyncio.ensure_future(channel.channel_ready()): channel for channel in channels}
    try:
        ready, _ = await asyncio.wait(attempts, return_when=asyncio.FIRST_COMPLETED)
        return attempts.pop(ready.pop())
    finally:
        for attempt, channel in attempts.items():
            attempt.cancel()
            await channel.close(None)
