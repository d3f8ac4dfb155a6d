"""A snapshot, indexed by rank and with its shared parts resolved."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, compress, islice
from operator import attrgetter, methodcaller

from hvd_debug_proto.frames import innermost_own, source_line
from hvd_debug_proto.report_pb2 import Frame, RankReport
from hvd_debug_proto.snapshot_pb2 import Absence, Snapshot

from ..ranks import RankSet
from ..verdict import Location
from .thresholds import JUST_RAN_S

_RANKS_READ = 64  # the ranks of a job use the same libraries, but not each shows them
_MPI_FAMILIES = {"OMPI_COMM_WORLD_RANK": "openmpi", "PMI_RANK": "mpich"}


class Evidence:
    """A look at each report of a huge job takes 0.1 s, so narrow `where` down where possible.

    `having` gives the ranks whose reports have a field, and `where_stacks` tests alike ranks once.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.threshold_s = snapshot.stall_after_s
        self.is_from_files = not snapshot.HasField("job")  # logs and dumps
        self.has_failed = bool(snapshot.job.exit_status) and not snapshot.job.HasField(
            "cancelled_by"
        )
        numbers = list(map(attrgetter("identity.rank"), snapshot.reports))
        # When two processes claim one rank, neither is believed.
        claims = Counter(numbers)
        self.contested = RankSet(rank for rank, count in claims.items() if count > 1)
        by_rank = dict(zip(numbers, snapshot.reports))
        self.reports = {rank: by_rank[rank] for rank in sorted(by_rank) if claims[rank] == 1}
        self.absences = {a.rank: a for a in snapshot.absences if a.rank not in by_rank}
        self.reported = RankSet(self.reports)
        highest = max([*by_rank, *self.absences], default=-1)
        self.world = RankSet(range(max(snapshot.job.world_size, highest + 1)))
        self._having: dict[str, RankSet] = {}
        self._members: dict[str, RankSet] = {}
        self._stacks: dict[str, Sequence[Frame]] = {}

    def where(self, test: Callable[[RankReport], object], among: RankSet | None = None) -> RankSet:
        if among is None:
            return RankSet(compress(self.reports, map(test, self.reports.values())))
        return RankSet(rank for rank in among & self.reported if test(self.reports[rank]))

    def having(self, field: str) -> RankSet:
        """The ranks whose reports have this message, or some items in this repeated field."""
        if field not in self._having:
            is_message = RankReport.DESCRIPTOR.fields_by_name[field].has_presence
            test = methodcaller("HasField", field) if is_message else attrgetter(field)
            self._having[field] = self.where(test)
        return self._having[field]

    @cached_property
    def alike(self) -> dict[tuple[str, ...], list[int]]:
        """The ranks whose threads have the same stacks, by the keys of those."""
        alike: dict[tuple[str, ...], list[int]] = {}
        for rank, report in self.reports.items():
            # A slice is quicker to go through than the repeated field itself.
            keys = tuple([thread.stack for thread in report.process.threads[:]])
            alike.setdefault(keys, []).append(rank)
        return alike

    def where_stacks(self, test: Callable[[list[Sequence[Frame]]], object]) -> RankSet:
        """`test` is given the stacks of a rank's threads, the main one first."""
        found = (ranks for keys, ranks in self.alike.items() if test(list(map(self.stack, keys))))
        return RankSet(chain.from_iterable(found))

    def absent(self, cause: Absence.Cause.ValueType) -> RankSet:
        return RankSet(rank for rank, one in self.absences.items() if one.cause == cause)

    def with_gpu_errors(self, among: RankSet) -> RankSet:
        return self.where(lambda r: any(gpu.errors for gpu in r.surroundings.gpus), among)

    @cached_property
    def stopped(self) -> RankSet:
        return self.where(attrgetter("process.stopped_by")) - self.gone

    @cached_property
    def gone(self) -> RankSet:
        return self.where(lambda report: report.ending.gone, self.having("ending"))

    @cached_property
    def finished(self) -> RankSet:
        """Ranks that ran to the end of the program."""
        return self.where(
            lambda r: r.ending.orderly and not (r.ending.exception or r.ending.exit_code),
            self.having("ending"),
        )

    @cached_property
    def may_have_succeeded(self) -> bool:
        """Whether nothing shows that the job was cancelled, or that any of its ranks failed."""
        job = self.snapshot.job
        failed = self.where(lambda r: r.ending.signal or r.ending.exception or r.ending.exit_code)
        return not (job.exit_status or job.HasField("cancelled_by") or failed)

    @cached_property
    def lately_busy(self) -> RankSet:
        """Ranks that are not known to have gone for the threshold without completing anything."""
        return self.where(lambda report: report.progress.idle_s < self.threshold_s)

    @cached_property
    def progressing(self) -> RankSet:
        """Running ranks that were seen to complete an operation within the threshold."""
        return self.where(lambda r: r.progress.seen, self.lately_busy) - self.gone - self.stopped

    @cached_property
    def with_stacks(self) -> RankSet:
        return RankSet(rank for keys, ranks in self.alike.items() if any(keys) for rank in ranks)

    @cached_property
    def with_any_stack(self) -> RankSet:
        return self.with_stacks | self.having("native_threads")

    @cached_property
    def hosts(self) -> dict[str, list[int]]:
        hosts: dict[str, list[int]] = {}
        for rank, report in self.reports.items():
            hosts.setdefault(report.identity.host, []).append(rank)
        return hosts

    @cached_property
    def in_a_call(self) -> RankSet:
        """Ranks whose stacks show a call that is surely no heartbeat."""
        return self.where(lambda r: r.stack_call.library and not r.stack_call.background)

    @cached_property
    def moving(self) -> RankSet:
        return self.where(self.has_moved)

    @cached_property
    def libraries(self) -> set[str]:
        """The job's communication libraries, such as "mpi4py", and backends, such as "mpich"."""
        shown = map(self._libraries, islice(self.reports.values(), _RANKS_READ))
        return set(self.snapshot.output.libraries).union(*shown) - {""}

    def _libraries(self, report: RankReport) -> Iterator[str]:
        recording, has_gpu = report.recording, bool(report.surroundings.gpus)
        used = {report.stack_call.library, *recording.started, *(c.library for c in recording.open)}
        used |= {"horovod"} if report.HasField("horovod") else set()
        yield from used
        if backends := [group.backend for group in report.flight_recorder.groups]:
            yield from ("torch.distributed", *backends)
            return
        if has_gpu and used & {"horovod", "torch.distributed", "tensorflow", "jax"}:
            yield "nccl"
        if "torch.distributed" in used and report.HasField("surroundings") and not has_gpu:
            yield "gloo"
        if "HOROVOD_GLOO_RENDEZVOUS_ADDR" in self.variables(report.environment):
            yield "gloo"
        elif used & {"horovod", "mpi4py", "mpi"}:
            yield "mpi"
            yield from (v for name, v in _MPI_FAMILIES.items() if name in report.launcher_variables)

    def has_moved(self, report: RankReport) -> bool:
        """Whether its stacks have changed within the threshold."""
        return report.progress.HasField("moved_s") and report.progress.moved_s < self.threshold_s

    def runs_python(self, report: RankReport) -> bool:
        """Whether its interpreter has just run, so that it may be in a loop of short calls."""
        return report.progress.HasField("frozen_s") and report.progress.frozen_s < JUST_RAN_S

    def members(self, key: str) -> RankSet:
        if key not in self._members:
            table = self.snapshot.parts.members
            self._members[key] = RankSet(table[key].ranks if key in table else ())
        return self._members[key]

    def stack(self, key: str) -> Sequence[Frame]:
        if key not in self._stacks:
            table = self.snapshot.parts.stacks
            self._stacks[key] = list(table[key].frames) if key in table else []
        return self._stacks[key]

    def main_stack(self, report: RankReport) -> Sequence[Frame]:
        threads = report.process.threads
        return self.stack(threads[0].stack) if threads else ()

    def names(self, key: str) -> Sequence[str]:
        table = self.snapshot.parts.names
        return table[key].names if key in table else ()

    def variables(self, key: str) -> Mapping[str, str]:
        table = self.snapshot.parts.variables
        return table[key].values if key in table else {}

    def host(self, rank: int) -> str:
        if rank in self.reports:
            return self.reports[rank].identity.host
        return self.absences[rank].host if rank in self.absences else ""

    def hosts_of(self, ranks: Iterable[int]) -> list[str]:
        return sorted(set(map(self.host, ranks)) - {""})


def location_of(frames: Sequence[Frame]) -> Location | None:
    """The innermost frame of the user's own code."""
    frame = innermost_own(frames)
    return frame and Location(frame.file, frame.line, frame.function, source_line(frame))
