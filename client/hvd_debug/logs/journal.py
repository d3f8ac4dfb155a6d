"""Collects stalls and failures within fixed limits, and folds their repeats."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from hvd_debug_proto.output_pb2 import Error, LoggedFailure, LogPlace, OutputEvidence, Stall

from ..diagnosis.error_kinds import DISAGREEMENTS, NETWORK, VICTIMS, classify
from ..diagnosis.timeline import is_before
from .attempts import Attempts
from .lines import Line, times_in
from .progress import Progress
from .work import WorkTable

MAX_STALLS = 100
MAX_STALL_BYTES = 8 << 20
MAX_FAILURES = 20_000
# Past MAX_FAILURES there is still room for this many of each kind, so that a flood of victims'
# errors cannot hide the cause.
RESERVED_FAILURES = 100
MAX_FAILED_RANKS = 1 << 21
MAX_TIMED_OUT_OPERATIONS = 64
MAX_QUOTE = 300

_MAY_BE_SURVIVED = (LoggedFailure.RAISED, LoggedFailure.NETWORK, LoggedFailure.NETWORK_WARNING)

# Any other kind of error is the rank's own: RAISED.
_KIND_OF_ERROR = {
    **dict.fromkeys(VICTIMS, LoggedFailure.NOTICED),
    **dict.fromkeys(DISAGREEMENTS, LoggedFailure.MISMATCHED),
    **dict.fromkeys(NETWORK, LoggedFailure.NETWORK),
    Error.OPERATIONS_DIFFER: LoggedFailure.DIVERGED,
    Error.LAUNCHER: LoggedFailure.EXITED,
    Error.INTERRUPTED: LoggedFailure.CANCELLED,
}
# What shows that a job uses a library or backend. An environment's name in a path does not.
_SIGN_OF_LIBRARY = {
    "horovod": r"Horovod|horovod[/.](?:common|torch|tensorflow|_?keras|run)",
    "torch.distributed": r"torch[/.]distributed|c10d|ProcessGroup|WorkNCCL|monitoredBarrier"
    r"|store.based barrier|\[rank\d+\]:|local_rank: ",
    "nccl": r"NCCL|nccl[A-Z]",
    "gloo": r"Gloo|gloo/",
    "mpi4py": r"mpi4py[/.]MPI",
    "mpi": r"MPI_[A-Z]|mpirun|mpiexec",
    "openmpi": r"Open MPI|[OP]RTE |(?:mpi|prte)run noticed|MPI_ABORT|An error occurred in MPI",
    "mpich": r"MPICH|BAD TERMINATION|Fatal error in P?MPI",
}

# Its kind, ranks and message, and the attempt that it is in.
FailureKey = tuple[int, tuple[int, ...], str, int]


class Journal:
    """The stalls and failures that have been read so far."""

    def __init__(self) -> None:
        self.alarms = 0
        self.file = 0
        self.log_name = ""
        self.attempts = Attempts()
        self.stalls: list[Stall] = []
        self.gaps: list[str] = []
        self.progress = Progress()
        self.work = WorkTable()
        self.world_size = 0
        self.libraries: set[str] = set()
        # With another launcher under srun, one Slurm task is many ranks.
        self.tasks_are_ranks = True
        self._failures: dict[FailureKey, LoggedFailure] = {}
        self._named_by_task: set[FailureKey] = set()
        self._failures_of_kind: Counter[int] = Counter()
        self._failed_ranks = 0
        self._waiting: set[int] = set()  # the last stall's waiting ranks, for quick look-up

    def place(self, line: Line) -> LogPlace:
        times = times_in(line.lead + line.text[:80])
        return LogPlace(file=self.file, offset=line.offset, time=times[-1] if times else 0)

    def note_libraries(self, text: str) -> None:
        unseen = _SIGN_OF_LIBRARY.keys() - self.libraries
        self.libraries.update(name for name in unseen if re.search(_SIGN_OF_LIBRARY[name], text))

    def add_stall(self, stall: Stall) -> None:
        self.stalls.append(stall)
        self._waiting = set(stall.waiting_ranks)
        while len(self.stalls) > MAX_STALLS or (
            len(self.stalls) > 1 and sum(kept.ByteSize() for kept in self.stalls) > MAX_STALL_BYTES
        ):
            del self.stalls[0]
            self.note_gap("The output has too many stalls to keep: the earliest are left out.")

    def wait(
        self, source: Stall.Source.ValueType, line: Line, message: str, **details: Any
    ) -> None:
        """Record that a rank is waiting, or with `fatal` that it has given up."""
        self.note_libraries(line.lead + line.text[:MAX_QUOTE])
        place = self.place(line)
        stall = Stall(
            source=source, message=quote(message), count=1, first=place, last=place, **details
        )
        is_recent = self.stalls and self.stalls[-1].last.offset >= self.attempts.last_end
        if is_recent and _repeats(self.stalls[-1], stall):
            stall = _fold(self.stalls[-1], stall)
        else:
            self.add_stall(stall)
        if line.rank is not None and line.rank not in self._waiting:
            self._waiting.add(line.rank)
            stall.waiting_ranks.append(line.rank)
        if stall.fatal:
            self.progress.stop()
        else:
            self.progress.watch(stall, line)

    def mark_passed(self, source: Stall.Source.ValueType, operation: str | None = None) -> None:
        """Mark this source's recent warnings as over; with `operation`, only those about it."""
        for stall in self.stalls[-8:]:
            if stall.source == source and (not operation or operation in stall.operations):
                stall.passed |= not stall.fatal

    def error(
        self, line: Line, text: str, library_files: Iterable[str] = (), **details: Any
    ) -> FailureKey:
        """Record an error as the kind of failure that its text shows."""
        error_kind = classify(text, library_files)
        kind = _KIND_OF_ERROR.get(error_kind, LoggedFailure.RAISED)
        self.tasks_are_ranks &= error_kind != Error.LAUNCHER
        if error_kind in (Error.LAUNCHER, Error.INTERRUPTED):
            details = {"ranks": []}
        return self.fail(kind, line, text, error_kind=error_kind, **details)

    def fail(
        self,
        kind: LoggedFailure.Kind.ValueType,
        line: Line,
        message: str,
        ranks: Iterable[int | None] | None = None,
        by_task: bool = False,
        **details: Any,
    ) -> FailureKey:
        """Record a failure of `ranks`, or else of the rank that printed the line."""
        self.note_libraries(line.lead + line.text[:MAX_QUOTE])
        if ranks is None:
            ranks, by_task = [line.printer], line.rank is None
        known = tuple(rank for rank in ranks if rank is not None)
        key = (kind, known, quote(message), self.attempts.last_end)
        if kind != LoggedFailure.NETWORK_WARNING:
            self.progress.stop(stalls_only=kind in _MAY_BE_SURVIVED)
        if key in self._failures and self._failures[key].progress_followed:
            self.retract(key)
        if key not in self._failures and self._make_room(key):
            self._failures[key] = LoggedFailure(
                kind=kind,
                ranks=known,
                message=key[2],
                place=self.place(line),
                log_name=line.source or self.log_name,
                **details,
            )
            if by_task:
                self._named_by_task.add(key)
        if kind in _MAY_BE_SURVIVED and key in self._failures:
            self.progress.watch(self._failures[key], line)
        return key

    def end_attempt(self, line: Line, agent: str) -> None:
        """Record that a launcher has ended its ranks. `agent` is its pid, if known."""
        who = agent and (self.file, line.source, line.printer, agent)
        self.progress.watch(self.attempts.end(self.place(line.at(1)), who), line)

    def retract(self, key: FailureKey) -> None:
        if self._failures.pop(key, None) is not None:
            self._named_by_task.discard(key)
            self._failures_of_kind[key[0]] -= 1
            self._failed_ranks -= len(key[1])

    def note_gap(self, sentence: str) -> None:
        if sentence not in self.gaps:
            self.gaps.append(sentence)

    def evidence(self) -> OutputEvidence:
        if self.work.is_cut:
            self.note_gap("The output has too many watchdog counts to keep: none is used.")
        restarts = self.attempts.restarts
        since = max((place.offset for place in restarts), default=0)
        evidence = OutputEvidence(
            restarts=restarts,
            gaps=self.gaps,
            libraries=sorted(self.libraries),
            world_size=self.world_size,
            work=[] if self.work.is_cut else self.work.records(since),
        )
        # A message of several lines is recorded late, perhaps after the time-out that follows it.
        for stall in sorted(self.stalls, key=lambda stall: stall.first.offset):
            before = evidence.stalls[-1] if evidence.stalls else None
            if before and before.last.offset < since < stall.first.offset:
                before = None
            if before and (
                _adds_nothing(before, stall) or (before.message and _repeats(before, stall))
            ):
                waiting = sorted({*before.waiting_ranks, *stall.waiting_ranks})
                _fold(before, stall).waiting_ranks[:] = waiting
            else:
                evidence.stalls.append(stall)
        for stall in evidence.stalls:
            stall.passed |= any(is_before(stall.last, place) for place in restarts)
        for key, failure in sorted(self._failures.items(), key=lambda item: item[1].place.offset):
            evidence.failures.append(failure)
            if key in self._named_by_task and not self.tasks_are_ranks:
                del evidence.failures[-1].ranks[:]
        return evidence

    def _make_room(self, key: FailureKey) -> bool:
        kind, ranks, *_ = key
        if len(self._failures) >= MAX_FAILURES:
            oldest = next(iter(self._failures))
            if self._failures[oldest].progress_followed:
                self.retract(oldest)
        is_reserve_used = self._failures_of_kind[kind] >= RESERVED_FAILURES
        is_full = len(self._failures) >= MAX_FAILURES and is_reserve_used
        if is_full or self._failed_ranks + len(ranks) > MAX_FAILED_RANKS:
            self.note_gap("The output has too many errors to keep: the latest are left out.")
            return False
        self._failures_of_kind[kind] += 1
        self._failed_ranks += len(ranks)
        return True


