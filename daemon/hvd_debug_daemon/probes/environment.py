"""A rank's environment, split into what ranks should share and what launchers set for each."""

from __future__ import annotations

import re

from ..inrank import procfs
from ..inrank.launchers import LAUNCHERS, RANK_VARIABLES
from . import live_environment
from .memory import mapped_files

_OF_THE_SESSION = r"(SSH|XDG|DBUS|HVD_DEBUG)_\w+|HOSTNAME|SHLVL|OLDPWD|_|TF_CONFIG"
_PER_RANK = re.compile("|".join([_OF_THE_SESSION, *(row.per_rank for row in LAUNCHERS)]))


def read(pid: int) -> tuple[dict[str, str], dict[str, str]]:
    """Returns the common variables and the launcher's."""
    common: dict[str, str] = {}
    launcher: dict[str, str] = {}
    for name, value in _comparable(pid).items():
        (launcher if _PER_RANK.fullmatch(name) else common)[name] = value
    return common, launcher


def _comparable(pid: int) -> dict[str, str]:
    """The variables that the process was started with, unless it became a rank only later.

    Lightning's rank 0 starts the others with the variables that it has set meanwhile, and Ray
    overwrites the original ones. Such ranks can be compared only by the variables they have now.
    """
    started_with = procfs.environment(pid)
    if not started_with.keys().isdisjoint(RANK_VARIABLES):
        return started_with
    now = live_environment.read(pid, mapped_files(pid))
    return started_with if now.keys().isdisjoint((*RANK_VARIABLES, "LOCAL_RANK")) else now
