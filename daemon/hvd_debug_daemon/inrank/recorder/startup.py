"""Records a library's start-up, which every rank must reach, and makes the process a rank there.

It is all that we record of JAX and TensorFlow, whose collectives run inside compiled programs.
"""

from __future__ import annotations

import os

from .. import rendezvous
from . import session
from .layout import STARTUP
from .wrapping import Call, replace, wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def record_startup(
    original: Any, library: str, name: str, numbers: Callable[[Call], Any] = lambda _: ()
) -> Any:
    """`numbers` picks the rank and the world size out of the call's arguments, if it can."""

    def before(call: Call) -> None:
        ring = session.ring(*numbers(call))
        if ring is not None:
            ring.set_started(library, False)
            call.open(ring, STARTUP)

    def after(call: Call) -> None:
        if call.slots:
            call.ring.set_started(library)

    return wrap(original, before, after, library, name)


def attach_jax(module: Any) -> None:
    def numbers(call: Call) -> tuple[object, object]:
        rendezvous.note(call.argument(1, "coordinator_address"))
        return call.argument(3, "process_id"), call.argument(2, "num_processes")

    # The public function is bound under several names; all of them end in this method.
    state = getattr(module, "State", object)
    replace(state, "initialize", record_startup, "jax", "jax.distributed.initialize", numbers)


def attach_tensorflow(module: Any) -> None:
    def numbers(call: Call) -> tuple[object, ...]:
        resolver, util = call.argument(1, "cluster_resolver"), module.multi_worker_util
        cluster, job = resolver.cluster_spec(), resolver.task_type
        if job not in ("chief", "worker"):
            return ()
        return util.id_in_cluster(cluster, job, resolver.task_id), util.worker_count(cluster, job)

    extended = getattr(module, "CollectiveAllReduceExtended", object)
    name = "MultiWorkerMirroredStrategy"
    replace(extended, "_initialize_multi_worker", record_startup, "tensorflow", name, numbers)
    # Become a rank at import, so that an error before the strategy is made is recorded too.
    parsed = rendezvous.tf_workers(os.environ.get("TF_CONFIG", ""))
    if parsed:
        session.folder(parsed[0], len(parsed[1]))
