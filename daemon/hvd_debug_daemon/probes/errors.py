"""Why a probe could not read something."""

from __future__ import annotations

import os
from pathlib import Path

from hvd_debug_proto.report_pb2 import Gap


class Unreadable(Exception):
    """A probe's failure. In a report it becomes a `Gap`."""

    def __init__(self, why: str, remedy: str = "") -> None:
        super().__init__(why, remedy)
        self.why, self.remedy = why, remedy

    def gap(self, what: str) -> Gap:
        return Gap(what=what, why=self.why, remedy=self.remedy)


def ptrace_scope() -> int | None:
    """Yama's setting, or None on a kernel without Yama."""
    try:
        return int(Path("/proc/sys/kernel/yama/ptrace_scope").read_text())
    except OSError:
        return None


def denied(pid: int) -> Unreadable:
    """Explains why the kernel does not let us read the process."""
    try:
        others = os.stat(f"/proc/{pid}").st_uid != os.geteuid()
    except OSError:
        others = False
    return explain_denial(root=os.geteuid() == 0, others=others, scope=ptrace_scope())


def explain_denial(*, root: bool, others: bool, scope: int | None) -> Unreadable:
    why = f"kernel.yama.ptrace_scope is {scope}"
    if scope == 3:
        return Unreadable(why, "Only a reboot lowers it; ask your admin.")
    if others and not root:
        return Unreadable("the process belongs to another user, or is not dumpable", "Use sudo.")
    if scope == 1 and not root:
        return Unreadable(why, "Use sudo, or start the job with `hvd-debug run`.")
    if scope == 2 and not root:
        return Unreadable(why, "Use sudo.")
    return Unreadable(
        "the kernel refuses to let us read the process",
        "In a container, add the SYS_PTRACE capability, or start the job with `hvd-debug run`.",
    )
