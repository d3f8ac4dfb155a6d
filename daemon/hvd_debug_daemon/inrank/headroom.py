"""How many more threads and processes may be started before RLIMIT_NPROC or a pids cgroup refuses.

Ours count against the same limits as the job's, and the job must never be the one that fails.
"""

from __future__ import annotations

import os

from .procfs import read_proc

CGROUP_ROOT = "/sys/fs/cgroup"
# A sidecar runs only while this many tasks, and a quarter of the limit, stay free. The margin is
# wide because a job starts its thread pools and workers all at once.
RESERVE = 256


def shortage(reserve: int | None = None) -> str:
    """Names the limit that leaves fewer than `reserve` tasks free, or returns "" if none does.

    The default is the margin that a sidecar leaves to the job.
    """
    for name, limit, used in _limits():
        needed = max(RESERVE, limit // 4) if reserve is None else reserve
        if used is None:  # counting is slow, and a user has no more tasks than the host
            used = _tasks_on_host() if limit - _tasks_on_host() >= needed else _tasks_of_user()
        if limit - used < needed:
            return f"{name} allows {limit} processes and threads, and {used} are in use"
    return ""


def cgroups(pid: int, controller: str) -> list[str]:
    """The folders of the process's cgroup and of its ancestors, in version 1 and in version 2.

    Some may not exist: a container sees its own cgroup at the root.
    """
    folders = []
    for line in read_proc(pid, "cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        mounts = {controller} & set(controllers.split(",")) if controllers else ("", "unified")
        names = [name for name in group.split("/") if name]
        depths = range(len(names), -1, -1)
        folders += [os.path.join(CGROUP_ROOT, at, *names[:n]) for at in mounts for n in depths]
    return folders


def _limits() -> list[tuple[str, int, int | None]]:
    """The name, size and use of each limit. The use of RLIMIT_NPROC is left to be counted."""
    limits: list[tuple[str, int, int | None]] = []
    for folder in cgroups(os.getpid(), "pids") if os.path.exists("/proc/self/cgroup") else ():
        try:
            limit, used = (int(_read(f"{folder}/pids.{name}")) for name in ("max", "current"))
        except (OSError, ValueError):  # no such controller, or "max"
            continue
        limits.append(("the cgroup's pids.max", limit, used))
    # Importing `resource` in a rank would hide a module of the job's with that name.
    soft = read_proc(os.getpid(), "limits").partition("Max processes")[2].split()[0]
    if soft.isdecimal():
        limits.append(("`ulimit -u`", int(soft), None))
    return limits


def _tasks_on_host() -> int:
    return int(_read("/proc/loadavg").split()[3].partition("/")[2])


def _tasks_of_user() -> int:
    count, uid = 0, os.getuid()
    for name in filter(str.isdecimal, os.listdir("/proc")):
        try:
            tasks = os.stat(f"/proc/{name}/task")
        except OSError:  # it has just ended
            continue
        if tasks.st_uid == uid:
            count += tasks.st_nlink - 2  # a link for each thread, besides "." and ".."
    return count


def _read(path: str) -> str:
    with open(path, encoding="utf-8") as file:
        return file.read()
