"""Four mpi4py ranks with one fault: `mpi_faults.py CASE`, or its twin `mpi_faults.py CASE healthy`.

`mpi_faults.py all healthy` runs every twin.
"""

import os
import signal
import sys
import threading
import time

import numpy
from mpi4py import MPI

world = MPI.COMM_WORLD
rank = world.rank
FAULTY = "healthy" not in sys.argv


def fault_on(culprit):
    if FAULTY and rank == culprit:
        open("armed", "w").close()
    return FAULTY and rank == culprit


def raises():
    if fault_on(2):
        raise KeyError("shard 17")  # CULPRIT
    world.allreduce(1)


def exits_early():
    if fault_on(1):
        sys.exit(0)  # CULPRIT
    world.allreduce(1)


def is_killed():
    if fault_on(2):
        time.sleep(1)  # of work, in which the others come to wait
        os.kill(os.getpid(), signal.SIGKILL)
    world.allreduce(1)


def skips_a_barrier():
    if fault_on(1):
        world.bcast(None, root=0)  # CULPRIT
    world.Barrier()


def makes_a_step_too_many():
    if fault_on(3):
        world.Barrier()  # CULPRIT


def has_another_root():
    world.Bcast(numpy.ones(4), root=1 if fault_on(0) else 0)  # CULPRIT
    world.Barrier()


def receives_first():
    if rank in (1, 2):
        if fault_on(rank) or rank == 1:
            world.recv(source=3 - rank, tag=7)  # CULPRIT
        world.send("halo", dest=3 - rank, tag=7)
        if rank == 2:
            world.recv(source=1, tag=7)
    world.Barrier()


def worker_never_answers():
    """Ranks 1 and 3 have finished, which is no failure while the master listens to anyone."""
    if rank == 0:
        for _ in range(3):
            world.recv(source=MPI.ANY_SOURCE)
        return
    if fault_on(2):
        time.sleep(3600)  # CULPRIT
    world.send("result", dest=0)


def lags_in_a_grid():
    grid = world.Create_cart([2, 2])
    row, column = grid.Sub([False, True]), grid.Sub([True, False])
    if fault_on(3):
        time.sleep(3600)  # CULPRIT
    row.allreduce(1)
    column.allreduce(1)


def crosses_two_groups():
    one, other = world.Split(rank // 2), world.Split(rank // 2)
    if fault_on(3):
        one, other = other, one
    one.Barrier()  # CULPRIT
    other.Barrier()
    world.Barrier()


def lags_in_a_halo_exchange():
    """Each Waitall holds requests that have long been answered, and these accuse nobody."""
    neighbours = [peer for peer in (rank - 1, rank + 1) if 0 <= peer < world.size]
    for step in range(6):
        if step == 1 and fault_on(3):
            time.sleep(3600)  # CULPRIT
        requests = [world.Irecv(numpy.empty(4), peer) for peer in neighbours]
        requests += [world.Isend(numpy.ones(4), peer) for peer in neighbours]
        MPI.Request.Waitall(requests)


def lags_while_another_polls():
    if rank == 1:
        request = world.irecv(source=2)
        while not request.test()[0]:
            time.sleep(0.01)
    if fault_on(2):
        time.sleep(3600)  # CULPRIT
    if rank == 2:
        world.send("ready", dest=1)
    world.Barrier()


def lags_beside_its_listener():
    control = world.Dup()

    def listen():
        control.recv(source=0)

    listener = threading.Thread(target=listen)
    if rank == 2:
        listener.start()
    if fault_on(2):
        time.sleep(3600)  # CULPRIT
    world.Barrier()
    if rank == 0:
        control.send("stop", dest=2)
    if rank == 2:
        listener.join()


def idles_beside_working_peers():
    """No fault: rank 3 waits for as long as the others work, which is until the file `release`."""
    workers = world.Split(rank == 3)
    if rank == 3:
        open("armed", "w").close()
        world.recv(source=0)
        return
    while not workers.bcast(os.path.exists("release") or not FAULTY):
        time.sleep(0.05)
    if rank == 0:
        world.send("done", dest=3)


CASES = [value for value in list(vars().values()) if type(value) is type(fault_on)][1:]
for case in CASES:
    if sys.argv[1] in (case.__name__, "all"):
        world.Barrier()
        case()
