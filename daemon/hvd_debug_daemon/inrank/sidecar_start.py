"""Starts a rank's sidecar, where the job will not meet it.

On the host of `run`, the supervisor starts it. It is then no descendant of the job, so no tracer
follows it and no subreaper inherits it. Elsewhere the rank has to start it itself.
"""

from __future__ import annotations

import os

from . import launchers, procfs, rendezvous, runtime_dir
from .isolation import PrivateImports
from .variables import CONTROLLER, PYTHON, PYTHONPATH, RENDEZVOUS

# In the controller's folder: a FIFO that takes a line for each rank, which is its folder's path,
# and a file with the supervisor's pid and its `namespaces()`.
REQUESTS, PARENT = "sidecar-requests", "sidecar-parent"
# In a rank's folder, until the supervisor has read it: the command, an empty word, the variables.
REQUEST = "sidecar-request"

_FOR_THE_JOB_ONLY = {"LD_PRELOAD", "PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION", "TF_CONFIG"}
_FOR_ANY_PYTHON = {
    "PYTHONDONTWRITEBYTECODE",
    "PYTHONNOUSERSITE",
    "PYTHONPYCACHEPREFIX",
    "PYTHONUSERBASE",
}


def start(place: launchers.Place, folder: str) -> int:
    """Returns the pid of the sidecar or of its parent. Removes `folder` if there can be none."""
    variables = own_environment(dict(os.environ))
    variables["MALLOC_ARENA_MAX"] = "1"  # or glibc keeps freed memory apart for each thread
    variables[RENDEZVOUS] = rendezvous.of(dict(os.environ), procfs.command(os.getpid()))
    numbers = map(str, (place.rank, place.world_size, place.root))
    command = [variables.get(PYTHON, ""), "-m", "hvd_debug_daemon", folder, *numbers]
    if not os.path.isfile(command[0]):
        os.rmdir(folder)
        raise OSError(f"cannot start {command[0] or PYTHON}")
    try:
        return _ask_supervisor(command, variables, folder)
    except (OSError, ValueError):
        return _start_orphan(command, variables)


def own_environment(variables: dict[str, str]) -> dict[str, str]:
    """The job's variables, less those that would break a Python of ours or make it seem a rank."""
    own = {
        name: value
        for name, value in variables.items()
        if name not in _FOR_THE_JOB_ONLY
        and name not in launchers.RANK_VARIABLES
        and (name in _FOR_ANY_PYTHON or not name.startswith("PYTHON"))
    }
    return {**own, "PYTHONPATH": variables.get(PYTHONPATH, "")}


def namespaces() -> str:
    """Equal for two processes that see the same host name, pids, files, network and users."""
    kinds = ("uts", "pid", "mnt", "net", "user")
    return " ".join(os.readlink(f"/proc/self/ns/{kind}") for kind in kinds)


def _ask_supervisor(command: list[str], variables: dict[str, str], folder: str) -> int:
    """Does not wait for an answer, so a supervisor that is stuck cannot hold up the rank."""
    controller = variables.get(CONTROLLER, "")
    if not runtime_dir.belongs_to(controller, os.getuid()):
        raise OSError("no `run` on this host")
    with open(os.path.join(controller, PARENT), "rb") as file:
        supervisor, _, its_namespaces = file.read().decode().partition(" ")
    if its_namespaces != namespaces():
        raise OSError("the rank is in a container, where its sidecar must be too")
    # This fails if nobody reads, as when the supervisor has died.
    requests = os.open(os.path.join(controller, REQUESTS), os.O_WRONLY | os.O_NONBLOCK)
    try:
        words = [*command, "", *(f"{name}={value}" for name, value in variables.items())]
        with open(os.path.join(folder, REQUEST), "wb") as request:
            request.write(os.fsencode("\0".join(words)))
        os.write(requests, os.fsencode(f"{folder}\n"))
    finally:
        os.close(requests)
    return int(supervisor)


def _start_orphan(command: list[str], variables: dict[str, str]) -> int:
    # The shell orphans the sidecar, so the rank never meets it in wait(). In a session of its
    # own, with none of the rank's files, it holds no pipe or PMI socket open.
    with PrivateImports():
        from subprocess import DEVNULL, PIPE, run
    words = ["/bin/sh", "-c", '"$@" >/dev/null 2>&1 & echo $!', "sh", *command]
    shell = run(words, stdin=DEVNULL, stdout=PIPE, env=variables, cwd="/", start_new_session=True)
    return int(shell.stdout or 0)
