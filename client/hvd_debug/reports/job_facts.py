"""What a maintainer asks about a job, beyond its verdict. Shared by the page and the bug report."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from hvd_debug_proto.report_pb2 import Frame, RankReport
from hvd_debug_proto.snapshot_pb2 import Snapshot

from ..ranks import named, verb
from ..verdict import Finding, Straggler, Verdict
from ..wording import describe_gpu
from .grouping import alike
from .stack_tree import describe_ending, frames_of

_FRAMEWORKS = r"tensorflow(-cpu|-gpu|-rocm)?|tf-nightly|keras|torch|mxnet(-cu\d+)?|jax"
# The fields of Horovod's bug template, and the packages and libraries that answer each.
VERSION_FIELDS = {
    "Framework version": _FRAMEWORKS,
    "Horovod version": "horovod",
    "MPI version": "mpi|libmpi|mpich|openmpi|impi-rt|mpi4py",
    "CUDA version": r"cuda|libcudart|libcuda|nvidia-cuda-runtime(-cu\d+)?",
    "NCCL version": r"nccl|libnccl|nvidia-nccl(-cu\d+)?",
    "Python version": "python",
    "Spark / PySpark version": "pyspark",
    "Ray version": "ray",
    "OS and version": "os",
    "GCC version": "gcc",
    "CMake version": "cmake",
}
# Libraries that call MPI or torch.distributed for the user. Horovod's template asks for none.
OTHER_LIBRARIES = r"accelerate|deepspeed|h5py|(pytorch-)?lightning|petsc4py|transformers"
_TUNING = r"(HOROVOD|NCCL|GLOO|UCX|FI|I_MPI|MPICH|OMPI_MCA|OMP|KMP|MKL|CUDA|TF|TORCH|XLA)_\w+"
_COLOUR = re.compile(r"\x1b\[[\d;]*[mK]")
_MAX_OUTPUT = 1 << 20
_MAX_LINES = 300

Section = tuple[str, list[str]]  # a title and its lines


class Setting(NamedTuple):
    name: str
    value: str
    ranks: list[int]  # empty when every rank that was read has this value


class JobFacts:
    def __init__(self, verdict: Verdict, snapshot: Snapshot) -> None:
        self._verdict, self._snapshot = verdict, snapshot
        self.reports = causes_first(verdict, snapshot)
        # The versions that bear on a hang, and the variables that steer communication and threads.
        packages = "|".join([*VERSION_FIELDS.values(), OTHER_LIBRARIES])
        self.versions = self._settings("versions", packages)
        self.tuning = self._settings("environment", _TUNING)
        of_a_rank = next((r.process.command for r in snapshot.reports if r.process.command), ())
        self.launch_command, self.rank_command = (
            shlex.join(word[:10_000] for word in words[:2000])
            for words in (snapshot.job.command, of_a_rank)
        )
        self.first_output = _as_shown(snapshot.output_head)
        self.last_output = _as_shown(snapshot.output_tail)

    def hardware(self) -> Iterator[Section]:
        seen = [(report.identity, report.surroundings) for report in self.reports.values()]
        hosts = alike((who.host, it.interfaces) for who, it in seen if it.interfaces)
        interfaces = (
            f"{host}: " + ", ".join(f"{up.name} {up.address}".strip() for up in first)
            for host, (first, *_) in hosts.items()
        )
        yield "Network interfaces", _cut(interfaces)

        used = [(who, gpu) for who, it in seen for gpu in it.gpus]
        used.sort(key=lambda each: not each[1].errors)  # so that an error is never cut off
        yield "GPUs", _cut(f"rank {who.rank} on {who.host}: {describe_gpu(g)}" for who, g in used)

        counts = alike(
            ((one.id, ", ".join(f"{n} {op}" for op, n in sorted(one.launched.items()))), who.rank)
            for who, it in seen
            for one in it.nccl
        )
        launches = (
            f"communicator {name}: {named(ranks)} launched {launched or 'nothing'}"
            for (name, launched), ranks in sorted(counts.items())
        )
        yield "NCCL's counts", _cut(launches)

    def threads(self) -> Iterator[Section]:
        """Those of the first cause and of a rank that waits for it, and two ranks' native ones."""
        for finding in self._verdict.findings[:1]:
            for rank in dict.fromkeys(finding.ranks[:1] + finding.waiting_ranks[:1]):
                if report := self.reports.get(rank):
                    yield f"All threads of rank {rank}", _cut(self._python_threads(report))
        for report in islice((one for one in self.reports.values() if one.native_threads), 2):
            yield f"Native stacks of rank {report.identity.rank}", _cut(self._native(report))

    def first_traceback(self) -> Iterator[Section]:
        raised = [report for report in self._snapshot.reports if report.ending.exception]
        if first := max(raised, key=lambda report: report.ending.age_s, default=None):
            yield f"Traceback of rank {first.identity.rank}", _traceback(first)

    def traceback_of(self, finding: Finding) -> list[str]:
        """That of its first rank, or else the one that the output holds."""
        report = self.reports.get(finding.ranks[0]) if finding.ranks else None
        has_one = report and (report.ending.exception or report.ending.frames)
        return _traceback(report) if report and has_one else finding.traceback

    def source_lines(self, cause: Finding | Straggler) -> dict[int, str]:
        """The lines around its location, by their numbers, as one of its own ranks has them."""
        if not (place := cause.location):
            return {}
        ranks = cause.ranks or (cause.waiting_ranks if isinstance(cause, Finding) else ())
        for report in filter(None, map(self.reports.get, ranks)):
            here = (f for f in self._frames(report) if (f.file, f.line) == (place.file, place.line))
            # A recorded call has one line of source, and a stack's frame has several.
            frame = max(here, key=lambda frame: len(frame.context), default=Frame())
            if lines := [text[:4000].expandtabs(4) for text in frame.context[:40]]:
                return dict(enumerate(lines, frame.context_start))
        return {place.line: place.source[:4000]} if place.source else {}

    def _frames(self, report: RankReport) -> Iterator[Frame]:
        yield from report.ending.frames
        yield from (call.site for call in report.recording.open)
        yield from (place.frame for place in report.profile.places)
        for process in (report.process, *report.children):
            for thread in process.threads:
                yield from frames_of(self._snapshot, thread.stack)

    def _python_threads(self, report: RankReport) -> Iterator[str]:
        for process in (report.process, *report.children):
            for thread in process.threads:
                call = f"{thread.system_call.name} {thread.system_call.target}".strip()
                gil = "holds the GIL" if thread.holds_gil else ""
                yield ", ".join(filter(None, [f"pid {process.pid}", thread.name, call, gil]))
                yield from map(_frame_line, frames_of(self._snapshot, thread.stack)[-60:])

    def _native(self, report: RankReport) -> Iterator[str]:
        for key, (first, *others) in alike((t.stack, t) for t in report.native_threads).items():
            more = f", and {len(others)} alike" if others else ""
            yield f"thread {first.tid} {first.name}".strip() + more
            for frame in frames_of(self._snapshot, key)[-20:]:
                yield f"  {frame.function[:160] or '?'}  ({frame.file.rpartition('/')[2]})"

    def _settings(self, field: str, names: str) -> list[Setting]:
        """The wanted names in the tables of variables to which a field of the reports refers."""
        tables = self._snapshot.parts.variables
        keys = alike((getattr(report, field), rank) for rank, report in self.reports.items())
        owners = {key: ranks for key, ranks in keys.items() if key in tables}
        holders = alike(
            (pair, rank)
            for key, ranks in owners.items()
            for pair in tables[key].values.items()
            if re.fullmatch(names, pair[0])
            for rank in ranks
        )
        everyone = sum(map(len, owners.values()))
        return [
            Setting(name, value, ranks if len(ranks) < everyone else [])
            for (name, value), ranks in sorted(holders.items())
        ]


