"""FSDP2 on Gloo. In its third step, rank 1 skips the backward pass."""

from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
model = torch.nn.Sequential(torch.nn.Linear(6, 6), torch.nn.Linear(6, 6))
for module in (*model, model):
    fully_shard(module, mesh=mesh)
for step in range(6):
    loss = model(torch.ones(2, 6)).sum()  # CULPRIT
    if step == 2 and dist.get_rank() == 1:
        Path("armed").touch()
        continue
    loss.backward()
