"""A torch.distributed job of three ranks, in which rank 1 commits the fault that is named.

Usage: faults.py BACKEND CASE, under torchrun. The file `armed` marks the start of the fault.
"""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

BACKEND, CASE = sys.argv[1:]
RANK = int(os.environ["RANK"])
FAULT_STEP = 3


def start():
    if BACKEND == "gloo":
        dist.init_process_group("gloo")
        return torch.device("cpu")
    if torch.cuda.device_count() < int(os.environ["WORLD_SIZE"]):
        # NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts.
        os.environ.update(NCCL_HOSTID=f"rank{RANK}", NCCL_IB_DISABLE="1", NCCL_NET="Socket")
    device = torch.device("cuda", RANK % torch.cuda.device_count())
    torch.cuda.set_device(device)
    dist.init_process_group("nccl")
    return device


def is_fault(step):
    if (step, RANK) != (FAULT_STEP, 1):
        return False
    Path("armed").touch()
    return True


def laggard(step, tensor):
    if is_fault(step):
        time.sleep(1000)  # CULPRIT
    dist.all_reduce(tensor)


def others_run_ahead(step, tensor):
    if is_fault(step):
        time.sleep(1000)  # CULPRIT
    works = [dist.all_reduce(tensor.clone(), async_op=True) for _ in range(4)]
    for work in works:
        work.wait()


def other_collective(step, tensor):
    if is_fault(step):
        dist.broadcast(tensor, 0)  # CULPRIT
    dist.all_reduce(tensor)


def other_shape(step, tensor):
    dist.all_reduce(tensor.repeat(4096) if is_fault(step) else tensor)  # CULPRIT


def pipeline(step, tensor):
    if RANK > 0:
        dist.recv(tensor, RANK - 1)
    if is_fault(step):
        time.sleep(1000)  # CULPRIT
    if RANK < 2:
        dist.send(tensor, RANK + 1)
    dist.all_reduce(tensor)


def healthy(step, tensor):
    if RANK == 1:
        time.sleep(1)
    dist.all_reduce(tensor)


device = start()
for step in range(20):
    values = torch.ones(1024, device=device)
    globals()[CASE](step, values)
    values.sum().item()  # where a rank waits for NCCL
dist.destroy_process_group()
