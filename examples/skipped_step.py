"""A small MPI job with a common bug. docs/tutorial.md finds and fixes it."""

import math

from mpi4py import MPI

comm = MPI.COMM_WORLD


def loss_of(step):
    """Stands in for a training step. One batch of rank 1 is bad."""
    return math.nan if (comm.rank, step) == (1, 2) else 1 / (step + 1)


for step in range(4):
    loss = loss_of(step)
    if math.isnan(loss):
        continue
    mean = comm.allreduce(loss) / comm.size
    if comm.rank == 0:
        print(f"step {step}: loss {mean:.2f}", flush=True)

comm.barrier()
