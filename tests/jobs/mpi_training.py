"""As horovod_training.py, but with mpi4py, which starts twenty times as fast."""

from mpi4py import MPI
from training_faults import STEPS, before_step, print_much, save

world = MPI.COMM_WORLD
weight = 1.0
for step in range(STEPS):
    before_step(step, world.rank)
    weight -= 0.01 * world.allreduce(weight * (step + world.rank))
    print_much(step, world.rank)
save(weight, world.rank)
