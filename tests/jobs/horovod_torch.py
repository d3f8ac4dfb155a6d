"""Real PyTorch Horovod jobs: `horovod_torch.py CASE [healthy]`.

Each case trains for a few steps. At FAULT_STEP its fault begins, unless it is the healthy twin.
The case `on_request` runs one case after another, since a job takes long to start.
"""

import contextlib
import functools
import os
import queue
import re
import signal
import socket
import sys
import threading
import time
from pathlib import Path

import horovod.torch as hvd
import torch
from start_line import start_together

FAULT_STEP = 5
HEALTHY = "healthy" in sys.argv[2:]


def fault(step, *ranks):
    if HEALTHY or step != FAULT_STEP or hvd.rank() not in ranks:
        return False
    Path("armed").touch()
    return True


@contextlib.contextmanager
def until_signalled():
    """SIGUSR2 ends the block."""

    def interrupt(*_):
        raise InterruptedError

    with contextlib.suppress(InterruptedError):
        signal.signal(signal.SIGUSR2, interrupt)
        yield


def steps():
    """A healthy twin goes on until it is released, with one rank always a little late."""
    for step in range(10**9 if HEALTHY else 2 * FAULT_STEP):
        if HEALTHY:
            if step == FAULT_STEP:
                Path("armed").touch()
            if hvd.rank() == 1:
                time.sleep(0.2)
            if hvd.broadcast(torch.tensor(int(os.path.exists("release"))), 0, name="release"):
                return
        yield step


def average(name="grad", **options):
    return hvd.allreduce(torch.ones(3), name=name, **options)


def until_released():
    while not os.path.exists("release"):
        time.sleep(0.05)  # CULPRIT


def blocked_on_a_file():
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(10)))
    sgd = torch.optim.SGD(model.parameters(), lr=0.01)
    optimizer = hvd.DistributedOptimizer(sgd, named_parameters=model.named_parameters())
    for step in steps():
        if fault(step, 1):
            os.mkfifo("shard")
            Path("shard").read_bytes()  # CULPRIT
        optimizer.zero_grad()
        model(torch.ones(2)).sum().backward()
        optimizer.step()


def two_culprits():
    for step in steps():
        if fault(step, 1):
            server = socket.create_server(("127.0.0.1", 0))
            with until_signalled():
                socket.create_connection(server.getsockname()).recv(1)  # CULPRIT
        if fault(step, 2):
            with until_signalled():
                re.match(r"(x+x+)+y", "x" * 100)  # CULPRIT
        average()


def late_majority():
    for step in steps():
        if fault(step, 1, 2):
            with until_signalled():
                threading.Event().wait()  # CULPRIT
        average()


def slow_evaluation():
    for step in steps():
        if fault(step, 0):
            while not os.path.exists("release"):  # CULPRIT
                batch = torch.rand(300, 300)  # CULPRIT
                (batch @ batch).sort()  # CULPRIT
                sum(range(200_000))  # CULPRIT
        average()


class StuckDataset(torch.utils.data.Dataset):
    def __init__(self, is_stuck):
        self.is_stuck = is_stuck

    def __len__(self):
        return 2 * FAULT_STEP

    def __getitem__(self, index):
        if self.is_stuck and index == FAULT_STEP:
            Path("armed").touch()
            with until_signalled():
                time.sleep(3600)  # CULPRIT
        return index


def stuck_worker():
    for _ in torch.utils.data.DataLoader(StuckDataset(hvd.rank() == 1), num_workers=2):
        average()


def stuck_prefetch_thread():
    batches, signalled = queue.Queue(1), threading.Event()
    signal.signal(signal.SIGUSR2, lambda *_: signalled.set())

    def prefetch():
        for step in range(2 * FAULT_STEP):
            if fault(step, 1):
                signalled.wait()  # CULPRIT
            batches.put(step)

    threading.Thread(target=prefetch, daemon=True).start()
    for _ in range(2 * FAULT_STEP):
        batches.get()
        average()


def uninterruptible():
    for step in steps():
        if fault(step, 1):
            os.mkfifo("never")
            opens = [(os.POSIX_SPAWN_OPEN, 0, "never", os.O_RDONLY, 0)]
            os.posix_spawn("/bin/true", ["true"], {}, file_actions=opens)  # CULPRIT
        average()


