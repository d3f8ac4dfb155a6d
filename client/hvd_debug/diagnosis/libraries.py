"""Which communication libraries and backends a job uses. Advice is chosen by them.

Libraries: "horovod", "torch.distributed", "mpi4py", "tensorflow", "jax".
Backends: "nccl", "gloo", "mpi", and with that "openmpi" or "mpich" if the launcher tells.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from hvd_debug_proto.report_pb2 import RankReport

from .evidence import Evidence

_RANKS_READ = 64  # the ranks of a job use the same libraries, but not each shows them
_MPI_FAMILIES = {"OMPI_COMM_WORLD_RANK": "openmpi", "PMI_RANK": "mpich"}


def libraries_of(evidence: Evidence) -> set[str]:
    found = set(evidence.snapshot.output.libraries)
    for report in islice(evidence.reports.values(), _RANKS_READ):
        libraries = set(_libraries(report))
        found.update(libraries, _backends(evidence, report, libraries))
    return found - {""}


def _libraries(report: RankReport) -> Iterator[str]:
    if report.HasField("horovod"):
        yield "horovod"
    if report.flight_recorder.groups:
        yield "torch.distributed"
    yield report.stack_call.library
    yield from report.recording.started
    yield from (call.library for call in report.recording.open)


def _backends(evidence: Evidence, report: RankReport, libraries: set[str]) -> Iterator[str]:
    used = {group.backend for group in report.flight_recorder.groups}
    if used:
        yield from used
        return
    has_gpu = bool(report.surroundings.gpus)
    if has_gpu and libraries & {"horovod", "torch.distributed", "tensorflow", "jax"}:
        yield "nccl"
    if "torch.distributed" in libraries and report.HasField("surroundings") and not has_gpu:
        yield "gloo"
    if "HOROVOD_GLOO_RENDEZVOUS_ADDR" in evidence.variables(report.environment):
        yield "gloo"
    elif libraries & {"horovod", "mpi4py", "mpi"}:
        yield "mpi"
        yield from (mpi for name, mpi in _MPI_FAMILIES.items() if name in report.launcher_variables)
