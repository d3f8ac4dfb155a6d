"""`python signal_witness.py LAUNCHER_PID WORD...` tells the wrapper which signals it has received.

A process cannot see whether a signal was sent to it alone. This one sits in the job's process
group with every signal blocked, so it gets those that were sent to the group or to every process,
and none that were sent to `hvd-debug run` alone. The WORDs are the job's command, so that a
`pkill -f train.py` which reaches the launcher reaches the witness too.

A question on standard input is two bytes: a tag and a signal's number. The answer is the tag, and
1 or 0. This file is run as a script, and must not import our packages.
"""

from __future__ import annotations

import os
import select
import signal
import sys
from contextlib import suppress

# Slurm and systemd signal one process after another, so ours may come a little later.
GRACE_S = 0.25
_TICK_S = 1.0
_FORGET_AFTER_TICKS = 10


def main(launcher: int) -> None:
    unclaimed: dict[int, int] = {}
    while True:
        _follow(launcher)
        if select.select([0], [], [], _TICK_S)[0]:
            question = os.read(0, 2)
            if not question:
                return
            tag, number = question
            os.write(1, bytes([tag, signal.sigtimedwait([number], GRACE_S) is not None]))
            unclaimed.pop(number, None)
        else:
            # A signal that the wrapper never got must not hide a later one that it does get.
            unclaimed = {number: unclaimed.get(number, 0) + 1 for number in signal.sigpending()}
            for number, ticks in unclaimed.items():
                if ticks >= _FORGET_AFTER_TICKS:
                    signal.sigtimedwait([number], 0)


def _follow(launcher: int) -> None:
    """Leaves the wrapper's process group if the launcher has, as `timeout` does."""
    with suppress(OSError):
        if os.getpgrp() not in (os.getpgid(launcher), os.getpid()):
            os.setpgid(0, 0)


if __name__ == "__main__":
    main(int(sys.argv[1]))
