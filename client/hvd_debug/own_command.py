"""The path of the `hvd-debug` command, which we start again on other hosts."""

from __future__ import annotations

import os
import sys
import sysconfig


def own_command() -> str:
    started_as = sys.argv[0] if sys.argv else ""
    if os.path.basename(started_as) == "hvd-debug":
        return os.path.abspath(started_as)
    return os.path.join(sysconfig.get_path("scripts"), "hvd-debug")
