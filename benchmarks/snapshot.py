"""The whole `snapshot` command on 16 hung Horovod ranks, beside a shell loop of `py-spy dump`."""

import subprocess
import time
from pathlib import Path

from benchmarks.common import interleaved, launch, spread, started
from tests.harness import HVD_DEBUG, causes

RANKS = 16
ROUNDS = 3


def seconds(command, status):
    start = time.perf_counter()
    assert subprocess.run(command, capture_output=True).returncode == status
    return time.perf_counter() - start


def compare(title, prefix):
    with started([*prefix, *launch(RANKS, "hangs")]) as job:
        assert causes(job.hang(stall_after=8)) == [("lagging", [1])]
        pids = " ".join(str(p.pid) for p in job.processes() if "PMI_RANK" in p.environ())
        py_spy = Path(HVD_DEBUG).with_name("py-spy")
        loop = ["sh", "-c", f"for pid in {pids}; do {py_spy} dump --pid $pid; done"]
        snapshot = [HVD_DEBUG, "snapshot", "--pid", str(job.pid)]
        times = interleaved(
            ROUNDS, ours=lambda: seconds(snapshot, 3), loop=lambda: seconds(loop, 0)
        )
    print(f"snapshot, {title}: {spread(times['ours'])}; py-spy loop {spread(times['loop'])}")


if __name__ == "__main__":
    compare("with sidecars", [HVD_DEBUG, "run", "--stall-after", "3600", "--"])
    compare("unprepared", [])