def extra_collective():
    for step in steps():
        if fault(step, 0):
            hvd.allgather(torch.ones(1), name="metric")  # CULPRIT
        average()


def other_name():
    for step in steps():
        name = "loss_1" if fault(step, 2) else "loss"
        hvd.allreduce(torch.ones(3), name=name)  # CULPRIT


def stopped():
    for step in steps():
        if fault(step, 1):
            os.kill(os.getpid(), signal.SIGSTOP)  # CULPRIT
        average()


@functools.lru_cache
def process_set(*ranks):
    return hvd.add_process_set(list(ranks))


def chain():
    front, back = process_set(0, 1), process_set(1, 2)
    for step in steps():
        if fault(step, 2):
            with until_signalled():
                time.sleep(3600)  # CULPRIT
        for name, members in (("back", back), ("front", front)):
            if members.included():
                average(name, process_set=members)


def crossed_sets():
    pairs = [process_set(*ranks) for ranks in ([0, 1], [1, 2], [0, 2])]
    for step in steps():
        mine = [pair for pair in pairs if pair.included()]
        for pair in reversed(mine) if fault(step, 0) else mine:
            hvd.allreduce(torch.ones(1), name=f"pair{pair.ranks}", process_set=pair)  # CULPRIT


def lags_beside_a_joined_rank():
    for step in range(2 if hvd.rank() == 0 else 2 * FAULT_STEP):
        if fault(step, 2):
            with until_signalled():
                time.sleep(3600)  # CULPRIT
        average()
    hvd.join()


def long_join():
    """Healthy: rank 0 has run out of data, and the others work on."""
    while hvd.rank() != 0 and not average_of(os.path.exists("release")):
        Path("armed").touch()
        time.sleep(0.2)
    hvd.join()


def average_of(value):
    return hvd.allreduce(torch.tensor(float(value)), name="released").item()


def pauses():
    """Rank 1 waits for the file `release`, and the job then ends well."""
    for step in steps():
        if fault(step, 1):
            until_released()
        average()


def pauses_twice():
    for step in range(10**9):
        if step == FAULT_STEP and hvd.rank() == 1:
            until_released()
        if average_of(os.path.exists("again")):
            break
        time.sleep(0.05)
    if hvd.rank() == 0:
        time.sleep(3600)
    average()


def leaves_one_behind():
    """Once released, rank 0 submits an operation that rank 1 never does, and both work on."""
    while not average_of(os.path.exists("release")):
        Path("armed").touch()
    if hvd.rank() == 0:
        hvd.allreduce_async(torch.ones(1), name="left behind")
    while True:
        average()


def trains_until_released():
    """Trains the same 40 steps again and again, and prints each distinct result."""
    results = set()
    while not results or not average_of(os.path.exists("release")):
        torch.manual_seed(hvd.rank())
        weights = [torch.rand(4) for _ in range(30)]
        for _ in range(40):
            handles = [hvd.allreduce_async(w.sin(), name=f"w{n}") for n, w in enumerate(weights)]
            weights = [w + hvd.synchronize(handle) for w, handle in zip(weights, handles)]
        results.add(torch.cat(weights).double().sum().item().hex())
        Path("armed").touch()
    Path(f"result{hvd.rank()}").write_text(" ".join(sorted(results)))


def on_request():
    """Runs the `CASE [healthy]` in the file `request`, and goes on once `endedRANK` is gone."""
    global HEALTHY
    request = Path("request")
    while True:
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)
        while not request.exists():
            time.sleep(0.05)
        case, *options = request.read_text().split()
        HEALTHY = "healthy" in options
        globals()[case]()
        hvd.barrier()
        Path(f"ended{hvd.rank()}").touch()
        while Path(f"ended{hvd.rank()}").exists():
            time.sleep(0.05)


if __name__ == "__main__":
    start_together()
    if sys.argv[1] == "never_inits":
        if os.environ["PMI_RANK"] == "1":
            Path("armed").touch()
            until_released()
        hvd.init()
    else:
        # Older releases take no such argument.
        has_sets = sys.argv[1] in ("chain", "crossed_sets", "on_request")
        hvd.init(**({"process_sets": "dynamic"} if has_sets else {}))
        globals()[sys.argv[1]]()
