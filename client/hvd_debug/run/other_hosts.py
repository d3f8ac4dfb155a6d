"""How `run` meets the job's other hosts, and what it says of ranks that have never called."""

from __future__ import annotations

import socket
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from hvd_debug_daemon.background import in_background
from hvd_debug_daemon.inrank import attach
from hvd_debug_proto.agent_pb2 import Notice
from hvd_debug_proto.snapshot_pb2 import Absence

from .. import launcher_args
from ..errors import HvdDebugError
from ..hosts import trust
from ..hosts.handover import Handovers
from ..hosts.leader import Peers
from ..hosts.registry import RankRegistry, is_complete, world_size
from ..hosts.server import serve_other_hosts
from ..hosts.shell import host_names, over_ssh, short_name
from ..hosts.sources import absent
from ..messages import say

if TYPE_CHECKING:
    from ..hosts.tls import Port

_NOTICE_S = 0.5  # for a notice to reach the other hosts before what it announces
_HANDOVER_S = 10.0
_ASK_AFTER_S = 3.0  # since the last sidecar called
_ASK_ANYWAY_S = 20.0  # when none has
_MOST_ASKED = 4
_NOT_THERE = 86  # a status that neither ssh nor a shell gives
_INSTALL = (
    "Install hvd-debug there under the same path, or put `hvd-debug sidecar --` before the rank's "
    "command if it is installed under another."
)


class OtherHosts:
    def __init__(self, registry: RankRegistry, command: list[str], port: Port | None) -> None:
        self._registry, self._command, self._port = registry, command, port
        self._named: list[str] = []  # by the launch command
        with suppress(HvdDebugError):
            self._named = host_names(launcher_args.other_hosts(command))
        self._handovers = Handovers(registry, self._named)
        self.peers = Peers(registry, self._handovers)
        self._lacks_us: dict[str, Future[bool | None]] = {}

    def meet(self, folder: str, on_notice: Callable[[Notice], None]) -> None:
        """Opens our port, and looks for the job's other `run`s if it may have any."""
        if self._port:
            in_background(partial(self._open, self._port))  # the key's folder may be slow
        if not launcher_args.starts_every_rank(self._command):
            self.peers.search(folder, on_notice)

    def _open(self, port: Port) -> None:
        key = trust.job_key(port.certificate, create=True)
        if not serve_other_hosts(self._registry, port, key, partial(self._handovers.offer, key)):
            remedy = "`hvd-debug snapshot -H` reaches them."
            say(f"cannot listen on port {port.number}, so other hosts are not watched. {remedy}")

    def wait_for_callers(self) -> None:
        """For hosts that are about to call: with a new collector, or a key just handed over."""
        self._registry.wait_for_takeover()
        deadline = time.monotonic() + _HANDOVER_S
        while self._handovers.is_under_way and time.monotonic() < deadline:
            if is_complete(self._registry.ranks()):
                break
            time.sleep(0.1)

    def notify(self, notice: Notice) -> None:
        if self._registry.notify(notice, here_too=False):
            time.sleep(_NOTICE_S)

    def silent(self) -> list[str]:
        """Those that have called, and no longer answer."""
        return sorted({one.hello.identity.host for one in self._registry.ranks() if one.is_silent})

    def hide_ranks_for_want_of_the_key(self) -> bool:
        ranks = self._registry.ranks()
        has_all = ranks and len({rank.number for rank in ranks}) >= world_size(ranks)
        return not has_all and bool(self._handovers.is_under_way or self._for_want_of_the_key())

    def investigate(self) -> None:
        """Checks once, on a few hosts that have not called, whether hvd-debug is installed."""
        after_s = _ASK_AFTER_S if self._registry.everyone() else _ASK_ANYWAY_S
        if time.monotonic() - self._registry.joined_at >= after_s:
            for host in self._never_heard()[:_MOST_ASKED]:
                if host not in self._lacks_us:
                    self._lacks_us[host] = in_background(partial(_lacks_us, host))

    def _for_want_of_the_key(self) -> Absence | None:
        if self.peers.key_advice:
            why = "whoever listens on the port of the job's leading `run` does not have our key"
            return absent(Absence.ELSEWHERE, why, self.peers.key_advice)
        return self._handovers.refusal

    def why_ranks_are_missing(self) -> Absence:
        silent = self._never_heard() if self._lacks_us else []
        answers = {h: f.result() for h, f in self._lacks_us.items() if f.done() and h in silent}
        absence = self._for_want_of_the_key() or absent(Absence.ELSEWHERE, *self._why(answers))
        absence.host = silent[0] if len(silent) == 1 and answers else ""
        return absence

    def _why(self, lacks_us: dict[str, bool | None]) -> tuple[str, str]:
        how_to_call = (
            "check that the launcher passes PYTHONPATH and HVD_DEBUG_* on, and that no firewall "
            f"closes port {self._port and self._port.number} of {socket.gethostname()}."
        )
        if lacking := [host for host, is_missing in lacks_us.items() if is_missing]:
            return f"hvd-debug is not installed on {', '.join(lacking)}", _INSTALL
        if lacks_us and None not in lacks_us.values():
            why = f"hvd-debug is installed on {', '.join(lacks_us)}, but no sidecar has called"
            return why, f"If its ranks have started, {how_to_call}"
        if self.peers.advice:
            why = "it is not on this host, and no `hvd-debug run` on another has brought it in"
            return why, f"Start the job with `hvd-debug run` on every host. {self.peers.advice}"
        if self._port is None:
            why = "it has no sidecar, and no process on this host was found to be that rank"
            remedy = "If it has ended, see the job's output; if it is on another host, use "
            return why, remedy + "`hvd-debug snapshot -H`."
        why = "no sidecar has called; hvd-debug may not be installed on its host"
        return why, f"If it is, {how_to_call}"

    def _never_heard(self) -> list[str]:
        called = {short_name(rank.hello.identity.host) for rank in self._registry.everyone()}
        called |= {link.address for link in self._registry.links()}
        return [host for host in self._named if short_name(host) not in called]


def _lacks_us(host: str) -> bool | None:
    """Asked over ssh. None if that gives no answer."""
    test = ["/bin/sh", "-c", f'[ -x "$0" ] && [ -d "$1" ] || exit {_NOT_THERE}']
    status, _ = over_ssh(host).run([*test, sys.executable, attach.BOOTSTRAP])
    if status == _NOT_THERE:
        say(f"not installed on {host}, whose ranks will train unwatched. {_INSTALL}")
    return {0: False, _NOT_THERE: True}.get(status)
