"""What `run` adds to a job's start-up and to its training step: `overhead [ROUNDS]`."""

import os
import statistics
import sys
import time

import psutil

from benchmarks.common import cpu_seconds, interleaved, launch, spread, started
from tests.harness import HVD_DEBUG

RUN = [HVD_DEBUG, "run", "--"]
CORES = len(os.sched_getaffinity(0))
RANKS = 2
STEP_SECONDS = 4
WATCHED_S = 20


def result_of(command):
    with started(command) as job:
        assert job.wait() == 0, job.output
        return float((job.folder / "result0").read_text())


def start_up(prefix, ranks):
    start = time.monotonic()
    return result_of([*prefix, *launch(ranks, "starts")]) - start


def step_ms(prefix, framework):
    return 1000 * result_of([*prefix, *launch(RANKS, "steps", framework, STEP_SECONDS)])


def compare(title, unit, rounds, measure, argument):
    found = interleaved(
        rounds, ours=lambda: measure(RUN, argument), plain=lambda: measure([], argument)
    )
    more = [ours - plain for ours, plain in zip(found["ours"], found["plain"])]
    share = statistics.median(more) / statistics.median(found["plain"])
    print(f"{title}: {spread(found['ours'], unit)}; without us {spread(found['plain'], unit)}")
    print(f"  more in each round: {spread(more, unit)}, {share:+.1%}", flush=True)


def our_cpu(framework):
    """The loss if every rank waited for all of it. Comparing runs cannot resolve so little."""
    with started([*RUN, *launch(RANKS, "steps", framework, 3600)]) as job:
        job.armed()
        time.sleep(5)
        ours = [psutil.Process(job.pid), job.supervisor(), *job.sidecars()]
        before = sum(map(cpu_seconds, ours))
        time.sleep(WATCHED_S)
        share = (sum(map(cpu_seconds, ours)) - before) / WATCHED_S
    print(f"  our {len(ours)} processes together take {share:.2%} of one core", flush=True)


if __name__ == "__main__":
    rounds = int(sys.argv[1]) if len(sys.argv) > 1 else 7
    for ranks in (max(CORES // 2, 1), CORES):
        title = f"start-up to the end of hvd.init(), {ranks} ranks on {CORES} cores"
        compare(title, "s", 2 * rounds, start_up, ranks)
    for framework in ("torch", "tensorflow"):
        compare(f"{framework} step, 120 tensors", "ms", rounds, step_ms, framework)
        our_cpu(framework)
