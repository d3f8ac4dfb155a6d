"""How the `run`s of a job that is started once on each host find each other.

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

from hvd_debug_daemon.inrank import variables
from hvd_debug_daemon.rpc import channels

from ... import network
from ...errors import HvdDebugError

_PORTS = range(61_000, 65_536)  # above those that Linux gives to outgoing connections
_NONCE_BYTES = 16
_SEAL_BYTES = 32
_MAX_BYTES = 4096
_PATIENCE_S = 3.0
_MAX_GUESTS = 256


@dataclass(frozen=True)
class Meeting:
    host: str
    job_port: int
    world_size: int
    key: bytes  # empty without a key file

    @property
    def port(self) -> int:
        return _PORTS[zlib.crc32(f"{self.job_port} {self.world_size}".encode()) % len(_PORTS)]

    def open(self) -> socket.socket | None:
        """The leader's listener; None if this is not the host, or another `run` here was first."""
        if network.is_this_host(self.host, resolve=True):
            with suppress(OSError):
                listener = network.bind(self.port)
                listener.listen(_MAX_GUESTS)
                return listener
            if network.is_another_users(self.port):
                raise HvdDebugError(
                    f"Another user listens on port {self.port}, where this job's `run`s meet, and "
                    "may get the other hosts' stacks.",
                    f"Choose another rendezvous port, and set {variables.KEY_FILE}.",
                )
        return None

    def invite(
        self, listener: socket.socket, port: int, certificate: str, is_full: Callable[[], bool]
    ) -> None:
        """Never returns. Once every rank is there, nobody is let in."""
        room = threading.BoundedSemaphore(_MAX_GUESTS)

        def greet(guest: socket.socket) -> None:
            with guest, suppress(OSError):
                guest.settimeout(_PATIENCE_S)
                request = guest.makefile("rb").read(_NONCE_BYTES + _SEAL_BYTES)
                nonce, seal = request[:_NONCE_BYTES], request[_NONCE_BYTES:]
                if hmac.compare_digest(seal, self._seal(b"join", nonce)) and not is_full():
                    invitation = f"{port} {certificate}".encode()
                    guest.sendall(self._seal(b"lead", nonce + invitation) + invitation)
            room.release()

        while room.acquire():
            threading.Thread(target=greet, args=[listener.accept()[0]], daemon=True).start()

    def join(self) -> channels.Route | None:
        """None while no `run` of this job leads there."""
        nonce = os.urandom(_NONCE_BYTES)
        with suppress(OSError, ValueError):
            with socket.create_connection((self.host, self.port), _PATIENCE_S) as line:
                address = line.getpeername()[0]
                line.sendall(nonce + self._seal(b"join", nonce))
                answer = line.makefile("rb").read(_MAX_BYTES)
            seal, invitation = answer[:_SEAL_BYTES], answer[_SEAL_BYTES:]
            if hmac.compare_digest(seal, self._seal(b"lead", nonce + invitation)):
                port, certificate = invitation.decode().split()
                return channels.route_over_tls([network.join(address, int(port))], certificate)
        return None

    def _seal(self, role: bytes, content: bytes) -> bytes:
        """Even with no key, it tells this job from another that has come to the same port."""
        job = f" {self.job_port} {self.world_size} ".encode()
        return hmac.digest(self.key, role + job + content, "sha256")


def meeting_at(rendezvous: str, world_size: int) -> Meeting:
    try:
        host, port = network.split(rendezvous)
    except ValueError:
        raise HvdDebugError(
            f"The rendezvous {rendezvous[:80]} is not HOST:PORT.", "Correct the job's settings."
        ) from None
    return Meeting(host, port, world_size, _key())


def _key() -> bytes:
    if not (path := os.environ.get(variables.KEY_FILE)):
        return b""
    remedy = f"Make it with `(umask 077; head -c 32 /dev/urandom > {path})`, and copy it."
    try:
        with open(path, "rb") as file:
            key, mode = file.read(_MAX_BYTES), os.fstat(file.fileno()).st_mode
    except OSError as error:
        raise HvdDebugError(f"Cannot read the key {path}: {error.strerror}.", remedy) from None
    if len(key) < 16 or mode & 0o007:
        raise HvdDebugError(f"The key {path} is under 16 bytes, or open to others.", remedy)
    return key
