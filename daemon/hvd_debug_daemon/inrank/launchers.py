"""The launchers that we know, and the rank that a launcher has given to a process.

To support another launcher, add a row to `LAUNCHERS`.

Wrapper shells and DataLoader workers inherit a rank's variables, so a rank is a tree of
processes. The top of that tree is the rank's *root*.
"""

from __future__ import annotations

import os

from . import procfs


class Launcher:
    """Not a dataclass: every Python of the job loads this module, and that is slow to import."""

    rank = ""  # the variable with a process's rank
    size = ""  # the variable with the world size
    local_size = ""  # the variable with the number of ranks on this host
    commands: tuple[str, ...] = ()  # the programs that users start
    daemons: tuple[str, ...] = ()  # the programs that start the ranks on each host
    job: tuple[str, ...] = ()  # the variables that together name one launch, on every host
    job_option = ""  # or the option of its daemon that does
    address: tuple[str, ...] = ()  # patterns for a host and a number in that name, to meet at
    spawned = ""  # the variable that marks a process started by MPI_Comm_spawn
    per_rank = ""  # a pattern for the variables that it sets for each rank or each launch

    def __init__(self, **fields: str | tuple[str, ...]) -> None:
        vars(self).update(fields)


HOROVOD = Launcher(
    rank="HOROVOD_RANK",
    size="HOROVOD_SIZE",
    local_size="HOROVOD_LOCAL_SIZE",
    commands=("horovodrun", "horovod.runner.launch"),
    job=("HOROVOD_GLOO_RENDEZVOUS_ADDR", "HOROVOD_GLOO_RENDEZVOUS_PORT"),
    address=(r"^(\S+) (\d+)$",),
    per_rank=r"HOROVOD_(RANK|SIZE|LOCAL_\w+|CROSS_\w+|HOSTNAME)",
)
_PRRTE_NAMESPACE = r"^(?:prterun|mpirun|mpiexec)-(\S+)-(\d+)@"  # the number is the launcher's pid
OPEN_MPI = Launcher(
    rank="OMPI_COMM_WORLD_RANK",
    size="OMPI_COMM_WORLD_SIZE",
    local_size="OMPI_COMM_WORLD_LOCAL_SIZE",
    commands=("mpirun", "mpiexec", "orterun", "prterun"),
    daemons=("orted", "prted"),
    # Up to Open MPI 4 the namespace holds only 16 bits of hash, so mpirun's address is added.
    job=("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_hnp_uri"),
    address=(r"tcp://([\d.]+)[\d.,]*:(\d+)", _PRRTE_NAMESPACE),  # version 4, and version 5
    spawned="OMPI_PARENT_PORT",
    per_rank=r"(PRTE|ORTE)_\w+|OMPI_(?!MCA_(btl|pml|mtl|coll|osc|oob))\w+",
)
HYDRA = Launcher(  # MPICH and Intel MPI
    rank="PMI_RANK",
    size="PMI_SIZE",
    local_size="MPI_LOCALNRANKS",
    commands=("mpirun", "mpiexec"),
    daemons=("hydra_pmi_proxy", "hydra_bstrap_proxy"),
    job=("I_MPI_HYDRA_UUID",),
    job_option="--control-port",  # MPICH has no variable for it
    address=(r"([\w.-]+):(\d+)$",),
    spawned="PMI_SPAWNED",
    per_rank=r"(PMI|HYDRA|HYDI)_\w+|MPI_LOCAL\w+|MPIR_CVAR_CH3_INTERFACE_HOSTNAME"
    r"|GFORTRAN_UNBUFFERED_PRECONNECTED|I_MPI_(HYDRA_UUID|INFO_\w+|PIN_(INFO|MAPPING)|RETURN_\w+)",
)
TORCHRUN = Launcher(
    rank="RANK",
    size="WORLD_SIZE",
    local_size="LOCAL_WORLD_SIZE",
    commands=("torchrun", "torch.distributed.run", "torch.distributed.launch"),
    per_rank=r"(LOCAL_|GROUP_|ROLE_|NODE_|CROSS_)?RANK|LOCAL_WORLD_SIZE|TORCHELASTIC_\w+",
)
# These two give their ranks torchrun's variables.
ACCELERATE = Launcher(commands=("accelerate", "accelerate-launch", "accelerate.commands.launch"))
DEEPSPEED = Launcher(commands=("deepspeed",), daemons=("deepspeed.launcher.launch",))
JSRUN = Launcher(
    rank="JSM_NAMESPACE_RANK",
    size="JSM_NAMESPACE_SIZE",
    local_size="JSM_NAMESPACE_LOCAL_SIZE",
    commands=("jsrun",),
    daemons=("jsmd",),
    job=("LSB_JOBID", "PMIX_NAMESPACE"),
    per_rank=r"JSM_\w+",
)
SLURM = Launcher(
    rank="SLURM_PROCID",
    size="SLURM_STEP_NUM_TASKS",
    commands=("srun",),
    daemons=("slurmstepd:",),
    job=("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID"),
    per_rank=r"SLURMD?_\w+",
)
PALS = Launcher(  # HPE Cray's. It has no variable of its own for the size.
    rank="PALS_RANKID",
    size="PMI_SIZE",
    local_size="PALS_LOCAL_SIZE",
    commands=("aprun",),
    daemons=("palsd",),
    job=("PALS_APID",),
    per_rank=r"PALS_\w+",
)
PMIX = Launcher(
    rank="PMIX_RANK", job=("PMIX_NAMESPACE",), address=(_PRRTE_NAMESPACE,), per_rank=r"PMIX_\w+"
)

