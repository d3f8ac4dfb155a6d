"""For how long `run` pauses the ranks of a healthy C job, at the default threshold."""

import re
import tempfile
import time
from pathlib import Path

from benchmarks.common import spread, started
from tests.compiled import MPICC, build
from tests.harness import HVD_DEBUG, SPINNING

SECONDS = 90
RANKS = 2

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        solver = build(MPICC, "solver.c", Path(folder, "solver"), "-g", "-O1")
        command = [HVD_DEBUG, "run", "--", "mpirun", "-np", RANKS, solver, "steps"]
        with started(command, {**SPINNING, "HVD_DEBUG_LOG": folder}) as job:
            job.armed()
            time.sleep(SECONDS)
            job.release()
            assert (job.wait(), job.bundles) == (0, [])
        log = "".join(file.read_text() for file in Path(folder).glob("*.log"))
    reads = re.findall(r"paused pid (\d+) for ([\d.]+) s", log)
    pauses = [float(seconds) * 1000 for _, seconds in reads if float(seconds)]
    worst = max(sum(float(s) for pid, s in reads if pid == rank) for rank, _ in reads)
    print(f"{len(reads)} reads, {len(pauses)} with a pause: {spread(pauses, 'ms')}")
    print(f"the rank that was paused most: {worst / SECONDS:.4%} of {SECONDS} s")
