"""What `run` adds to a job's start-up and to its training step: `overhead [ROUNDS]`."""

import statistics
import sys
import time

from benchmarks.common import interleaved, launch, spread, started
from tests.harness import HVD_DEBUG

RUN = [HVD_DEBUG, "run", "--"]
RANKS = 2
STEP_SECONDS = 5


def result_of(command):
    with started(command) as job:
        assert job.wait() == 0, job.output
        return float((job.folder / "result0").read_text())


def start_up(prefix):
    start = time.monotonic()
    return result_of([*prefix, *launch(RANKS, "starts")]) - start


def step_ms(prefix, framework):
    return 1000 * result_of([*prefix, *launch(RANKS, "steps", framework, STEP_SECONDS)])


def compare(title, unit, rounds, measure, *arguments):
    found = interleaved(
        rounds, ours=lambda: measure(RUN, *arguments), plain=lambda: measure([], *arguments)
    )
    more = statistics.median(found["ours"]) - statistics.median(found["plain"])
    share = more / statistics.median(found["plain"])
    print(f"{title}: {spread(found['ours'], unit)}; without us {spread(found['plain'], unit)}")
    print(f"  {more:+.2f} {unit}, {share:+.1%}", flush=True)


if __name__ == "__main__":
    rounds = int(sys.argv[1]) if len(sys.argv) > 1 else 7
    compare("start-up, to the end of hvd.init()", "s", rounds, start_up)
    compare("PyTorch step, 120 tensors", "ms", rounds, step_ms, "torch")
    compare("TensorFlow step, 120 tensors", "ms", rounds, step_ms, "tensorflow")
