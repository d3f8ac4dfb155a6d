"""Finds a job's rendezvous address, by which the `run`s on its hosts find each other."""

from __future__ import annotations

from .isolation import PrivateImports

_OPTIONS = ("--coordinator", "--coordinator-address", "--coordinator_address")
_MAX_TF_CONFIG = 1 << 20

_given_in_code = ""


def note(address: object) -> None:
    """Keeps the address that the script passed to a library's start-up call."""
    global _given_in_code
    if isinstance(address, str):
        _given_in_code = _host_and_port(address) or _given_in_code


def of(variables: dict[str, str], command: list[str]) -> str:
    """Returns HOST:PORT, or an empty string."""
    if _given_in_code:
        return _given_in_code
    if variables.get("MASTER_ADDR") and variables.get("MASTER_PORT"):
        return f"{variables['MASTER_ADDR']}:{variables['MASTER_PORT']}"
    if variables.get("TF_CONFIG"):
        parsed = tf_workers(variables["TF_CONFIG"])
        return parsed[1][0] if parsed else ""
    words = " ".join(command).replace("=", " ").split()
    given = (
        _host_and_port(word)
        for option, word in zip(["", *words], words)
        if option in _OPTIONS or "tcp://" in word
    )
    return variables.get("JAX_COORDINATOR_ADDRESS") or next(filter(None, given), "")


def _host_and_port(address: str) -> str:
    """`tcp://node:29500?rank=1` gives `node:29500`. Other kinds of URL give an empty string."""
    host, _, rest = address.rpartition("tcp://")[2].partition("/")[0].rpartition(":")
    port = rest[: len(rest) - len(rest.lstrip("0123456789"))]
    return f"{host}:{port}" if host and port else ""


def tf_workers(text: str) -> tuple[int, list[str]] | None:
    """The rank and every rank's address in TF_CONFIG, or None if it is no mirrored worker's.

    TensorFlow counts the chief first, then the workers. An evaluator joins no collective, and
    beside parameter servers no worker waits for another.
    """
    try:
        with PrivateImports():
            import json

            config = json.loads(text[:_MAX_TF_CONFIG])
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
