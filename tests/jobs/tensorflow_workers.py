"""A real MultiWorkerMirroredStrategy job. worker_faults.py describes its arguments."""

import gc
import json
import os

gc.disable()  # saves a quarter of the time that TensorFlow takes to import

import numpy as np
import tensorflow as tf
from worker_faults import (
    CASE,
    FAULT_STEP,
    PORTS,
    RANK,
    arm,
    before_joining,
    between_steps,
    is_due,
    steps,
    stick,
)

if "TF_CONFIG" not in os.environ:
    cluster = {"worker": [f"localhost:{port}" for port in PORTS]}
    task = {"type": "worker", "index": RANK}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": task})
before_joining()
strategy = tf.distribute.MultiWorkerMirroredStrategy()


def load(step):
    if is_due("callback", int(step)) or is_due("keras", int(step)):
        stick()
    return np.ones((2, 4), np.float32)


def multiply_for_ever(x):
    big = tf.fill([400, 400], tf.reduce_mean(x))
    return tf.while_loop(lambda m: m[0, 0] > 0, lambda m: [tf.tanh(m @ m)], [big])[0][:2, :4]


@tf.function
def train(step, file, is_long):
    def on_replica():
        x = tf.reshape(tf.numpy_function(load, [step], tf.float32), [2, 4])
        if is_long:
            x = multiply_for_ever(x)
        if file:
            x += tf.cast(tf.data.TextLineDataset(file).reduce(0, lambda n, _: n + 1), tf.float32)
        return tf.distribute.get_replica_context().all_reduce("sum", x)

    return strategy.run(on_replica)


def fit():
    def batches():
        for step in steps():
            yield (load(step),) * 2

    with strategy.scope():
        model = tf.keras.Sequential([tf.keras.layers.Dense(4, input_shape=[4])])
        model.compile("sgd", "mse")
    data = tf.data.Dataset.from_generator(batches, output_signature=(tf.TensorSpec([2, 4]),) * 2)
    model.fit(strategy.distribute_datasets_from_function(lambda _: data), steps_per_epoch=99)


def loop():
    for step in steps():
        between_steps(step)
        file = f"shard-{RANK}-{step}" if CASE == "dataset" else ""
        if file:
            if is_due("dataset", step):
                os.mkfifo(file)
                arm()
            else:
                open(file, "w").close()
        train(tf.constant(step), file, CASE == "long_step" and step == FAULT_STEP).numpy()


fit() if CASE == "keras" else loop()
