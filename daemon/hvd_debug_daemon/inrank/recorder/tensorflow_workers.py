"""TensorFlow's MultiWorkerMirroredStrategy: makes each worker a rank, and records its start-up.

Its collectives run inside graphs, where no wrapper can see them.
"""

from __future__ import annotations

import os

from .. import tf_config
from . import session
from .wrapping import Call, record_startup

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def attach(module: Any) -> None:
    extended = getattr(module, "CollectiveAllReduceExtended", None)
    if extended is None or not hasattr(extended, "_initialize_multi_worker"):
        return

    def numbers(call: Call) -> tuple[object, object]:
        resolver, util = call.argument(1, "cluster_resolver"), module.multi_worker_util
        cluster, job = resolver.cluster_spec(), resolver.task_type
        if job not in ("chief", "worker"):
            return None, None
        return util.id_in_cluster(cluster, job, resolver.task_id), util.worker_count(cluster, job)

    extended._initialize_multi_worker = record_startup(
        extended._initialize_multi_worker, "tensorflow", "MultiWorkerMirroredStrategy", numbers
    )
    # Become a rank at import, so that an error before the strategy is made is recorded too.
    parsed = tf_config.parse(os.environ.get("TF_CONFIG", ""))
    if parsed and len(parsed[1]) > 1:
        session.folder(parsed[0], len(parsed[1]))
