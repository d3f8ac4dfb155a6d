"""A job of sidecars with no ranks, to start under `run`: `stand_ins REPORT SIZE SILENT ROUTE`.

Each is the real service on a real stream of its own, and serves a copy of the recorded REPORT.
The last SILENT ranks are in a process of their own, whose pid goes into the file `silent`.
"""

import multiprocessing
import os
import resource
import signal
import sys
from pathlib import Path

from hvd_debug_daemon.inrank import variables
from hvd_debug_daemon.rpc import channels
from hvd_debug_daemon.sidecar.service import SidecarService
from hvd_debug_daemon.sidecar.uplink import Uplink
from hvd_debug_proto.report_pb2 import Identity, RankReport
from hvd_debug_proto.service_pb2 import Hello

RANKS_PER_PROCESS = 256
RANKS_PER_HOST = 8


def route_of(kind, number):
    """The controller admits 512 streams from an address, so two of this host's take turns."""
    if kind == "socket":
        return channels.route_to_controller(os.environ)
    own = os.environ[variables.ADDRESSES].split(",")[0]
    addresses = [own, f"127.0.0.1:{own.rpartition(':')[2]}"]
    return channels.route_over_tls([addresses[number % 2]], os.environ[variables.CERTIFICATE])


def stand_in(recorded, identity, route):
    def report(_):
        copy = RankReport.FromString(recorded)
        copy.identity.CopyFrom(identity)
        return copy

    hello = Hello(identity=identity, root_pid=identity.rank + 1, stall_after_s=60)
    return Uplink(route, hello, SidecarService(report).report, print)


def serve(file, size, ranks, kind):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    channels.OPTIONS.append(("grpc.use_local_subchannel_pool", 1))  # a connection for each
    recorded = Path(file).read_bytes()
    for rank in ranks:
        identity = Identity(rank=rank, world_size=size, host=f"node{rank // RANKS_PER_HOST}")
        stand_in(recorded, identity, route_of(kind, rank))
    signal.pause()


if __name__ == "__main__":
    file, size, silent, kind = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
    starts = range(0, size - silent, RANKS_PER_PROCESS)
    shares = [range(size - silent)[start : start + RANKS_PER_PROCESS] for start in starts]
    for share in [*shares, range(size - silent, size)]:
        process = multiprocessing.Process(target=serve, args=(file, size, share, kind))
        process.start()
    Path("silent").write_text(str(process.pid))
    Path("armed").touch()
