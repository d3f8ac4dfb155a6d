"""One rank reads the shard with the large images, and the others wait for it at every step."""

import time

from mpi4py import MPI

comm = MPI.COMM_WORLD
IMAGE_SIZES = [1] * 24 + [2] * 12


def load_batch():
    shard = IMAGE_SIZES[comm.rank * 12 : (comm.rank + 1) * 12]
    time.sleep(0.002 * sum(shard))  # stands in for decoding them


def train_step():
    time.sleep(0.05)


began = time.monotonic()
for step in range(1, 601):
    load_batch()
    train_step()
    comm.allreduce(0.0)
    if comm.rank == 0 and step % 200 == 0:
        print(f"step {step}: {(time.monotonic() - began) / step * 1000:.0f} ms a step", flush=True)
