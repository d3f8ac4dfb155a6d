"""The first failure in a job's output, told apart from the errors that it caused."""

from __future__ import annotations

import re
import signal
from collections.abc import Iterable
from dataclasses import replace

from hvd_debug_proto.output_pb2 import Error, LoggedFailure, LogPlace, OutputEvidence, Stall

from ...ranks import RankSet, named
from ...verdict import Location
from ..error_kinds import classify
from ..timeline import is_before, main_stall
from ..waits.graph import NOBODY
from .failure import Failure, advice_for, was_killed_by

_DISAGREEMENTS = (LoggedFailure.MISMATCHED, LoggedFailure.DIVERGED)


def output_failures(output: OutputEvidence) -> list[Failure]:
    """The first failure, unless a stall shows that its ranks were still at work afterwards."""
    stall, failure = main_stall(output), FailureLog(output).cause()
    if stall and failure:
        missing, waiting = RankSet(stall.missing_ranks), RankSet(stall.waiting_ranks)
        if (missing and not failure.ranks & missing) or (
            failure.ranks and failure.ranks <= waiting
        ):
            return []
    return [failure] if failure else []


class FailureLog:
    """The errors in a job's output since its last restart, in order."""

    def __init__(self, output: OutputEvidence) -> None:
        unsurvived = [
            failure
            for failure in output.failures
            if not failure.survived
            and not any(is_before(failure.place, p) for p in output.restarts)
        ]
        self._all = [failure for failure in unsurvived if not failure.progress_followed]
        self._doubtful = [failure for failure in unsurvived if failure.progress_followed]
        self._stall: Stall | None = main_stall(output)
        self._cancellation = self.first(LoggedFailure.EVICTED, LoggedFailure.CANCELLED)
        self._victims = self._of_kind(LoggedFailure.NOTICED, *_DISAGREEMENTS)
        # True if the first rank to end gave an exit status, and no rank printed a victim's error.
        self._a_rank_exited_first = not self._victims and any(
            failure.first_to_end and not failure.signal for failure in self._all
        )
        self._victim_since: dict[int | None, LogPlace] = {}
        # NCCL prints the reason for a system error, such as a lack of memory, after the error.
        cut_off = (f for f in self._of_kind(LoggedFailure.NETWORK) if not _is_nccl_system(f))
        for victim in (*self._victims, *cut_off):
            for rank in victim.ranks or [None]:
                self._victim_since.setdefault(rank, victim.place)

    def first(self, *kinds: LoggedFailure.Kind.ValueType) -> LoggedFailure | None:
        return next(iter(self._of_kind(*kinds)), None)

    def cause(self) -> Failure | None:
        """The likeliest cause, from the strongest kind of evidence down."""
        own = [f for f in self._causes(LoggedFailure.RAISED, LoggedFailure.KILLED) if self._own(f)]
        mismatches = self._causes(*_DISAGREEMENTS)
        if mismatches and not (own and is_before(own[0].place, mismatches[0].place)):
            return _mismatch(mismatches)
        if own:
            return self._crash(own)
        if lost := self._causes(LoggedFailure.LOST):
            return _lost(lost)
        if network := self._causes(LoggedFailure.NETWORK):
            return _transport(min(network, key=_is_nccl_system))
        exits = self._causes(LoggedFailure.EXITED)
        victims = self._causes(LoggedFailure.NOTICED)
        if self._stall:
            # In another file, an exit may just as well follow from the stall.
            exits = [f for f in exits if is_before(f.place, self._stall.first) and f.ranks]
        elif (victims or exits) and (last := self._last_doubtful()):
            crash = self._crash([last])
            note = "progress lines follow it, but they may have been in other ranks' buffers"
            return replace(crash, confidence="possible", notes=(*crash.notes, note))
        elif victims:
            return _only_victims(victims, exits)
        return _early_exit(self._first_to_exit() or exits[0]) if exits and not victims else None

    def _of_kind(self, *kinds: LoggedFailure.Kind.ValueType) -> list[LoggedFailure]:
        found = [failure for failure in self._all if failure.kind in kinds]
        several_files = len({failure.place.file for failure in found}) > 1
        if several_files and all(failure.place.time for failure in found):
            found.sort(key=lambda failure: failure.place.time)
        return found

    def _causes(self, *kinds: LoggedFailure.Kind.ValueType) -> list[LoggedFailure]:
        return [failure for failure in self._of_kind(*kinds) if not self._is_effect(failure)]

    def _is_effect(self, failure: LoggedFailure) -> bool:
        """Whether a cancellation or the stall caused it."""
        if self._cancellation and is_before(self._cancellation.place, failure.place):
            return True
        stall = self._stall
        if stall is None:
            return False
        if failure.kind == LoggedFailure.RAISED and set(failure.ranks) & set(stall.missing_ranks):
            return False  # the late rank says at last what was wrong
        if failure.kind == LoggedFailure.RAISED or failure.signal not in (0, signal.SIGKILL):
            return is_before(stall.first, failure.place)
        return not is_before(failure.place, stall.first)

    def _own(self, failure: LoggedFailure) -> bool:
        """Whether the failure is the rank's own. A victim often fails again as it cleans up."""
        if failure.signal == signal.SIGKILL and failure.ranks and self._a_rank_exited_first:
            return False  # torchrun kills the ranks that outlast its SIGTERM
        ranks: Iterable[int | None] = failure.ranks or [None]
        noticed = [self._victim_since[rank] for rank in ranks if rank in self._victim_since]
        # Classified here, as format-1 bundles have no `error_kind`.
        if noticed and classify(failure.message) == Error.WRAPPER:
            return False
        return not (failure.ranks and any(is_before(place, failure.place) for place in noticed))

    def _last_doubtful(self) -> LoggedFailure | None:
        """An exception that the job seemed to outlive, on a rank that was not heard of again."""
        exited = {rank for f in self._of_kind(LoggedFailure.EXITED)[:1] for rank in f.ranks}
        for failure in reversed(self._doubtful):
            silent = not any(rank in self._victim_since for rank in failure.ranks)
            if failure.kind == LoggedFailure.RAISED and silent:
                another_exited = exited and not self._victims and exited.isdisjoint(failure.ranks)
                return None if another_exited and failure.ranks else failure
        return None

    def _crash(self, own: list[LoggedFailure]) -> Failure:
        first = own[0]
        alike = [failure for failure in own if _gist(failure) == _gist(first)]
        ranks = _ranks_of(alike)
        notes = [_quoted("the first failure is", first)]
        if first.kind == LoggedFailure.KILLED:
            # A launcher kills the rest as it cleans up, so only the first rank named counts.
            reporter = next((failure for failure in alike if failure.ranks), first)
            ranks = RankSet(reporter.ranks)
            notes += [_quoted("then came", reporter)] * (reporter is not first)
        elif not ranks and (exited := self._first_to_exit()):
            ranks = RankSet(exited.ranks)
            notes.append(_quoted("then came", exited))
        other = next((failure for failure in own if _gist(failure) != _gist(first)), None)
        is_first = other is None or is_before(first.place, other.place)
        if other is not None:
            notes.append(_quoted(f"{_who(other.ranks)} also failed with", other))
            notes += ["they are in different files, so their order is unknown"] * (not is_first)
        victims = RankSet(rank for rank in self._victim_since if rank is not None) - ranks
        if victims:
            notes.append(f"the errors of {named(victims)} only follow from it")
        killed_by = first.signal if first.kind == LoggedFailure.KILLED else 0
        at = next((failure for failure in alike if failure.file), None)
        advice = advice_for(first.error_kind, killed_by)
        if at and advice == ("native_crash",):
            advice = ("native_crash_here",)
        elif first.kind == LoggedFailure.KILLED and advice == ("own_error",):
            advice = ("last_output", "sigkill")
        return Failure(
            ranks,
            _what(first) if ranks or not first.log_name else f"in {first.log_name} {_what(first)}",
            advice + ("tag_ranks",) * (not ranks and first.kind == LoggedFailure.RAISED),
            "likely" if is_first else "possible",
            location=at and Location(at.file, at.line_number, at.function),
            victims=victims,
            notes=tuple(notes),
        )

    def _first_to_exit(self) -> LoggedFailure | None:
        """The first exit that a launcher reports, unless a victim can have exited before it."""
        exits = [failure for failure in self._causes(LoggedFailure.EXITED) if failure.ranks]
        exited = max(exits, key=lambda failure: failure.first_to_end, default=None)
        if exited is None or any(not is_before(exited.place, f.place) for f in self._victims):
            return None
        return exited


