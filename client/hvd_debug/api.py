"""The Python interface: take a snapshot, open a bundle. docs/automation.md describes it."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from hvd_debug_proto.snapshot_pb2 import Snapshot

from .controller import sampling
from .controller.connect import SnapshotSource, connect
from .controller.observe import observe
from .controller.values import DEPTHS, add_values, limited
from .diagnosis import diagnose
from .privacy import redact
from .verdict import Verdict
from .version import VERSION

SNAPSHOT_STALL_AFTER_S = 5.0


class Diagnosis:
    """A verdict with the evidence for it. Secrets have been taken out of both."""

    def __init__(self, snapshot: Snapshot, *, anonymize: bool = False) -> None:
        """Redacts the snapshot in place, since that of a large job takes a gigabyte."""
        self.removed: list[str] = redact(snapshot, anonymize=anonymize)
        self.snapshot: Snapshot = snapshot
        self.snapshot.version = self.snapshot.version or VERSION
        self.verdict: Verdict = diagnose(self.snapshot)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a bundle."""
        from .bundle import write_bundle  # like NcclRas, it is slow to load and seldom needed

        write_bundle(Path(path), self.snapshot, self.verdict)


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


def open_bundle(path: str | os.PathLike[str], *, anonymize: bool = False) -> Diagnosis:
    """Read a bundle, and diagnose it again with this release's rules."""
    from .bundle import read_bundle

    return Diagnosis(read_bundle(Path(path)), anonymize=anonymize)