# The most specific first: a process may have the variables of several.
LAUNCHERS = (HOROVOD, OPEN_MPI, HYDRA, TORCHRUN, ACCELERATE, DEEPSPEED, JSRUN, SLURM, PALS, PMIX)

RANK_VARIABLES = tuple(launcher.rank for launcher in LAUNCHERS if launcher.rank)
DAEMONS = frozenset(name for launcher in LAUNCHERS for name in launcher.daemons)
PROGRAMS = DAEMONS.union(*(launcher.commands for launcher in LAUNCHERS))
OURS = frozenset({"hvd-debug", "hvd-debug-main", "hvd_debug", "hvd_debug_daemon"})


class Place:
    def __init__(self, rank: int, world_size: int, root: int) -> None:
        self.rank, self.world_size, self.root = rank, world_size, root


def split_command(words: list[str]) -> tuple[str, list[str]]:
    """The program that a command runs, and its arguments. For Python, its script or module."""
    name, rest = os.path.basename(words[0].partition(" ")[0]), words[1:]
    if name.startswith("python"):
        while rest and rest[0].startswith("-"):
            rest = rest[2 if rest[0] in ("-W", "-X") else 1 :]
        if rest:
            name, rest = os.path.basename(rest[0]), rest[1:]
    return "mpirun" if name.startswith(("mpirun.", "mpiexec.")) else name, rest


def program(words: list[str]) -> str:
    return split_command(words)[0]


def is_launcher(pid: int) -> bool:
    """True for a launcher and for our own programs, which are no ranks even if numbered."""
    return program(procfs.command(pid)) in PROGRAMS | OURS


def forget_own_rank() -> None:
    """For our own programs, whose children would inherit the number and be taken for ranks."""
    for name in RANK_VARIABLES:
        os.environ.pop(name, None)


def number(variables: dict[str, str], name: str) -> int | None:
    """A variable's value, if it is fit to be a rank or a count of ranks."""
    value = variables.get(name, "")
    return int(value) if value.isdecimal() and len(value) < 7 else None


def place_of(pid: int) -> Place | None:
    """The rank whose tree holds this process, if any. Raises OSError if it cannot be read."""
    numbers = _numbers(procfs.environment(pid))
    if not numbers:
        return None
    while True:
        parent = procfs.stat(pid).parent
        try:
            inherited = _numbers(procfs.environment(parent))
            same_rank = _same_rank(inherited, numbers) and not is_launcher(parent)
        except OSError:  # init, or another user's daemon
            inherited, same_rank = {}, False
        if not same_rank:
            fresh = [value for name, value in numbers.items() if inherited.get(name) != value]
            rank, world_size = (fresh or list(numbers.values()))[0]
            earlier = _ranks_of_earlier_worlds(pid)
            return Place(earlier + rank, 0 if earlier else world_size, pid)
        pid, numbers = parent, inherited


def _ranks_of_earlier_worlds(pid: int) -> int:
    """The offset for a rank that MPI_Comm_spawn started, since its world counts from 0 again.

    The earlier worlds are found among the launcher's other children, which it starts in the order
    of their ranks. A spawned rank gives no world size, since the job may grow again.
    """
    variables = procfs.environment(pid)
    launcher = next((row for row in LAUNCHERS if variables.get(row.spawned, "0") != "0"), None)
    if launcher is None:
        return 0
    stats = procfs.processes()
    daemon = procfs.stat(pid).parent
    daemons, above = {daemon}, procfs.stat(daemon).parent
    if above and program(procfs.command(daemon)) in HYDRA.daemons and is_launcher(above):
        # Hydra may have started another proxy for each world.
        daemons = {one for one, stat in stats.items() if stat.parent == above}
    earlier = last_rank = last_size = 0
    for one in (one for one, stat in stats.items() if stat.parent in daemons):
        try:
            rank, size = _numbers(procfs.environment(one))[launcher.rank]
        except (OSError, KeyError):
            continue
        if rank <= last_rank or size != last_size:
            earlier += last_size
        if one == pid:
            break
        last_rank, last_size = rank, size
    return earlier


def _numbers(variables: dict[str, str]) -> dict[str, tuple[int, int]]:
    """The (rank, world size) that each launcher gave. The size is 0 if it gave none."""
    numbers = {}
    for launcher in LAUNCHERS:
        rank, size = number(variables, launcher.rank), number(variables, launcher.size)
        # A batch script has SLURM_PROCID too, and is no rank.
        if rank is not None and (size or launcher is not SLURM):
            numbers[launcher.rank] = (rank, size or 0)
    return numbers


def _same_rank(parent: dict[str, tuple[int, int]], child: dict[str, tuple[int, int]]) -> bool:
    """The child adds no number of its own, though a wrapper may copy one: `RANK=$PMI_RANK`."""
    return all(
        any(rank == known and size in (0, known_size) for known, known_size in parent.values())
        for rank, size in child.values()
    )