def quote(text: str) -> str:
    """A message on one line, short enough to show."""
    words = " ".join(text[: 4 * MAX_QUOTE].split())
    return words if len(words) <= MAX_QUOTE else words[: MAX_QUOTE - 1] + "…"


def _repeats(before: Stall, stall: Stall) -> bool:
    """Whether it is the same stall again, as each waiting rank reports it."""
    if before.passed or before.source != stall.source:
        return False
    if before.missing_ranks and stall.missing_ranks and stall.source != Stall.MONITORED_BARRIER:
        return before.missing_ranks == stall.missing_ranks
    if not before.fatal and before.operations and stall.operations:
        return before.operations == stall.operations
    return True


def _adds_nothing(before: Stall, stall: Stall) -> bool:
    """Whether `stall` is only a lower layer, such as Gloo, timing out in the stall before."""
    says_more = stall.operations or stall.missing_ranks or stall.expected
    return stall.fatal and not says_more and not before.passed


def _fold(before: Stall, stall: Stall) -> Stall:
    if stall.missing_ranks and not before.missing_ranks:
        before.message = stall.message
    if stall.missing_ranks:
        before.missing_ranks.extend(set(stall.missing_ranks) - set(before.missing_ranks))
        before.missing_ranks.sort()
    for name in stall.operations:
        if name not in before.operations and len(before.operations) < MAX_TIMED_OUT_OPERATIONS:
            before.operations.append(name)
    if stall.expected:
        before.arrived, before.expected = stall.arrived, stall.expected
    before.fatal |= stall.fatal
    before.truncated |= stall.truncated
    before.seconds = before.seconds or stall.seconds
    if before.source == stall.source:
        before.count += stall.count
        before.last.MergeFrom(stall.last)
    return before
