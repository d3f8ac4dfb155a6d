"""A real elastic job. Each worker keeps its place in `place-PID`, and sticks if `stick-PID` exists.

A new worker joins only once the file `hold` is gone, so a test can draw a reset out.
"""

import os
import time
from pathlib import Path

import horovod.torch as hvd
import torch


def anywhere(name):
    return hvd.allreduce(torch.tensor(float(os.path.exists(name))), name=name).item()


@hvd.elastic.run
def train(state):
    Path(f"place-{os.getpid()}").write_text(f"{hvd.rank()}/{hvd.size()}")
    while not anywhere("release"):
        time.sleep(3600 if os.path.exists(f"stick-{os.getpid()}") else 0.1)  # CULPRIT
        state.commit()


Path(f"place-{os.getpid()}").write_text("new")
while os.path.exists("hold"):
    time.sleep(0.1)
hvd.init()
train(hvd.elastic.TorchState(step=0))
