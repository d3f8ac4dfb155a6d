"""Collects what the output says, within fixed limits, and notes what the job has outlived."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from hvd_debug_proto.output_pb2 import Error, LoggedFailure, LogPlace, OutputEvidence, Stall

from ..diagnosis.error_kinds import DISAGREEMENTS, NETWORK, TIME_OUT, VICTIMS, classify
from ..diagnosis.timeline import is_before
from .lines import Line, times_in
from .progress import MAX_BUFFERED, MAX_PROCESSES, SIGNS_NEEDED, Progress, remember
from .stalls import Stalls
from .work import WorkTable

MAX_FAILURES = 20_000  # of each kind, so that a flood of victims' errors cannot hide the cause
MAX_TRACEBACKS = 200
MAX_ATTEMPTS = 1000
MAX_QUOTE = 300
ERROR_LINES_KEPT = 3

# A job can go on after these: an exception may be caught, and an exit may be a helper step's.
_ERRORS = (LoggedFailure.RAISED, LoggedFailure.NETWORK, LoggedFailure.NETWORK_WARNING)
_EXITS = (LoggedFailure.EXITED, LoggedFailure.KILLED)
_DURATION = re.compile(r"(?<![\w.])(\d{1,12}) ?(ms|milli|s\b|sec)")

# Any other kind of error is the rank's own: RAISED.
_KIND_OF_ERROR: dict[int, LoggedFailure.Kind.ValueType] = {
    **dict.fromkeys((*VICTIMS, Error.MAY_HAVE_WAITED), LoggedFailure.NOTICED),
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


class FailureKey(NamedTuple):
    """What the repeats of a failure share."""

    kind: int
    message: str
    ranks_hash: int
    attempt: int
    by_task: bool  # its ranks are the numbers of Slurm's tasks


class Journal:
    def __init__(self) -> None:
        self.alarms = 0
        self.entries = 0  # how often anything has been recorded
        self.file = 0
        self.log_name = ""
        self.attempt = 0  # the offset at which it began; repeats are not folded across that
        self.world_size = 0
        self.libraries: set[str] = set()
        self.gaps: list[str] = []
        self.stalls, self.work, self.progress = Stalls(), WorkTable(), Progress()
        self.tasks_are_ranks = True  # with another launcher under srun, one task is many ranks
        self.last_failure: LoggedFailure | None = None
        self._failures: defaultdict[int, dict[FailureKey, LoggedFailure]] = defaultdict(dict)
        # This attempt's failures in this file, each with the steps that would show it outlived.
        self._in_doubt: dict[FailureKey, int] = {}
        self._final: set[FailureKey] = set()  # those after which steps may come from buffers
        # Each attempt's end is watched like a stall: if it passes, it was a restart.
        self._ends: list[tuple[object, Stall]] = []
        self._error_lines: dict[int | None, list[str]] = {}
        self._unread_error = ""

    def place(self, line: Line) -> LogPlace:
        times = times_in(line.lead + line.text[:80])
        return LogPlace(file=self.file, offset=line.offset, time=times[-1] if times else 0)

    def note_libraries(self, text: str) -> None:
        unseen = _SIGN_OF_LIBRARY.keys() - self.libraries
        self.libraries.update(name for name in unseen if re.search(_SIGN_OF_LIBRARY[name], text))

    def note_error_line(self, line: Line, is_sure: bool) -> None:
        """Keep a line that looks like an error, to quote beside its process's exit."""
        text = quote(line.body)
        self._unread_error = self._unread_error or (text if is_sure else "")
        kept = [*(one for one in self._error_lines.get(line.printer, []) if one != text), text]
        remember(self._error_lines, line.printer, kept[-ERROR_LINES_KEPT:], MAX_PROCESSES)

    def note_gap(self, sentence: str) -> None:
        if sentence not in self.gaps:
            self.gaps.append(sentence)

    def wait(self, source: Stall.Source.ValueType, line: Line, text: str, **details: Any) -> Stall:
        """Record that a rank is waiting, or with `fatal` that it has given up."""
        place, ranks = self._enter(line), [] if line.rank is None else [line.rank]
        details.update(message=quote(text), first=place, last=place, waiting_ranks=ranks)
        stall = self.stalls.add_wait(Stall(source=source, count=1, **details), self.attempt)
        if stall.fatal and source != Stall.OTHER:
            self._note_ending(line)
        self.progress.watch(stall, line)
        return stall

    def give_up(self, line: Line, text: str) -> None:
        """Record a time-out, whichever library's."""
        self.alarms += 1
        found = _DURATION.search(text)
        seconds = int(found[1]) / (1000 if found[2][0] == "m" else 1) if found else 0
        self.wait(Stall.OTHER, line, text, fatal=True, seconds=seconds)

    def error(
        self, line: Line, text: str, kind: int | None = None, is_caught: bool = False, **more: Any
    ) -> FailureKey:
        """Record an error by its kind, which is read from `text` if it is not given."""
        kind = classify(text.strip()) if kind is None else kind
        self.tasks_are_ranks &= kind != Error.LAUNCHER
        if kind in (Error.LAUNCHER, Error.INTERRUPTED):
            more = {"ranks": []}
        more["error_kind"] = kind
        key = self.fail(_KIND_OF_ERROR.get(kind, LoggedFailure.RAISED), line, text, **more)
        if kind == Error.TIMED_OUT:
            self.give_up(line, text)
            self._note_ending(line)
        elif kind == Error.MAY_HAVE_WAITED:
            if self.stalls.other and self.progress.is_routine(key.message):
                self.stalls.other.passed = True
            elif not is_caught and TIME_OUT.search(text):
                self.give_up(line, text)
        return key

    def fail(
        self,
        kind: LoggedFailure.Kind.ValueType,
        line: Line,
        text: str,
        ranks: Iterable[int | None] | None = None,
        by_task: bool = False,
        steps_needed: int = SIGNS_NEEDED,
        **details: Any,
    ) -> FailureKey:
        """Record a failure of `ranks`, or else of the rank that printed the line."""
        if ranks is None:
            ranks, by_task = [line.printer], line.rank is None
        known = tuple(rank for rank in ranks if rank is not None)
        key = FailureKey(kind, quote(text), hash(known), self.attempt, by_task and bool(known))
        failure = LoggedFailure(kind=kind, ranks=known, place=self._enter(line), **details)
        failure.message, failure.log_name = key.message, line.source or self.log_name
        is_error = kind in _ERRORS or failure.error_kind == Error.MAY_HAVE_WAITED
        self.progress.note_failure(failure, is_error)
        if self._keep(key, failure):
            self._in_doubt[key] = steps_needed if is_error or kind in _EXITS else MAX_BUFFERED + 1
        if not is_error and kind not in _EXITS:
            self._note_ending(line)
        return key

    def retract(self, key: FailureKey) -> None:
        self._failures[key.kind].pop(key, None)
        self._in_doubt.pop(key, None)
        self._final.discard(key)

    def end_attempt(self, line: Line, agent: str) -> None:
        """Record that a launcher has ended its ranks. `agent` is its pid, if known.

        It does not say that it restarts them. It has if training goes on, or it ends them again.
        """
        self._judge_all()  # what follows is another attempt's progress
        who = agent and (self.file, line.source, line.printer, agent)
        for earlier, end in self._ends:
            if who and earlier == who:
                end.passed = True
        end = Stall(first=self.place(line.at(1)))
        self._ends.append((who, end))
        del self._ends[1 : 1 - MAX_ATTEMPTS]  # the first and the latest matter
        self.attempt = end.first.offset
        self.progress.watch(end, line)

    def confirm_restart(self, line: Line) -> None:
        if not self._ends or self._ends[-1][1].passed:
            self.end_attempt(line, "")
        self._ends[-1][1].passed = True

    def end_file(self) -> None:
        """Judge the file's failures. What another file shows may have come before them."""
        self._judge_all()
        self._error_lines.pop(None, None)
        self.progress, self.last_failure = Progress(), None

    def evidence(self) -> OutputEvidence:
        """Nothing can be recorded afterwards."""
        if self.stalls.is_cut:
            self.note_gap("The output has too many stalls to keep: the earliest are left out.")
        if self.work.is_cut:
            self.note_gap("The output has too many watchdog counts to keep: none is used.")
        restarts = [end.first for _, end in self._ends if end.passed]
        since = max((place.offset for place in restarts), default=0)
        stalls = self.stalls.in_order(since)
        for stall in stalls:
            stall.waiting_ranks[:] = sorted(set(stall.waiting_ranks))
            stall.passed |= any(is_before(stall.last, place) for place in restarts)
        failures = {key: one for alike in self._failures.values() for key, one in alike.items()}
        for key, failure in failures.items():
            if key.by_task and not self.tasks_are_ranks:
                del failure.ranks[:]
            elif failure.kind in _EXITS and failure.ranks and not failure.context:
                # The rank's own file may have been read after the launcher's.
                failure.context.extend(self._error_lines.get(failure.ranks[0], ()))
        return OutputEvidence(
            stalls=stalls,
            failures=sorted(failures.values(), key=lambda failure: failure.place.offset),
            restarts=restarts,
            gaps=self.gaps,
            unread_error=self._unread_error,
            libraries=sorted(self.libraries),
            world_size=self.world_size,
            work=self.work.records(since),
        )

    def _enter(self, line: Line) -> LogPlace:
        self.entries += 1
        self.note_libraries(line.lead + line.text[:MAX_QUOTE])
        return self.place(line)

    def _keep(self, key: FailureKey, failure: LoggedFailure) -> bool:
        """An outlived failure gives way to its repeat, and the oldest does so for lack of room."""
        alike = self._failures[key.kind]
        is_full = len(alike) >= MAX_FAILURES
        if self._judge(old := next(iter(alike)) if is_full and key not in alike else key):
            self.retract(old)
        elif key in alike:
            return False
        elif is_full:
            self.note_gap("The output has too many errors to keep: the latest are left out.")
            return False
        if failure.kind in _EXITS:
            own_lines = self._error_lines.get(failure.ranks[0] if failure.ranks else None)
            failure.context.extend(own_lines or self._error_lines.get(None, []))
        if len(alike) >= MAX_TRACEBACKS or failure.kind != failure.RAISED:
            del failure.traceback[:]
        if failure.kind != failure.NETWORK_WARNING:
            self.last_failure = failure
        alike[key] = failure
        return True

    def _note_ending(self, line: Line) -> None:
        self._end_doubts()
        self.progress.note_ending(line.offset)

    def _end_doubts(self) -> None:
        """From here on, a few more steps do not show that an earlier failure was outlived."""
        for key in self._in_doubt:
            self._judge(key)
        self._final.update(self._in_doubt)
        self._in_doubt.clear()

    def _judge_all(self) -> None:
        self._end_doubts()
        for key in self._final:
            self._judge(key)
        self._final.clear()
        self.progress.recurrences.clear()  # an error that ends each attempt is no routine

    def _judge(self, key: FailureKey) -> bool:
        """Notes in the failure what has followed it so far. Returns whether any progress has."""
        failure = self._failures[key.kind].get(key)
        if failure and (key in self._in_doubt or key in self._final):
            self.progress.judge(failure, self._in_doubt.get(key, MAX_BUFFERED + 1))
        return bool(failure and failure.progress_followed)


def quote(text: str) -> str:
    """A message on one line, short enough to show."""
    words = " ".join(text[: 4 * MAX_QUOTE].split())
    return words if len(words) <= MAX_QUOTE else words[: MAX_QUOTE - 1] + "…"
