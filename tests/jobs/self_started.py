"""Starts two ranks without a launcher. `self_started.py HOW LATE_RANK WHEN PORT`"""

import ctypes
import multiprocessing
import os
import sys
import time
from pathlib import Path

HOW, LATE, WHEN, PORT = sys.argv[1], int(sys.argv[2]), sys.argv[3], sys.argv[4]


def stick(rank, when):
    if (rank, when) == (LATE, WHEN):
        Path("armed").touch()
        time.sleep(1000)  # CULPRIT


def set_title(title):
    """Overwrites the command line, as the package setproctitle does."""
    start, end = map(int, Path("/proc/self/stat").read_text().rpartition(")")[2].split()[45:47])
    ctypes.memmove(start, title.encode().ljust(end - start, b"\0"), end - start)


def train(rank):
    import torch
    import torch.distributed as dist

    if HOW == "titled":
        set_title(f"Engine::Worker{rank}")
    if HOW == "variables":  # as Ray does, in an order that is not that of the ranks
        rank = 1 - rank
        os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=PORT)
    port = sys.argv[4 + rank] if HOW == "own_ports" else PORT
    if HOW == "own_ports":
        os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
        Path("armed").touch()
    stick(rank, "start")
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    dist.all_reduce(torch.ones(4))
    stick(rank, "step")
    dist.all_reduce(torch.ones(4))


def with_lightning():
    import lightning
    import torch

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch, index):
            stick(self.global_rank, "step" if index == 2 else "")
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    os.environ["MASTER_PORT"] = PORT
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", barebones=True)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(64, 4)))


if __name__ == "__main__" and HOW == "lightning":
    with_lightning()
elif __name__ == "__main__":
    context = multiprocessing.get_context("fork" if HOW in ("fork", "variables") else "spawn")
    if HOW == "fork":
        import torch.distributed  # noqa: F401

        context.Process(target=time.sleep, args=[1000]).start()  # a helper, which is no rank
    for index in range(2):  # what torch.multiprocessing.spawn does
        context.Process(target=train, args=[index]).start()
