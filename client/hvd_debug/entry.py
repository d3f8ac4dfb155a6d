"""Where the `hvd-debug` command starts."""

from __future__ import annotations

import sys


def main() -> None:
    if sys.argv[1:2] == ["snapshot"]:
        from . import thin_snapshot

        try:
            status = thin_snapshot.run(sys.argv[2:])
        except KeyboardInterrupt:
            sys.exit("\nAborted!")  # as click does
        if status is not None:
            sys.exit(status)
    from . import commands

    commands.main()
