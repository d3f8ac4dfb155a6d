"""Real TensorFlow Horovod jobs, in which rank 1 sticks: `horovod_tensorflow.py MODE`."""

import gc
import sys
import threading
from pathlib import Path

gc.disable()  # saves a quarter of the time that TensorFlow takes to import

import horovod.tensorflow as hvd
import numpy as np
import tensorflow as tf
from start_line import start_together

FAULT_STEP = 5
LAYERS = 6


def load(step):
    if step == FAULT_STEP and hvd.rank() == 1:
        Path("armed").touch()
        threading.Event().wait()  # CULPRIT
    return np.ones((2, 4), np.float32)


def dense_model():
    return tf.keras.Sequential([tf.keras.layers.Dense(4, input_shape=[4]) for _ in range(LAYERS)])


def graph():
    v1 = tf.compat.v1
    v1.disable_eager_execution()
    step = v1.placeholder(tf.int32, [])
    batch = tf.reshape(v1.py_func(load, [step], tf.float32), [2, 4])
    loss = tf.reduce_sum(dense_model()(batch) ** 2)
    train = hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(0.01)).minimize(loss)
    with v1.Session() as session:
        session.run(v1.global_variables_initializer())
        for number in range(2 * FAULT_STEP):
            session.run(train, {step: number})


def eager():
    for step in range(2 * FAULT_STEP):
        hvd.allreduce(tf.constant(load(step)), name="batch")


def keras():
    import horovod.tensorflow.keras as hvd_keras

    def batches():
        for step in range(2 * FAULT_STEP):
            yield (load(step),) * 2

    model = dense_model()
    optimizer = hvd_keras.DistributedOptimizer(tf.keras.optimizers.legacy.SGD(0.01))
    model.compile(optimizer, "mse")
    signature = (tf.TensorSpec([2, 4]),) * 2
    model.fit(tf.data.Dataset.from_generator(batches, output_signature=signature), verbose=0)


start_together()
hvd.init()
globals()[sys.argv[1]]()
