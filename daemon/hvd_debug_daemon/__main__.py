"""`python -m hvd_debug_daemon FOLDER RANK WORLD_SIZE ROOT_PID`, as started by `inside.attach`."""

import os
import shutil
import sys

folder = sys.argv[1]
try:
    from .sidecar import live

    live(folder, *map(int, sys.argv[2:]))
finally:
    shutil.rmtree(folder, ignore_errors=True)
os._exit(0)  # without waiting for a probe that is stuck in the kernel
