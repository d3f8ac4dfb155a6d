"""Why a probe could not read something."""

from __future__ import annotations

import os
from pathlib import Path

from hvd_debug_proto.report_pb2 import Gap


class Unreadable(Exception):
    def __init__(self, why: str, remedy: str = "") -> None:
        super().__init__(why, remedy)
        self.why = why
        self.remedy = remedy

    def gap(self, what: str) -> Gap:
        return Gap(what=what, why=self.why, remedy=self.remedy)


class Denied(Unreadable):
    """The kernel does not let us read the process."""


def ptrace_scope() -> int | None:
    """Yama's setting, or None on a kernel without Yama."""
    try:
        return int(Path("/proc/sys/kernel/yama/ptrace_scope").read_text())
    except OSError:
        return None


def denied(pid: int) -> Denied:
    try:
        others = os.stat(f"/proc/{pid}").st_uid != os.geteuid()
    except OSError:
        others = False
    return explain_denial(root=os.geteuid() == 0, others=others, scope=ptrace_scope())


def explain_denial(*, root: bool, others: bool, scope: int | None) -> Denied:
    if scope == 3:
        return Denied("kernel.yama.ptrace_scope is 3", "Only a reboot lowers it; ask your admin.")
    if others and not root:
        return Denied("the process belongs to another user, or is not dumpable", "Use sudo.")
    if scope == 1 and not root:
        return Denied(
            "kernel.yama.ptrace_scope is 1", "Use sudo, or start the job with `hvd-debug run`."
        )
    if scope == 2 and not root:
        return Denied("kernel.yama.ptrace_scope is 2", "Use sudo.")
    return Denied(
        "the kernel refuses to let us read the process",
        "In a container, add the SYS_PTRACE capability, or start the job with `hvd-debug run`.",
    )
