"""Under `torchrun --max-restarts 1`: rank 1 fails in the first attempt, and then all goes well."""

import os
import time
from pathlib import Path

rank, attempt = os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]
Path(f"up-{attempt}-{rank}").touch()
while not Path(f"go-{attempt}").exists():
    time.sleep(0.05)
if attempt == "0" and rank == "1":
    raise ValueError("a bad shard")  # CULPRIT
if attempt == "0":
    time.sleep(1000)
