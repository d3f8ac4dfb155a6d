"""`python -m hvd_debug_daemon FOLDER RANK WORLD_SIZE ROOT_PID`: see `inrank.sidecar_start`."""

import gc
import logging
import os
import shutil
import sys
from contextlib import suppress

from . import log
from .inrank.procfs import is_traced

# A tracer that follows forks, as `strace -f` does, would wait for us while we wait for the rank.
if is_traced(os.getpid()):
    sys.exit()

folder = sys.argv[1]
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"  # its handlers would stall each start of a reader
sys.modules["ssl"] = None  # type: ignore[assignment]  # asyncio does without; gRPC has its own
with suppress(OSError):  # `run` has already told the user that the log cannot be written
    log.start("sidecar")
keeps_folder = False
try:
    gc.disable()  # imports make no garbage, and the rank is starting on the same cores
    from .sidecar.main import run

    gc.freeze()
    gc.enable()
    keeps_folder = run(folder, *map(int, sys.argv[2:]))
except Exception:
    logging.getLogger(__package__).exception("the sidecar failed")
if not keeps_folder:
    shutil.rmtree(folder, ignore_errors=True)
os._exit(0)  # without waiting for a probe that is stuck in the kernel
