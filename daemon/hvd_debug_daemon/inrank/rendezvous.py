"""Finds a job's rendezvous address, by which the `run`s on its hosts find each other."""

from __future__ import annotations

_ADDRESS = r"(?:tcp://)?([^\s/]+:\d+)"
_ON_THE_COMMAND_LINE = r"(?:(?=tcp://)|--coordinator(?:[-_]address)?[= ])" + _ADDRESS

_given_in_code = ""


def note(address: object) -> None:
    """Keeps the address that the script passed to a library's start-up call."""
    import re  # not at the top: every Python of the job loads this module

    global _given_in_code
    found = re.match(_ADDRESS, address) if isinstance(address, str) else None
    if found:
        _given_in_code = found.group(1)


def of(variables: dict[str, str], command: list[str]) -> str:
    """Returns HOST:PORT, or an empty string."""
    if _given_in_code:
        return _given_in_code
    if variables.get("MASTER_ADDR") and variables.get("MASTER_PORT"):
        return f"{variables['MASTER_ADDR']}:{variables['MASTER_PORT']}"
    if variables.get("TF_CONFIG"):
        from . import tf_config  # loads json, which no other rank needs

        parsed = tf_config.parse(variables["TF_CONFIG"])
        return parsed[1][0] if parsed else ""
    import re

    given = re.search(_ON_THE_COMMAND_LINE, " ".join(command))
    return variables.get("JAX_COORDINATOR_ADDRESS") or (given.group(1) if given else "")
