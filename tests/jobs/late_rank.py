"""A light job for any launcher: `late_rank.py mpi4py|torch|horovod RANK`.

That rank falls behind until the file `release` exists. Every rank creates `armed` beforehand, since
hosts may have no folder in common.
"""

import os
import sys
import time
from pathlib import Path

library, late = sys.argv[1], int(sys.argv[2])

if library == "mpi4py":
    from mpi4py import MPI

    rank, meet = MPI.COMM_WORLD.rank, lambda: MPI.COMM_WORLD.Barrier()
elif library == "torch":
    import torch.distributed as dist
    from start_line import start_together

    start_together()
    dist.init_process_group("gloo")
    rank, meet = dist.get_rank(), dist.barrier
else:
    import horovod.torch as hvd
    import torch
    from start_line import start_together

    start_together()
    hvd.init()
    rank, meet = hvd.rank(), lambda: hvd.allreduce(torch.ones(1), name="grad")

meet()
Path("armed").touch()
while rank == late and not os.path.exists("release"):
    time.sleep(0.5)  # CULPRIT
meet()
