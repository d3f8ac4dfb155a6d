"""Rank 0 submits 20,000 tensors, and rank 1 none."""

import time
from pathlib import Path

import horovod.torch as hvd
import torch

hvd.init()
hvd.allreduce(torch.ones(1), name="first")
if hvd.rank() == 1:
    time.sleep(1000)  # CULPRIT
one = torch.ones(1)
handles = [hvd.allreduce_async(one, name=f"model.layers.{n}.weight") for n in range(20_000)]
Path("armed").touch()
hvd.synchronize(handles[0])
