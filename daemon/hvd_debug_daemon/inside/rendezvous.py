"""Where the ranks of a job that is started once on each host meet, as they themselves were told."""

from __future__ import annotations

import re

_ON_THE_COMMAND_LINE = re.compile(r"(?:tcp://|--coordinator(?:[-_]address)?[= ])(\S+:\d+)")


def of(variables: dict[str, str], command: list[str]) -> str:
    """HOST:PORT, or nothing."""
    if variables.get("MASTER_ADDR") and variables.get("MASTER_PORT"):
        return f"{variables['MASTER_ADDR']}:{variables['MASTER_PORT']}"
    if variables.get("TF_CONFIG"):
        return _tensorflow_leader(variables["TF_CONFIG"])
    given = _ON_THE_COMMAND_LINE.search(" ".join(command))
    return variables.get("JAX_COORDINATOR_ADDRESS") or (given.group(1) if given else "")


def _tensorflow_leader(config: str) -> str:
    import json

    try:
        cluster = json.loads(config)["cluster"]
        tasks = cluster.get("chief") or cluster["worker"]
        return str(tasks["0"] if isinstance(tasks, dict) else tasks[0])
    except (ValueError, LookupError, TypeError, AttributeError):
        return ""
