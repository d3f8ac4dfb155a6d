"""What `monitor` takes on a host with 8 healthy ranks. Run it as root: the host is a namespace.

`python -m benchmarks.monitor [SECONDS]`. The default is long enough to include the full look that
a quiet job gets once in ten thresholds.
"""

import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import cpu_seconds
from tests.cluster import two_hosts
from tests.harness import HVD_DEBUG, until

STEPS = """
import time
from mpi4py import MPI
for step in range(10**9):
    time.sleep(0.2)
    MPI.COMM_WORLD.Barrier()
"""


def main(seconds):
    with tempfile.TemporaryDirectory() as folder, two_hosts(Path(folder)) as (host, _):
        host.start(["mpirun", "-np", 8, "python", "-c", STEPS])
        host.start([HVD_DEBUG, "monitor"])
        until(lambda: host.running("watcher"))
        time.sleep(35)  # past its start
        ours = host.running("monitor") + host.running("watcher")
        before = sum(map(cpu_seconds, ours))
        time.sleep(seconds)
        share = (sum(map(cpu_seconds, ours)) - before) / seconds
        memory = [process.memory_full_info() for process in ours]
    rss, pss = (sum(getattr(one, kind) for one in memory) / 1e6 for kind in ("rss", "pss"))
    print(f"{share:.2%} of a core; {rss:.0f} MB resident, {pss:.0f} MB as proportional set size")


main(float(sys.argv[1]) if sys.argv[1:] else 600)
