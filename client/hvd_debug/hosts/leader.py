"""Joins the `run`s or monitors of several hosts: one leads, and the others speak for their ranks.

All they have in common is the job's own rendezvous, and the user's key. The `run` on the
rendezvous host leads, on a port that follows from the rendezvous.
"""

from __future__ import annotations

import asyncio
import logging
import socket
import ssl
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from hvd_debug_daemon.background import in_background
from hvd_debug_daemon.rpc import event_loop
from hvd_debug_daemon.rpc.stream import Stream
from hvd_debug_proto.agent_pb2 import Notice

from .. import network
from ..messages import say_once
from . import handover, trust
from .collector import Collector
from .dial import Caller
from .registry import RankRegistry, is_complete, world_size
from .server import serve_other_hosts

_log = logging.getLogger(__name__)

_PORTS = range(61_000, 65_536)  # above those that Linux gives to outgoing connections
_SETTLE_S = 1.5  # for the other sidecars of this host to call
_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 0.25, 5.0
_CALL_S = 15.0
_LAST_REPORTS_S = 1.5

OnNotice = Callable[[Notice], None]


class LeaderEndpoint(NamedTuple):
    host: str
    job_port: int
    world_size: int

    @property
    def port(self) -> int:
        return _PORTS[zlib.crc32(f"{self.job_port} {self.world_size}".encode()) % len(_PORTS)]

    @property
    def job(self) -> str:
        """What the job's key is made from, so two jobs that get the same port stay apart."""
        return f"leader-{self.job_port}-{self.world_size}"


class Peers:
    def __init__(self, registry: RankRegistry, handovers: handover.Handovers | None) -> None:
        """Without `handovers` no host is ever entered, so all must have the key already."""
        self.endpoint: LeaderEndpoint | None = None
        self.key_advice = ""  # set while whoever listens on the leader's port has not our key
        self._registry, self._handovers = registry, handovers
        self._was_following = False
        self._fetched: dict[LeaderEndpoint, trust.JobKey | None] = {}
        self._collector: Collector | None = None

    @property
    def is_following(self) -> bool:
        """True while the leader watches our ranks. Without it, this `run` judges them itself."""
        return self._collector is not None and self._collector.is_linked

    @property
    def has_leader(self) -> bool:
        return self._collector is not None

    @property
    def advice(self) -> str:
        """Advice about a missing rank. Empty unless the job has a `run` on each host."""
        if self.endpoint is None:
            return ""
        if self._collector:
            return f"The one on {self.endpoint.host} sees all the ranks: take the snapshot there."
        return f"They must reach port {self.endpoint.port} of {self.endpoint.host}."

    def search(self, folder: str = "", on_notice: OnNotice = lambda _: None) -> None:
        """Keeps trying, in the background, to lead or to follow. `folder` is our private one."""

        def search() -> None:
            while True:
                age_s = time.monotonic() - self._registry.joined_at
                if age_s >= _SETTLE_S and (endpoint := self._endpoint_if_ranks_are_missing()):
                    self.endpoint = endpoint
                    is_ours = network.is_this_host(endpoint.host, resolve=True)
                    has_led = is_ours and self._lead(endpoint, folder)
                    if has_led or self._follow(endpoint, on_notice):
                        self.key_advice = ""
                        return
                time.sleep(max(min(age_s / 8, _LONGEST_PAUSE_S), _SHORTEST_PAUSE_S))

        in_background(search)

    def finish(self) -> bool:
        """Sends the last reports. True if the leader was there to take them."""
        if self._collector and self.is_following:
            self._was_following = True
            self._collector.stream.close(_LAST_REPORTS_S)
        return self._was_following

    def _endpoint_if_ranks_are_missing(self) -> LeaderEndpoint | None:
        ranks = self._registry.ranks()
        if is_complete(ranks) or any(rank.link.is_remote for rank in ranks):
            return None
        present = [rank for rank in ranks if not rank.is_lost]
        rendezvous = max((rank.hello.rendezvous for rank in present), default="")
        with suppress(ValueError):
            return LeaderEndpoint(*network.split(rendezvous), world_size(present))
        return None

    def _lead(self, endpoint: LeaderEndpoint, folder: str) -> bool:
        """False if the port is taken, as by another `run` of the job on this host."""
        from .tls import certify  # slow to load

        key = trust.job_key(endpoint.job, create=True)
        on_refusal = partial(self._handovers.offer, key) if self._handovers else None
        if not serve_other_hosts(self._registry, certify(endpoint.port), key, on_refusal):
            return False
        _log.info("leading the other hosts, which call port %d", endpoint.port)
        if folder:
            handover.leave(folder, endpoint.job, key)
        return True

    def _follow(self, endpoint: LeaderEndpoint, on_notice: OnNotice) -> bool:
        caller = Caller(lambda: self._fetched.get(endpoint) or trust.job_key(endpoint.job))
        route = partial(_call, caller, endpoint)

        def pass_on(notice: Notice) -> None:
            self._registry.notify(notice, here_too=False)
            on_notice(notice)

        try:
            stream = event_loop.start(route()).result()
        except (OSError, asyncio.TimeoutError):  # no leader is there yet
            return False
        if stream:
            _log.info("following the leader on %s", endpoint.host)
            self._collector = Collector(self._registry, caller, route, pass_on, stream)
            return True
        self.key_advice = (
            f"If that is your hvd-debug, copy its key: {trust.copy_command(endpoint.host, '')}. "
            "If not, choose another rendezvous port."
        )
        if self._handovers and endpoint not in self._fetched:
            self._fetched[endpoint] = handover.fetch(endpoint.host, endpoint.job)
            return self._follow(endpoint, on_notice)
        whoever = f"whoever listens on port {endpoint.port} of {endpoint.host}"
        alone = "so only this host's ranks are seen here"
        say_once("key", f"{whoever} does not have our key, {alone}. {self.key_advice}")
        return False


async def _call(caller: Caller, endpoint: LeaderEndpoint) -> Stream | None:
    """Raises OSError or a time-out if nothing answers. None if what does has not our key."""
    address, certificate = await asyncio.wrap_future(in_background(lambda: _meet(endpoint)))
    if not certificate:
        return None
    return await asyncio.wait_for(caller.dial([address], certificate), _CALL_S)


def _meet(endpoint: LeaderEndpoint) -> tuple[str, str]:
    """The leader's address and certificate, if it has one. It is believed only with the key."""
    unchecked = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    unchecked.check_hostname, unchecked.verify_mode = False, ssl.CERT_NONE
    unchecked.set_alpn_protocols(["h2"])
    with socket.create_connection((endpoint.host, endpoint.port), _CALL_S) as line:
        address = network.join(line.getpeername()[0], endpoint.port)
        with suppress(OSError), unchecked.wrap_socket(line) as secured:
            return address, trust.certificate_text(secured.getpeercert(binary_form=True) or b"")
    return address, ""
