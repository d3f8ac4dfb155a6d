"""Makes the ranks on a host start together, however long each takes to import its framework.

On a busy machine that time differs by many seconds. A rank that waited so long for the others to
join would, rightly, be reported by a test's short threshold.
"""

import os
import time
from pathlib import Path

_LOCAL_SIZES = ("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE", "LOCAL_WORLD_SIZE")


def start_together(count=None):
    count = count or max(int(os.environ.get(name, 1)) for name in _LOCAL_SIZES)
    Path(f"ready-{os.getpid()}").touch()
    while len(list(Path().glob("ready-*"))) < count:
        time.sleep(0.05)
