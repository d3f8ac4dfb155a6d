"""Lets the `run`s of a job that is started once on each host find their leader.

All they have in common is the job's own rendezvous. The `run` on that host leads: on a port that
follows from the rendezvous, it hands out its TLS port and public certificate. docs/security.md
says what that trusts, and what a key file adds.
"""

from __future__ import annotations

import hmac
import os
import socket
import threading
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from hvd_debug_daemon.inrank import variables
from hvd_debug_daemon.rpc import channels, user_key

from ... import network
from ...errors import HvdDebugError

_PORTS = range(61_000, 65_536)  # above those that Linux gives to outgoing connections
_NONCE_BYTES = 16
_MAC_BYTES = 32
_MAX_BYTES = 4096
_TIMEOUT_S = 3.0
_MAX_CALLERS = 256


@dataclass(frozen=True)
class LeaderEndpoint:
    host: str
    job_port: int
    world_size: int
    key: bytes  # empty without a key file

    @property
    def port(self) -> int:
        return _PORTS[zlib.crc32(f"{self.job_port} {self.world_size}".encode()) % len(_PORTS)]

    def listen(self) -> socket.socket | None:
        """Becomes the leader. None if this is not its host, or another `run` here was first."""
        if network.is_this_host(self.host, resolve=True):
            with suppress(OSError):
                listener = network.bind(self.port)
                listener.listen(_MAX_CALLERS)
                return listener
            if network.is_another_users(self.port):
                raise HvdDebugError(
                    f"Another user listens on port {self.port}, where this job's `run`s meet, and "
                    "may get the other hosts' stacks.",
                    f"Choose another rendezvous port, and set {variables.KEY_FILE}.",
                )
        return None

    def serve(
        self, listener: socket.socket, port: int, certificate: str, is_full: Callable[[], bool]
    ) -> None:
        """Hands out the TLS port and certificate until every rank has called. Never returns."""
        slots = threading.BoundedSemaphore(_MAX_CALLERS)

        def answer(caller: socket.socket) -> None:
            with caller, suppress(OSError):
                caller.settimeout(_TIMEOUT_S)
                request = caller.makefile("rb").read(_NONCE_BYTES + _MAC_BYTES)
                nonce, mac = request[:_NONCE_BYTES], request[_NONCE_BYTES:]
                if hmac.compare_digest(mac, self._mac(b"join", nonce)) and not is_full():
                    offer = f"{port} {certificate}".encode()
                    caller.sendall(self._mac(b"lead", nonce + offer) + offer)
            slots.release()

        while slots.acquire():
            threading.Thread(target=answer, args=[listener.accept()[0]], daemon=True).start()

    def join(self) -> channels.Route | None:
        """The route to the leader, or None while no `run` of this job leads there."""
        nonce = os.urandom(_NONCE_BYTES)
        with suppress(OSError, ValueError):
            with socket.create_connection((self.host, self.port), _TIMEOUT_S) as stream:
                address = stream.getpeername()[0]
                stream.sendall(nonce + self._mac(b"join", nonce))
                reply = stream.makefile("rb").read(_MAX_BYTES)
            mac, offer = reply[:_MAC_BYTES], reply[_MAC_BYTES:]
            if hmac.compare_digest(mac, self._mac(b"lead", nonce + offer)):
                port, certificate = offer.decode().split()
                return partial(channels.dial_tls, [network.join(address, int(port))], certificate)
        return None

    def _mac(self, role: bytes, content: bytes) -> bytes:
        """Signs a message. Even with no key, that tells apart two jobs that use one port."""
        job = f" {self.job_port} {self.world_size} ".encode()
        return hmac.digest(self.key, role + job + content, "sha256")


def leader_endpoint(rendezvous: str, world_size: int) -> LeaderEndpoint:
    try:
        host, port = network.split(rendezvous)
    except ValueError:
        raise HvdDebugError(
            f"The rendezvous {rendezvous[:80]} is not HOST:PORT.", "Correct the job's settings."
        ) from None
    return LeaderEndpoint(host, port, world_size, _key())


def _key() -> bytes:
    """Only one that the user names: the default key may differ from host to host."""
    if not (path := os.environ.get(variables.KEY_FILE)):
        return b""
    remedy = f"Make it with `(umask 077; head -c 32 /dev/urandom > {path})`, and copy it."
    try:
        return user_key.read()
    except OSError as error:
        raise HvdDebugError(f"Cannot read the key {path}: {error.strerror}.", remedy) from None
    except ValueError as error:
        raise HvdDebugError(str(error), remedy) from None
