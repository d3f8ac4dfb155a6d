"""Four mpi4py ranks with one fault: `mpi_faults.py CASE`, or its twin `mpi_faults.py CASE healthy`.

`mpi_faults.py all healthy` runs every twin.
"""

import os
import queue
import signal
import sys
import threading
import time

import numpy
from mpi4py import MPI
from mpi4py.futures import MPICommExecutor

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
        time.sleep(2)  # of work, in which the others come to wait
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


def lags_behind_false_leads():
    """Heartbeats go on, rank 1 only polls, and rank 3 has sent its part of a large Waitall."""
    beats, done = world.Dup(), threading.Event()

    def beat():
        while not beats.allreduce(done.is_set(), MPI.LAND):
            time.sleep(0.3)

    heart = threading.Thread(target=beat)
    heart.start()
    if rank == 0:
        world.recv(tag=0), world.recv(tag=0)
        pairs = [(peer, tag) for peer in (2, 3) for tag in range(1, 251)]
        MPI.Request.Waitall([world.Irecv(numpy.empty(1), *pair) for pair in pairs])
        world.send("task", dest=1)
    elif rank == 1:
        while True:
            if world.Iprobe(source=0):
                world.recv(source=0)
                break
            time.sleep(0.05)
    else:
        world.send("ready", dest=0)
        time.sleep(0.5 * FAULTY)
        if fault_on(2):
            time.sleep(3600)  # CULPRIT
        for tag in range(1, 251):
            world.Send(numpy.ones(1), 0, tag)
        time.sleep(3600 * FAULTY)
    done.set()
    heart.join()


def skips_a_fence():
    window = MPI.Win.Allocate(8, comm=world)
    window.Fence()
    if not fault_on(1):
        window.Fence()
    world.Barrier()  # CULPRIT
    window.Free()


def keeps_a_lock():
    window = MPI.Win.Allocate(8, comm=world)
    if rank == 2:
        window.Lock(0)
        window.Put(numpy.ones(1), 0)
        window.Flush(0)
        if not fault_on(2):
            window.Unlock(0)
    world.Barrier()
    if rank == 1:
        window.Lock(0)
        window.Put(numpy.ones(1), 0)
        window.Unlock(0)
    world.Barrier()
    window.Free()


def task(number):
    if number == 3 and FAULTY:
        open("armed", "w").close()
        time.sleep(3600)
    return number


def has_a_stuck_task():
    with MPICommExecutor(world) as pool:
        if pool:
            list(pool.map(task, range(6)))


def works_beside_listeners_and_stop_flags():
    """No fault, and no message, until the file `release`."""
    control, batches = world.Dup(), queue.Queue(1)
    listener = threading.Thread(target=lambda: control.recv(source=rank ^ 1))
    stop = world.irecv(source=rank ^ 1)

    def prefetch():
        while FAULTY and not os.path.exists("release"):
            time.sleep(0.05)
            batches.put(True)
        batches.put(False)

    listener.start()
    threading.Thread(target=prefetch).start()
    open("armed", "w").close()
    while batches.get():
        stop.test()
    for comm in (control, world):
        comm.send("stop", dest=rank ^ 1)
    stop.wait(), listener.join()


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


FUNCTIONS = [value for value in list(vars().values()) if type(value) is type(fault_on)]
for case in FUNCTIONS:
    if sys.argv[1] in (case.__name__, "all") and case not in (fault_on, task):
        world.Barrier()
        case()
