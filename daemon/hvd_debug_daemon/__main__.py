"""`python -m hvd_debug_daemon FOLDER RANK WORLD_SIZE ROOT_PID`, as started by `inrank.attach`."""

import gc
import os
import shutil
import sys

folder = sys.argv[1]
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"  # its handlers would stall each start of py-spy
sys.modules["ssl"] = None  # type: ignore[assignment]  # asyncio does without; gRPC has its own
try:
    gc.disable()  # imports make no garbage, and the rank is starting on the same cores
    from .sidecar.main import live

    gc.freeze()
    gc.enable()
    live(folder, *map(int, sys.argv[2:]))
finally:
    shutil.rmtree(folder, ignore_errors=True)
os._exit(0)  # without waiting for a probe that is stuck in the kernel
