"""Trains a small model and writes its weights to `resultRANK`: `horovod_training.py [FAULT]`.

Half-way rank 1 has its fault, which the test ends. Every step after that prints more than a pipe
holds.
"""

import os
import signal
import sys
import time
from pathlib import Path

import horovod.torch as hvd
import torch

STEPS = 20


def until_released():
    while not os.path.exists("release"):
        time.sleep(0.05)


def stopped():
    os.kill(os.getpid(), signal.SIGSTOP)


def uninterruptible():
    """Until somebody opens `gate` for writing."""
    os.mkfifo("gate")
    opens = [(os.POSIX_SPAWN_OPEN, 0, "gate", os.O_RDONLY, 0)]
    os.posix_spawn("/bin/true", ["true"], {}, file_actions=opens)


hvd.init()
torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(5)))
sgd = torch.optim.SGD(model.parameters(), lr=0.01)
optimizer = hvd.DistributedOptimizer(sgd, named_parameters=model.named_parameters())
torch.manual_seed(hvd.rank())
for step in range(STEPS):
    if step == STEPS // 2 and hvd.rank() == 1 and sys.argv[1:]:
        Path("armed").touch()
        globals()[sys.argv[1]]()
    optimizer.zero_grad()
    model(torch.rand(8, 4)).square().sum().backward()
    optimizer.step()
    if step >= STEPS // 2 and hvd.rank() == 0:
        print("#" * 100_000, flush=True)
Path(f"result{hvd.rank()}").write_text(str([weights.tolist() for weights in model.parameters()]))
