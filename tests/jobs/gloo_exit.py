"""Lets a torch.distributed job exit cleanly just after a collective.

A Gloo thread frees a collective's tensors after the caller has gone on, and needs the GIL for
that. If Python has begun to exit by then, the rank aborts with "terminate called without an
active exception". `destroy_process_group()` is no cure: PyTorch 2.1 joins that thread while it
holds the GIL, and deadlocks.
"""

import time
from contextlib import suppress
from pathlib import Path


def wait_for_gloo():
    """Waits until all other threads sleep. It looks twice: one that awaits the GIL sleeps too."""
    quiet_looks = 0
    while quiet_looks < 2:
        time.sleep(0.02)
        with suppress(OSError):  # a thread has just ended
            states = [file.read_text() for file in Path("/proc/self/task").glob("*/status")]
            running = sum("(running)" in state for state in states)
            quiet_looks = quiet_looks + 1 if running == 1 else 0