def causes_first(verdict: Verdict, snapshot: Snapshot) -> dict[int, RankReport]:
    """The reports by rank, starting with the ranks at fault."""
    causes = {rank for finding in verdict.findings for rank in finding.ranks}
    causes.update(rank for straggler in verdict.stragglers for rank in straggler.ranks)
    reports = {report.identity.rank: report for report in snapshot.reports}
    return {rank: reports[rank] for rank in sorted(reports, key=lambda r: (r not in causes, r))}


def inferred_numbers(snapshot: Snapshot) -> list[str]:
    """A sentence for each way in which we, and no launcher, gave ranks their numbers."""
    identities = (report.identity for report in snapshot.reports)
    ways = alike((who.inferred_from, who.rank) for who in identities if who.inferred_from)
    return [
        f"The {verb(ranks, 'number', 'numbers')} of {named(ranks)} "
        f"{verb(ranks, 'was', 'were')} inferred from {source}."
        for source, ranks in ways.items()
    ]


def _as_shown(output: str) -> list[str]:
    """The output as a terminal showed it: no colour codes, and each progress bar's last state."""
    output = _COLOUR.sub("", output[-_MAX_OUTPUT:]).rstrip()
    lines = output.split("\n") if output else []
    return [line.rstrip("\r").rpartition("\r")[2].expandtabs() for line in lines]


def _traceback(report: RankReport) -> list[str]:
    ending = report.ending
    last = f"{ending.exception}: {ending.message}" if ending.exception else describe_ending(ending)
    title = f"Rank {report.identity.rank} on {report.identity.host}"
    return [title, *map(_frame_line, ending.frames[-40:]), *last[:20_000].splitlines()[:100]]


def _frame_line(frame: Frame) -> str:
    return f"  {frame.file.rpartition('-packages/')[2]}:{frame.line} in {frame.function}"


def _cut(lines: Iterable[str]) -> list[str]:
    kept = list(islice(lines, _MAX_LINES + 1))
    return [*kept[:_MAX_LINES], "… more in the bundle"] if kept[_MAX_LINES:] else kept
