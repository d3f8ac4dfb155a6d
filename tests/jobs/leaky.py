"""A Horovod job that prints its secrets, and whose rank 1 then hangs beside one in its source."""

import os
import sys
import time
from pathlib import Path

import horovod.torch as hvd
import torch


def log_in(password):
    local_secret = "planted-in-a-" + "local".upper()
    print("logged in:", password, "api_key=planted-in-the-" + "output".upper(), flush=True)
    Path("armed").touch()
    while local_secret:
        time.sleep(0.5)  # CULPRIT


hvd.init()
print("arguments", *sys.argv[2::2], "and", os.environ["HF_TOKEN"], flush=True)
if hvd.rank() == 1:
    log_in(password="planted-in-the-SOURCE")
hvd.allreduce(torch.ones(1), name=f"attention.key.weight.{os.environ['HF_TOKEN']}")
