"""`hvd-debug logs` beside `grep -c`, in CPU time: `logs [MEGABYTES [ROUNDS]]`."""

from __future__ import annotations

import os
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common import spread

WARNING = (
    b"[1,0]<stderr>:[2031-05-06 07:00:08.123456: W horovod/common/stall_inspector.cc:107] "
    b"One or more tensors were submitted to be reduced, gathered or broadcasted by subset of "
    b"ranks and are waiting for remainder of ranks for more than 60 seconds. This may indicate "
    b"that different ranks are trying to submit different tensors or that only subset of ranks "
    b"is submitting tensors, which will cause deadlock.\n"
    b"[1,0]<stderr>:Missing ranks:\n"
    b"[1,0]<stderr>:5: [allreduce.0.bias, allreduce.0.weight]\n"
)


def training_megabyte() -> bytes:
    rng = random.Random(0)
    lines = (
        f"[1,{step % 64}]<stdout>:2031-05-06 07:00:08 INFO Epoch 3 step {step} "
        f"loss={rng.random():.4f} accuracy={rng.random():.4f} images/sec: {rng.randrange(999)}\n"
        for step in range(12_000)
    )
    return "".join(lines).encode()[:999_999] + b"\n"


def run(command: list[str]) -> tuple[float, float]:
    """CPU seconds and peak megabytes. The output goes to a pipe: grep stops early for /dev/null."""
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 3):
        raise SystemExit(f"{command} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def compare(title: str, megabyte: bytes, megabytes: int, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "job.log")
        with log.open("wb") as file:
            file.writelines([megabyte] * megabytes + [WARNING] * 3)
            os.fsync(file)
        grep, ours, memory = [], [], 0.0
        for _ in range(rounds):
            grep.append(run(["grep", "-c", "Missing ranks", str(log)])[0])
            seconds, peak = run([sys.executable, "-m", "hvd_debug", "logs", "--json", str(log)])
            ours.append(seconds)
            memory = max(memory, peak)
    ratio = statistics.median(ours) / statistics.median(grep)
    print(f"{title:30} grep {spread(grep)}  logs {spread(ours)}  {ratio:5.1f}x  {memory:.0f} MB")


def main(megabytes: int = 1000, rounds: int = 5) -> None:
    training = training_megabyte()
    compare("training, then a stall", training, megabytes, rounds)
    compare("a passing stall each MB", WARNING + training, megabytes, rounds)
    flood = WARNING * (1_000_000 // len(WARNING))
    compare("only warnings, 1/100 the size", flood, max(megabytes // 100, 1), rounds)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
