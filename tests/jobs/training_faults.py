"""What the training jobs share: `SCRIPT [FAULT]`. Each rank writes its weights to `resultRANK`.

Half-way, rank 1 has its fault, which the test ends. Every step after that prints more than a pipe
holds.
"""

import os
import signal
import sys
import time
from pathlib import Path

STEPS = 20


def until_released():
    while not os.path.exists("release"):
        time.sleep(0.05)


def stopped():
    os.kill(os.getpid(), signal.SIGSTOP)


def uninterruptible():
    """Until somebody opens `gate` for writing."""
    os.mkfifo("gate")
    opens = [(os.POSIX_SPAWN_OPEN, 0, "gate", os.O_RDONLY, 0)]
    os.posix_spawn("/bin/true", ["true"], {}, file_actions=opens)


def before_step(step, rank):
    if step == STEPS // 2 and rank == 1 and sys.argv[1:]:
        Path("armed").touch()
        globals()[sys.argv[1]]()


def print_much(step, rank):
    if step >= STEPS // 2 and rank == 0:
        print("#" * 100_000, flush=True)


def save(weights, rank):
    Path(f"result{rank}").write_text(str(weights))
