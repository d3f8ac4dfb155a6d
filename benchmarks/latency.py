"""From the hang to the printed verdict under `run`, beside Horovod's stall inspector."""

import time

from benchmarks.common import interleaved, launch, spread, started
from tests.harness import HVD_DEBUG

THRESHOLD_S = 5
ROUNDS = 3


def delay(prefix, env, words):
    with started([*prefix, *launch(4, "hangs")], env) as job:
        job.armed().says(words)
        return time.monotonic() - float((job.folder / "began").read_text())


if __name__ == "__main__":
    run = [HVD_DEBUG, "run", "--stall-after", THRESHOLD_S, "--"]
    check = {"HOROVOD_STALL_CHECK_TIME_SECONDS": str(THRESHOLD_S)}
    times = interleaved(
        ROUNDS,
        ours=lambda: delay(run, {}, "HUNG for"),
        inspector=lambda: delay([], check, "Missing ranks"),
    )
    print(f"hang to verdict, at {THRESHOLD_S} s: {spread(times['ours'])}")
    print(f"  the stall inspector: {spread(times['inspector'])}")
