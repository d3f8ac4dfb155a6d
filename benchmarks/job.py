"""The Horovod jobs that the benchmarks run: `job.py CASE [ARGUMENT...]`."""

import itertools
import os
import random
import sys
import time
from pathlib import Path


def torch_step(hvd, layers=60):
    import torch

    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(layers)))
    sgd = torch.optim.SGD(model.parameters(), lr=0.001)
    optimizer = hvd.DistributedOptimizer(sgd, named_parameters=model.named_parameters())

    def step():
        optimizer.zero_grad()
        model(torch.ones(4, 8)).sum().backward()
        optimizer.step()

    return step


def tensorflow_step(hvd, layers=60):
    import tensorflow as tf

    model = tf.keras.Sequential([tf.keras.layers.Dense(8, input_shape=[8]) for _ in range(layers)])

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(tf.ones([4, 8])))
        return hvd.DistributedGradientTape(tape).gradient(loss, model.trainable_variables)

    return step


def steps(framework):
    """Trains for ever. Rank 0 adds a byte to the file `steps` for each step."""
    hvd = __import__(f"horovod.{framework}", fromlist=["init"])
    hvd.init()
    step = globals()[f"{framework}_step"](hvd)
    with open("steps" if hvd.rank() == 0 else os.devnull, "wb", buffering=0) as count:
        for number in itertools.count():
            step()
            count.write(b".")
            if number == 20:
                Path("armed").touch()


def starts():
    import horovod.torch as hvd

    hvd.init()
    Path(f"result{hvd.rank()}").write_text(str(time.monotonic()))


def hangs(layers=2):
    import horovod.torch as hvd

    hvd.init()
    step = torch_step(hvd, int(layers))
    for number in range(10):
        if number == 5 and hvd.rank() == 1:
            Path("began").write_text(str(time.monotonic()))
            Path("armed").touch()
            time.sleep(3600)
        step()


def soak(seconds, threshold):
    """Healthy, with jitter, short pauses on one rank and long pauses on all."""
    import horovod.torch as hvd

    hvd.init()
    step, threshold = torch_step(hvd), float(threshold)
    common, own = random.Random(0), random.Random(hvd.rank())
    end = time.monotonic() + float(seconds)
    Path("armed").touch()
    while hvd.broadcast_object(time.monotonic() < end):
        chance, rank, share = common.random(), common.randrange(hvd.size()), common.random()
        if chance < 0.003:
            time.sleep(threshold * (1.5 + share))
        elif chance < 0.013 and rank == hvd.rank():
            time.sleep(threshold * 0.7 * share)
        time.sleep(own.uniform(0.2, 0.4))
        step()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
