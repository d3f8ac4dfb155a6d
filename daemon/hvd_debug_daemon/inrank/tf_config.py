"""TF_CONFIG, from which MultiWorkerMirroredStrategy learns its workers and its own place."""

from __future__ import annotations

import json

MAX_LENGTH = 1 << 20


def parse(text: str) -> tuple[int, list[str]] | None:
    """The rank and every rank's address, or None if this is no mirrored worker's configuration.

    TensorFlow counts the chief first, then the workers. An evaluator joins no collective, and
    beside parameter servers no worker waits for another.
    """
    try:
        config = json.loads(text[:MAX_LENGTH])
        cluster, job, index = config["cluster"], config["task"]["type"], config["task"]["index"]
        chiefs, workers = _tasks(cluster.get("chief", ())), _tasks(cluster.get("worker", ()))
        first, own = {"chief": (0, chiefs), "worker": (len(chiefs), workers)}[job]
        index = int(index)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
        return None
    if cluster.get("ps") or not 0 <= index < len(own):
        return None
    return first + index, chiefs + workers


def _tasks(job: list[object] | dict[str, object]) -> list[str]:
    """A job lists its addresses, or maps indices to them."""
    addresses = [job[str(n)] for n in range(len(job))] if isinstance(job, dict) else job
    return [str(address) for address in addresses]
