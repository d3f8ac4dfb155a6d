"""Which rank a process belongs to, from its environment and its ancestors.

Wrapper shells and DataLoader workers inherit a rank's variables, so a rank is a tree of
processes. Its top is the *root*.
"""

from __future__ import annotations

import os
from collections import namedtuple

# Each launcher's variables for the rank and the world size, the most specific first.
RANK_VARIABLES = {
    "HOROVOD_RANK": "HOROVOD_SIZE",
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "PMI_RANK": "PMI_SIZE",
    "RANK": "WORLD_SIZE",
    "SLURM_PROCID": "SLURM_STEP_NUM_TASKS",
}
LAUNCHERS = frozenset(
    {
        "horovod.runner.launch",
        "horovodrun",
        "hydra_pmi_proxy",
        "mpiexec",
        "mpiexec.hydra",
        "mpirun",
        "orted",
        "orterun",
        "prted",
        "prterun",
        "slurmstepd:",
        "srun",
        "torch.distributed.launch",
        "torch.distributed.run",
        "torchrun",
    }
)
OURS = frozenset({"hvd-debug", "hvd_debug", "hvd_debug_daemon"})

# `started` is in clock ticks since boot; with the pid it names one process for good.
Stat = namedtuple("Stat", "state parent started")
Place = namedtuple("Place", "rank world_size root")


def stat(pid: int) -> Stat:
    fields = stat_fields(pid)
    return Stat(fields[3], int(fields[4]), int(fields[22]))


def stat_fields(pid: int, name: str = "stat") -> list[str]:
    """Indexed by their numbers in proc(5), from 3. The name before them may hold anything."""
    return ["", "", "", *read_proc(pid, name).rpartition(")")[2].split()]


def read_proc(pid: int, name: str) -> str:
    with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
        return file.read().decode(errors="replace")


def environment(pid: int) -> dict[str, str]:
    """The environment that the process was started with."""
    pairs = (entry.partition("=") for entry in read_proc(pid, "environ").split("\0"))
    return {name: value for name, equals, value in pairs if equals}


def command(pid: int) -> list[str]:
    return read_proc(pid, "cmdline").rstrip("\0").split("\0")


def program(words: list[str]) -> str:
    """The name of what a command runs, looking through `python SCRIPT` and `python -m MODULE`."""
    name = os.path.basename(words[0].partition(" ")[0])
    if name.startswith("python"):
        name = os.path.basename(next((w for w in words[1:] if not w.startswith("-")), name))
    return "mpirun" if name.startswith(("mpirun.", "mpiexec.")) else name


def is_launcher(pid: int) -> bool:
    """It starts ranks, or is ours, and so is none even if a scheduler gave it a number."""
    return program(command(pid)) in LAUNCHERS | OURS


def place_of(pid: int) -> Place | None:
    """The rank whose tree holds this process, if any. Raises OSError if it cannot be read."""
    numbers = _numbers(environment(pid))
    if not numbers:
        return None
    while True:
        parent = stat(pid).parent
        try:
            inherited = _numbers(environment(parent))
            same_rank = _same_rank(inherited, numbers) and not is_launcher(parent)
        except OSError:  # init, or another user's daemon
            inherited, same_rank = {}, False
        if not same_rank:
            fresh = [value for name, value in numbers.items() if inherited.get(name) != value]
            rank, world_size = (fresh or list(numbers.values()))[0]
            return Place(rank, world_size, pid)
        pid, numbers = parent, inherited


def _numbers(variables: dict[str, str]) -> dict[str, tuple[int, int]]:
    """The (rank, world size) that each launcher gave; the size is 0 if it gave none."""
    numbers = {}
    for name, size_name in RANK_VARIABLES.items():
        rank, size = variables.get(name, ""), variables.get(size_name, "")
        if rank.isdecimal() and len(rank) < 7:
            numbers[name] = (int(rank), int(size) if size.isdecimal() and len(size) < 7 else 0)
    if "SLURM_STEP_NUM_TASKS" not in variables:
        numbers.pop("SLURM_PROCID", None)  # a batch script has it too, and is no rank
    return numbers


def _same_rank(parent: dict[str, tuple[int, int]], child: dict[str, tuple[int, int]]) -> bool:
    """The child adds no number of its own, though a wrapper may copy one: `RANK=$PMI_RANK`."""
    return all(
        any(rank == known and size in (0, known_size) for known, known_size in parent.values())
        for rank, size in child.values()
    )
