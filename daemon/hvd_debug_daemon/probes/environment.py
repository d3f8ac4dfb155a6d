"""A rank's environment, split into what ranks should share and what launchers set for each."""

from __future__ import annotations

import re

from ..inrank import procfs
from ..inrank.launchers import LAUNCHERS

_OF_THE_SESSION = r"(SSH|XDG|DBUS|HVD_DEBUG)_\w+|HOSTNAME|SHLVL|OLDPWD|_|TF_CONFIG"
_PER_RANK = re.compile("|".join([_OF_THE_SESSION, *(row.per_rank for row in LAUNCHERS)]))


def read(pid: int) -> tuple[dict[str, str], dict[str, str]]:
    """The common variables and the launcher's, as they were when the process started."""
    common: dict[str, str] = {}
    launcher: dict[str, str] = {}
    for name, value in procfs.environment(pid).items():
        (launcher if _PER_RANK.fullmatch(name) else common)[name] = value
    return common, launcher
