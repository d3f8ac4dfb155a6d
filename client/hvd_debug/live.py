"""Takes a snapshot of a live job, for the command and for the Python interface."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from .api import SNAPSHOT_STALL_AFTER_S, Diagnosis
from .controller import sampling
from .controller.connect import SnapshotSource, connect
from .controller.observe import observe
from .controller.values import DEPTHS, add_values, limited


def take_snapshot(
    *,
    pid: int | None = None,
    job: str | None = None,
    hosts: Sequence[str] = (),
    stall_after: float = SNAPSHOT_STALL_AFTER_S,
    anonymize: bool = False,
    nccl_ras: bool = False,
    sample: int = 0,
    values: str = "numbers",
    on_waiting: Callable[[float], None] = lambda _: None,
) -> Diagnosis:
    """Diagnose a live job: the one with this process or id, or else the only one running.

    `job` may also name a Slurm job or an MPIJob, and `hosts` are reached through ssh.
    While the verdict is open, `on_waiting` is told how many more seconds it may take.
    With `nccl_ras`, NCCL's RAS service is asked too, unless the job is seen to progress.
    With `sample`, every rank is first sampled for that many seconds, to find a straggler.
    `values` is "numbers", "all" or "none": which of the job's variables may be read.
    """
    if values not in DEPTHS:
        raise ValueError(f"values must be one of {', '.join(DEPTHS)}, not {values!r}")
    with connect(pid, job, hosts.split(",") if isinstance(hosts, str) else hosts) as source:
        sampling.sample(source, sample)
        return diagnose_source(source, stall_after, on_waiting, anonymize, nccl_ras, values)


def diagnose_source(
    source: SnapshotSource,
    stall_after_s: float,
    on_waiting: Callable[[float], None],
    anonymize: bool,
    nccl_ras: bool = False,
    values: str = "numbers",
) -> Diagnosis:
    source = limited(source, values)
    seen = sampling.SuspectSampler(source).confirm(observe(source, stall_after_s, on_waiting))
    add_values(seen.snapshot, seen.verdict, source, values)
    if nccl_ras and seen.verdict.status != "progressing":
        from .controller.nccl_ras import NcclRas

        NcclRas().add_to(seen.snapshot)
    return Diagnosis(seen.snapshot, anonymize=anonymize)
