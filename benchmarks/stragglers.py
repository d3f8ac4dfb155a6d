"""How soon `run` names a rank that is 15% slower, counted from the job's first steps."""

import time

from benchmarks.common import spread, started
from tests.harness import HVD_DEBUG, mpirun, torchrun

ROUNDS = 3
RANKS = 3


def launch(library, case):
    command = (torchrun if library == "torch" else mpirun)(RANKS, "uneven.py", library, case, 0.15)
    return [HVD_DEBUG, "run", "--", *command]


def seconds_to_name(library):
    with started(launch(library, "straggler")) as job:
        start = job.armed() and time.monotonic()
        job.says("straggler: rank 1 ")
        return time.monotonic() - start


if __name__ == "__main__":
    for library in ("mpi4py", "torch", "horovod"):
        times = [seconds_to_name(library) for _ in range(ROUNDS)]
        print(f"{library}: named after {spread(times, digits=0)}", flush=True)