def _what(failure: LoggedFailure) -> str:
    if failure.kind == LoggedFailure.RAISED:
        return f"raised {failure.message}"
    if failure.error_kind == Error.HOST_MEMORY:
        return "ran out of memory"
    if failure.error_kind == Error.GPU_FAULT:
        return f"met a GPU fault: {failure.message}"
    return was_killed_by(failure.signal) if failure.signal else f"died: {failure.message}"


def _mismatch(errors: list[LoggedFailure]) -> Failure:
    first = next((error for error in errors if error.kind == LoggedFailure.DIVERGED), errors[0])
    error_kind = first.error_kind or Error.ARGUMENTS_DIFFER
    is_diverged = first.kind == LoggedFailure.DIVERGED
    return Failure(
        NOBODY,
        f"ranks disagree about an operation: {first.message.rstrip('.')}",
        advice_for(Error.OPERATIONS_DIFFER if is_diverged else error_kind),
        kind="diverged" if is_diverged else "mismatch",
        operations=tuple(dict.fromkeys(name for error in errors for name in error.operations)),
        notes=("either side can print this error, so it does not show which is the odd one",),
    )


def _lost(losses: list[LoggedFailure]) -> Failure:
    first = next((failure for failure in losses if failure.ranks), losses[0])
    if ranks := _ranks_of(losses):
        return Failure(ranks, first.message, ("lost_host",), "likely")
    what = f"a part of the job was lost: {first.message}"
    return Failure(NOBODY, what, ("lost_host",), "likely", "unreachable")


