"""Three torch.distributed ranks with one fault: `c10d_faults.py CASE [healthy]`.

`c10d_faults.py all healthy` runs every twin.
"""

import os
import signal
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from gloo_exit import wait_for_gloo

rank = int(os.environ["RANK"])
FAULTY = "healthy" not in sys.argv


def fault_on(culprit):
    if FAULTY and rank == culprit:
        open("armed", "w").close()
    return FAULTY and rank == culprit


def join():
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    dist.barrier()


def model():
    join()
    return torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2))


def never_joins():
    if fault_on(2):
        time.sleep(3600)  # CULPRIT
    join()


def lags_under_ddp():
    network = model()
    for step in range(5):
        if step == 3 and fault_on(0):
            time.sleep(3600)  # CULPRIT
        network(torch.ones(2, 4)).sum().backward()


def sticks_in_a_backward_hook():
    def hook(_):
        if fault_on(1):
            time.sleep(3600)  # CULPRIT

    replica = model()  # its gradients are reduced only while it lives
    output = replica(torch.ones(2, 4))
    output.register_hook(hook)
    output.sum().backward()


def lags_in_a_subgroup():
    join()
    pair = dist.new_group([1, 2])
    if fault_on(2):
        time.sleep(3600)  # CULPRIT
    if rank:
        dist.all_reduce(torch.ones(2), group=pair)
    dist.barrier()


def skips_the_backward_pass():
    replica = model()
    loss = replica(torch.ones(2, 4)).sum()
    if not fault_on(1):
        loss.backward()
    dist.barrier()  # CULPRIT


def has_another_root():
    join()
    dist.broadcast(torch.ones(2), src=1 if fault_on(2) else 0)  # CULPRIT
    dist.barrier()


def receives_first():
    join()
    if rank == 0 or (rank == 1 and fault_on(1)):
        dist.recv(torch.ones(1), src=1 - rank)  # CULPRIT
    elif rank == 1:
        dist.send(torch.ones(1), dst=0)
    dist.barrier()


def lags_until_a_peer_times_out():
    join()
    hasty = dist.new_group(timeout=timedelta(seconds=8 if FAULTY and rank == 0 else 600))
    if fault_on(2):
        time.sleep(3600)  # CULPRIT
    dist.all_reduce(torch.ones(2), group=hasty)


def raises():
    join()
    if fault_on(1):
        raise TimeoutError("the download timed out")  # CULPRIT
    dist.all_reduce(torch.ones(2))


def exits_early():
    join()
    if fault_on(2):
        sys.exit(0)  # CULPRIT
    dist.all_reduce(torch.ones(2))


def is_killed():
    join()
    if fault_on(1):
        os.kill(os.getpid(), signal.SIGKILL)
    dist.all_reduce(torch.ones(2))


FUNCTIONS = [value for value in list(vars().values()) if type(value) is type(fault_on)]
CASES = FUNCTIONS[FUNCTIONS.index(never_joins) :]
for case in CASES:
    if sys.argv[1] in (case.__name__, "all"):
        case()
wait_for_gloo()
