"""How long an operation may be pending under `run` before it counts as hung."""

from __future__ import annotations

from collections.abc import Mapping

from ..inrank.variables import STALL_AFTER

_HOROVOD_CHECK_S = 60.0
_GLOO_TIMEOUT_S = 30.0
_SHARE_OF_TIMEOUT = 2 / 3


def of(variables: Mapping[str, str]) -> float:
    """Takes it from a rank's environment, where horovodrun also puts its own options."""

    def seconds(name: str) -> float:
        try:
            return max(0.0, float(variables.get(name, "")))
        except ValueError:
            return 0.0

    timeouts = [seconds("HOROVOD_STALL_SHUTDOWN_TIME_SECONDS")]
    if variables.get("HOROVOD_CONTROLLER", "").lower() == "gloo":
        timeouts.append(seconds("HOROVOD_GLOO_TIMEOUT_SECONDS") or _GLOO_TIMEOUT_S)
    check_s = seconds("HOROVOD_STALL_CHECK_TIME_SECONDS") or _HOROVOD_CHECK_S
    return seconds(STALL_AFTER) or min([check_s, *(s * _SHARE_OF_TIMEOUT for s in timeouts if s)])
