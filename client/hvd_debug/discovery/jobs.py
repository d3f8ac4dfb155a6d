"""A job on this host, as /proc shows it."""

from __future__ import annotations

from dataclasses import dataclass, field

from hvd_debug_daemon.inrank.launchers import LAUNCHERS, SLURM, Launcher, number


@dataclass(frozen=True)
class RankProcess:
    rank: int
    world_size: int
    root: int  # the pid of its topmost process
    started: int
    uid: int
    folder: str | None  # its sidecar's runtime folder
    environment: dict[str, str] = field(compare=False, repr=False)
    inferred_from: str = ""  # empty if a launcher or the library gave the number

    @property
    def launchers(self) -> list[Launcher]:
        """The launchers that numbered this job, and not an `srun` that started its `torchrun`s."""
        return [
            launcher
            for launcher in LAUNCHERS
            if (number(self.environment, launcher.size) or 0) == self.world_size
            and (self.world_size or launcher.rank in self.environment)
        ]

    @property
    def local_size(self) -> int:
        """How many ranks the launcher says that it put on this host, or 0."""
        sizes = [number(self.environment, launcher.local_size) or 0 for launcher in LAUNCHERS]
        tasks_here = self.environment.get("SLURM_GTIDS")
        if tasks_here and not any(sizes) and SLURM in self.launchers:
            return tasks_here.count(",") + 1
        return max(sizes)


@dataclass
class Job:
    id: str
    launcher: int  # its pid; a rank's, if the ranks were started by hand
    command: list[str]
    uid: int
    ranks: list[RankProcess] = field(default_factory=list)
    controller: str | None = None  # the folder of its `run`
    has_only_local_addresses: bool = False
    unnumbered: list[int] = field(default_factory=list)  # pids that may be its missing ranks

    def add(self, rank: RankProcess) -> None:
        """Add a rank, unless an earlier process already has its number."""
        if all(other.rank != rank.rank for other in self.ranks):
            self.ranks.append(rank)

    @property
    def world_size(self) -> int:
        return max((max(rank.world_size, rank.rank + 1) for rank in self.ranks), default=0)

    @property
    def local_size(self) -> int:
        return max((rank.local_size for rank in self.ranks), default=0)

    @property
    def is_all_here(self) -> bool:
        return self.has_only_local_addresses or 0 < self.local_size == self.world_size
