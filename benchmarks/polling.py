"""One look at many ranks: real sidecar streams that serve recorded reports, many to a process.

Each is a connection, so the controller raises its soft limit on files, as it does under `run`.
One rank in a hundred is in a process that is stopped once all the connections are warm.
"""

import multiprocessing
import os
import resource
import signal
import tempfile
import time

import grpc

from benchmarks.common import spread
from hvd_debug.controller.poll import poll
from hvd_debug.run.roster import Roster
from hvd_debug.run.server import serve
from hvd_debug_daemon import channels
from hvd_debug_daemon.inside import folders
from hvd_debug_daemon.service import SidecarService
from hvd_debug_daemon.uplink import Uplink
from hvd_debug_proto.service_pb2 import STACKS, Hello
from hvd_debug_proto.snapshot_pb2 import Job
from tests.builders import lagging_job
from tests.harness import until

PROCESSES = 4
ROUNDS = 3


def sidecars(folder, size, ranks):
    snapshot = lagging_job(size, tensors=500)
    socket = f"unix:{os.path.join(folder, folders.SOCKET)}"
    own_connection = [*channels.OPTIONS, ("grpc.use_local_subchannel_pool", 1)]
    route = channels.Route(lambda: grpc.insecure_channel(socket, own_connection))
    for rank in ranks:
        recorded = snapshot.reports[rank]
        recorded.parts.CopyFrom(snapshot.parts)
        service = SidecarService(lambda _, r=recorded: type(r).FromString(r.SerializeToString()))
        Uplink(
            route, Hello(identity=recorded.identity, root_pid=rank + 1), service.GetReport, print
        )
    signal.pause()


def look(size):
    """Seconds for a look that everyone answers, and for the first that some do not."""
    silent = size // 100
    shares = [
        range(size - silent, size),
        *(range(n, size - silent, PROCESSES) for n in range(PROCESSES)),
    ]
    with tempfile.TemporaryDirectory() as folder:
        roster = Roster("benchmark")
        serve(roster, None, folder)
        spawn = multiprocessing.get_context("spawn")
        hosts = [spawn.Process(target=sidecars, args=(folder, size, share)) for share in shares]

        def seconds(absent):
            start = time.perf_counter()
            snapshot = poll(roster.members(), Job(world_size=size), STACKS)
            assert (len(snapshot.reports), len(snapshot.absences)) == (size - absent, absent)
            return time.perf_counter() - start

        try:
            for host in hosts:
                host.start()
            until(lambda: len(roster.everyone()) == size)
            whole = min(seconds(0), seconds(0))
            os.kill(hosts[0].pid, signal.SIGSTOP)
            return whole, seconds(silent)
        finally:
            for host in hosts:
                host.kill()


if __name__ == "__main__":
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    for size in (128, 1024):
        whole, partial = zip(*(look(size) for _ in range(ROUNDS)))
        print(f"polling {size} sidecars: {spread(whole)}; with 1% silent {spread(partial)}")
