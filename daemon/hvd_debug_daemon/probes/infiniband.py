"""The state and the error counters of the host's InfiniBand and RoCE ports, from sysfs."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from hvd_debug_proto.surroundings_pb2 import Port

from . import shared

ROOT = Path("/sys/class/infiniband")
# Each of these counts a link that broke, a damaged packet, or a peer that did not answer.
# Others, such as port_xmit_wait, also rise on a healthy link that is busy.
_ERROR_COUNTERS = (
    "counters/link_downed",
    "counters/link_error_recovery",
    "counters/port_rcv_errors",
    "counters/symbol_error",
    "hw_counters/local_ack_timeout_err",
    "hw_counters/packet_seq_err",
    "hw_counters/req_transport_retries_exceeded",
)
_MAX_PORTS = 64


class PortHistory:
    """The counters run from the host's boot, so only their rise since `start` says anything."""

    def __init__(self) -> None:
        self.has_started = False
        self._first: dict[str, Port] = {}

    def start(self) -> None:
        self.has_started = True
        self._first = shared.once("ports", _read_ports)

    def read(self) -> list[Port]:
        ports = []
        gone = dict.fromkeys(self._first, Port(state="GONE"))
        for name, now in (gone | shared.once("ports", _read_ports)).items():
            first = self._first.get(name, Port())
            ports.append(Port(name=name, state=now.state, first_state=first.state))
            for counter, count in now.new_errors.items():
                if (rise := count - first.new_errors.get(counter, count)) > 0:
                    ports[-1].new_errors[counter] = rise
        return ports


def _read_ports() -> dict[str, Port]:
    """Their errors are those since the host's boot."""
    ports = {}
    for folder in sorted(ROOT.glob("*/ports/*"))[:_MAX_PORTS]:
        with suppress(OSError):
            state = (folder / "state").read_text().rpartition(":")[2].strip()  # "4: ACTIVE"
            port = ports[f"{folder.parent.parent.name}:{folder.name}"] = Port(state=state)
            for counter in (folder / name for name in _ERROR_COUNTERS):
                with suppress(OSError, ValueError):  # a driver may lack it, or answer "N/A"
                    port.new_errors[counter.name] = int(counter.read_text())
    return ports
