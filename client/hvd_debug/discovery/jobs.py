"""A job on this host, as /proc shows it."""

from __future__ import annotations

from dataclasses import dataclass, field

_LOCAL_SIZES = (
    "HOROVOD_LOCAL_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "LOCAL_WORLD_SIZE",
)


@dataclass(frozen=True)
class RankProcess:
    rank: int
    world_size: int
    root: int
    started: int
    uid: int
    folder: str | None  # its sidecar's
    environment: dict[str, str] = field(compare=False, repr=False)


@dataclass
class Job:
    id: str
    launcher: int  # its pid; a rank's, if the ranks were started by hand
    command: list[str]
    uid: int
    ranks: list[RankProcess] = field(default_factory=list)
    controller: str | None = None  # the folder of its `run`
    has_only_local_addresses: bool = False

    @property
    def world_size(self) -> int:
        return max((max(rank.world_size, rank.rank + 1) for rank in self.ranks), default=0)

    @property
    def local_size(self) -> int:
        """How many ranks the launcher says that it put on this host; 0 if it does not say."""
        return max((_local_size(rank) for rank in self.ranks), default=0)

    @property
    def is_all_here(self) -> bool:
        return self.has_only_local_addresses or 0 < self.local_size == self.world_size


def _local_size(rank: RankProcess) -> int:
    told = [rank.environment.get(name, "") for name in _LOCAL_SIZES]
    sizes = [int(size) for size in told if size.isdecimal() and len(size) < 7]
    tasks = rank.environment.get("SLURM_GTIDS")  # those of the step on this node
    if tasks and not sizes and rank.environment.get("SLURM_STEP_NUM_TASKS") == str(rank.world_size):
        return tasks.count(",") + 1
    return max(sizes, default=0)
