"""A real jax.distributed job. worker_faults.py describes its arguments."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from worker_faults import (
    CASE,
    FAULT_STEP,
    PORTS,
    RANK,
    SIZE,
    before_joining,
    between_steps,
    is_due,
    steps,
    stick,
)

before_joining()
jax.config.update("jax_cpu_collectives_implementation", "gloo")
jax.distributed.initialize(f"localhost:{PORTS[0]}", SIZE, RANK)
mesh = jax.sharding.Mesh(np.array(jax.devices()), ["workers"])
by_worker = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("workers"))


@jax.jit
def train(batch, is_long):
    big = jnp.ones((400, 400))
    big = jax.lax.while_loop(lambda m: is_long & (m[0, 0] > 0), lambda m: jnp.tanh(m @ m), big)
    return (batch * big[0, 0]).sum()


for step in steps():
    between_steps(step)
    if is_due("barrier", step):
        stick()
    if CASE == "barrier":
        multihost_utils.sync_global_devices("step")
    batch = jax.make_array_from_process_local_data(by_worker, np.ones(4, np.float32))
    loss = train(batch, CASE == "long_step" and step == FAULT_STEP)
    float(loss) if RANK else loss.block_until_ready()