def _transport(error: LoggedFailure) -> Failure:
    return Failure(
        NOBODY,
        f"ranks could not communicate: {error.message}",
        advice_for(error.error_kind or Error.CANNOT_CONNECT),
        "possible",
        "transport",
        notes=("a peer that has died gives the same error, but the output shows no death",),
    )


def _only_victims(victims: list[LoggedFailure], exits: list[LoggedFailure]) -> Failure:
    noticed = _ranks_of(victims)
    notes = [f"{_who(noticed)} only noticed trouble elsewhere"]
    notes += [f"then {f.message}, but that can be a victim too" for f in exits if f.ranks][:1]
    what = f"failed, but the output shows only a victim's error: {victims[0].message}"
    what = what.split(". ")[0]
    return Failure(NOBODY, what, ("earlier_error",), "possible", victims=noticed, notes=(*notes,))


def _early_exit(first: LoggedFailure) -> Failure:
    notes = ("the output shows no error before it, and the first to exit can be a victim",)
    what = f"ended early: {first.message}"
    return Failure(RankSet(first.ranks), what, ("last_output",), "possible", notes=notes)


def _is_nccl_system(failure: LoggedFailure) -> bool:
    return failure.error_kind == Error.NCCL_SYSTEM


def _ranks_of(failures: list[LoggedFailure]) -> RankSet:
    return RankSet(rank for failure in failures for rank in failure.ranks)


def _who(ranks: Iterable[int]) -> str:
    return named(ranks) if ranks else "a rank"


def _quoted(lead: str, failure: LoggedFailure) -> str:
    return f'{lead} "{failure.message}"' + (f" in {failure.log_name}" if failure.log_name else "")


def _gist(failure: LoggedFailure) -> str:
    """What two ranks' copies of one error share: their sizes and device numbers differ."""
    if failure.kind == LoggedFailure.KILLED:
        return f"signal {failure.signal}"
    return re.sub(r"\d+", "0", failure.message[:80])[:50]
