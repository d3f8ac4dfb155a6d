"""A healthy job under `run` gives no verdict, and its sidecars stay small: `soak [MINUTES]`.

The job has jitter, pauses on one rank below the threshold, and pauses on all ranks above it. For
one minute in five, busy loops starve it of CPU.
"""

import os
import subprocess
import sys
import time

import psutil

from benchmarks.common import launch, started
from tests.harness import HVD_DEBUG

THRESHOLD_S = 10
RANKS = 2
SAMPLE_S = 20


def used(sidecar):
    """Resident megabytes, and CPU seconds with those of its py-spy."""
    return sidecar.memory_info().rss / 1e6, sum(sidecar.cpu_times()[:4])


def starve(seconds):
    loop = ["timeout", str(seconds), "sh", "-c", "while :; do :; done"]
    return [subprocess.Popen(loop, start_new_session=True) for _ in range(2 * os.cpu_count())]


def main(minutes):
    run = [HVD_DEBUG, "run", "--stall-after", THRESHOLD_S, "--"]
    command = [*run, *launch(RANKS, "soak", 60 * minutes, THRESHOLD_S)]
    with started(command, {"HOROVOD_CYCLE_TIME": "10"}) as job:
        sidecars, samples, loops = job.armed().sidecars(), [], []
        while job.process.poll() is None:
            try:
                samples.append((time.monotonic(), [used(sidecar) for sidecar in sidecars]))
            except psutil.Error:
                break
            if len(samples) % (300 // SAMPLE_S) == 120 // SAMPLE_S:
                loops += starve(60)
            time.sleep(SAMPLE_S)
        for loop in loops:
            loop.wait()
        print(
            f"{minutes} minutes: exit status {job.wait()}, {job.output.count('HUNG')} hang verdicts"
        )
        (start, first), (end, last) = samples[len(samples) // 10], samples[-1]
        for before, after in zip(first, last):
            share = (after[1] - before[1]) / (end - start)
            print(f"  sidecar: {before[0]:.1f} MB, then {after[0]:.1f} MB; {share:.2%} of a core")
        if job.wait() or job.bundles:
            sys.exit(job.output[-4000:])


if __name__ == "__main__":
    main(float(sys.argv[1]) if len(sys.argv) > 1 else 30)
