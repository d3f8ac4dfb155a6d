"""One rank of two, which makes calls of many kinds and then dumps PyTorch's Flight Recorder.

Usage: flight_calls.py RANK. Rank 0 leaves two collectives unfinished, until `release` exists.
"""

import os
import pickle
import sys
import time

import torch
import torch.distributed as dist


def größe(tensor):
    for _ in range(3):
        dist.all_reduce(
            tensor,
        )


rank = int(sys.argv[1])
dist.init_process_group("gloo", f"file://{os.path.abspath('../store')}", rank=rank, world_size=2)
pair = dist.new_group([0, 1], group_desc="pair")
matrix = torch.ones(2, 3)
for _ in range(30):  # the ring is smaller
    größe(matrix)
(dist.send if rank else dist.recv)(matrix, 1 - rank)
dist.broadcast(torch.ones((1,) * 9, dtype=torch.int64), 0, group=pair)
dist.all_gather([torch.ones(5, dtype=torch.bfloat16) for _ in "ab"], torch.ones(5).bfloat16())
dist.barrier()


def finish():
    return [dist.all_reduce(matrix, async_op=True), dist.barrier(group=pair, async_op=True)]


def is_settled():
    """Gloo's thread marks an entry as ended just after its caller is told."""
    entries = pickle.loads(torch._C._distributed_c10d._dump_fr_trace())["entries"]
    return all(entry["retired"] for entry in entries)


while not is_settled():
    time.sleep(0.05)
work = finish() if rank == 0 else None
with open("dump.pickle", "wb") as file:
    file.write(torch._C._distributed_c10d._dump_fr_trace())
open("armed", "w").close()
while not os.path.exists("../release"):
    time.sleep(0.05)
for one in work or finish():
    one.wait()
open("finished", "w").close()
time.sleep(1000)
