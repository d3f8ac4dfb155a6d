"""The whole `snapshot` command on hung Horovod ranks, beside a shell loop of `py-spy dump`.

Ranks that wait spin. First they have all the cores, and then all but one.
Arguments name the cases to run, as in `unprepared-4`.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.common import interleaved, launch, spread, started
from tests.harness import HVD_DEBUG, SPINNING, causes

ROUNDS = 3
# The loop pauses each rank and so wakes the one that sleeps, as a suspension of the job would.
# It must then have slept for a threshold again, and a sidecar must have seen that.
SETTLE_S, SETTLE_WITH_SIDECARS_S = 5.5, 18
loop_ended_at = 0.0


def seconds(command, status):
    start = time.perf_counter()
    assert subprocess.run(command, capture_output=True).returncode == status
    return time.perf_counter() - start


def time_loop(command):
    global loop_ended_at
    taken_s, loop_ended_at = seconds(command, 0), time.monotonic()
    return taken_s


def time_snapshot(command, pause_s):
    time.sleep(max(loop_ended_at + pause_s - time.monotonic(), 0))
    return seconds(command, 3)


def compare(title, job, ranks, pause_s):
    py_spy, pids = Path(HVD_DEBUG).with_name("py-spy"), " ".join(str(rank.pid) for rank in ranks)
    loop = ["sh", "-c", f"for pid in {pids}; do {py_spy} dump --pid $pid; done"]
    snapshot = [HVD_DEBUG, "snapshot", "--pid", str(job.pid)]
    times = interleaved(
        ROUNDS, ours=lambda: time_snapshot(snapshot, pause_s), loop=lambda: time_loop(loop)
    )
    print(
        f"snapshot, {title}: {spread(times['ours'])}; py-spy loop {spread(times['loop'])}",
        flush=True,
    )


def measure(title, size=16, prefix=(), wrap=()):
    pause_s = SETTLE_WITH_SIDECARS_S if prefix or wrap else SETTLE_S
    with started([*prefix, *launch(size, "hangs", wrap=wrap)], SPINNING) as job:
        assert causes(job.hang(stall_after=5)) == [("lagging", [1])]
        ranks = [process for process in job.processes() if "PMI_RANK" in process.environ()]
        assert len(ranks) == size
        compare(f"{title}, no core free", job, ranks, pause_s)
        for thread in (thread for rank in ranks for thread in rank.threads()):
            os.sched_setaffinity(thread.id, sorted(os.sched_getaffinity(0))[1:])
        compare(f"{title}, one core free", job, ranks, pause_s)


CASES = {
    "run-16": {"prefix": [HVD_DEBUG, "run", "--stall-after", "3600", "--"]},
    "sidecars-16": {"wrap": [HVD_DEBUG, "sidecar", "--"]},
    "unprepared-16": {},
    "unprepared-4": {"size": 4},
}

if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        measure(name, **CASES[name])
