"""The evidence for "why this rank?": environment, versions, scripts, host, GPUs and connections.

What cannot be read again, as after the rank has ended, stays as it was last read.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from hvd_debug_proto.parts import add_variables
from hvd_debug_proto.report_pb2 import RankReport
from hvd_debug_proto.surroundings_pb2 import Connection, Gpu, Port, Surroundings

from ..probes import environment, gpus, host, source, versions
from ..probes.connections import ConnectionHistory
from ..probes.infiniband import PortHistory
from .probing import Probing


class HostContext:
    def __init__(self, probe: Probing) -> None:
        self._pid, self._probe = probe.pid, probe
        self._environment: tuple[dict[str, str], dict[str, str]] | None = None
        self._versions: dict[str, str] = {}
        self._versions_of: Mapping[str, int] | None = None
        self._scripts: dict[str, str] = {}
        self._host = Surroundings()
        self._gpus: list[Gpu] = []
        self._xids = gpus.XidListener()
        self._connection_history = ConnectionHistory()
        self._connections: list[Connection] = []
        self._port_history = PortHistory()
        self._ports: list[Port] = []

    def read(self, files: Mapping[str, int], scripts: Iterable[str]) -> None:
        pid, probe = self._pid, self._probe
        if (variables := probe("environment", lambda: environment.read(pid))) and any(variables):
            self._environment = variables
        is_known = files == self._versions_of
        if not is_known and (found := probe("versions", lambda: versions.read(pid, files))):
            self._versions, self._versions_of = found, files
        self._scripts = probe("scripts", lambda: source.checksums(pid, scripts)) or self._scripts
        self._host = probe("host", lambda: host.read(pid)) or self._host

    def listen_for_gpu_errors(self, files: Mapping[str, int]) -> None:
        if not self._port_history.has_started:
            self._probe("InfiniBand ports", self._port_history.start)
        if self._xids.is_due(list(files)):
            self._probe("gpus", self._xids.start)

    def read_devices(self, files: Mapping[str, int], *, connections: bool) -> None:
        """Reads the GPUs, connections and ports, which cost more, and so only for a report."""
        pid, probe = self._pid, self._probe
        self._gpus = probe("gpus", lambda: gpus.read(pid, list(files), self._xids)) or self._gpus
        self._connections, self._ports = [], []
        if connections:
            names = {one.address: one.name for one in self._host.interfaces}
            read = self._connection_history.read
            self._connections = probe("connections", lambda: read(pid, names)) or []
            self._ports = probe("InfiniBand ports", self._port_history.read) or []
        else:
            probe.gaps.pop("connections", None)

    def add_to(self, report: RankReport) -> None:
        if self._environment:
            report.environment = add_variables(report.parts, self._environment[0])
            report.launcher_variables.update(self._environment[1])
        if self._versions:
            report.versions = add_variables(report.parts, self._versions)
        if self._scripts:
            report.scripts = add_variables(report.parts, self._scripts)
        report.surroundings.CopyFrom(self._host)
        report.surroundings.gpus.extend(self._gpus)
        report.surroundings.connections.extend(self._connections)
        report.surroundings.ports.extend(self._ports)
