"""The first failure in a job's output, told apart from the errors that it caused."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace

from hvd_debug_proto.output_pb2 import LoggedFailure, LogPlace, Stall

from ...ranks import named
from ...verdict import Confidence, Finding, Location
from . import causes

# The real message of these comes on later lines, or another rank's output has cut it off.
_WRAPPER = re.compile(r"^[\w.]+:?$|root error\(s\) found|Graph execution error|in user code")
_TAG_RANKS = (
    "Tag the output with ranks: mpirun --tag-output, mpiexec -l or srun --label; "
    "or start the job with `hvd-debug run`."
)


class Failures:
    """A job's failures, without those that came of a stall or a cancellation."""

    def __init__(self, failures: Iterable[LoggedFailure], stall: Stall | None) -> None:
        unsurvived = [failure for failure in failures if not failure.survived]
        self._all = [failure for failure in unsurvived if not failure.progress_followed]
        self._doubtful = [failure for failure in unsurvived if failure.progress_followed]
        self._stall = stall
        self.endings = self._of_kind(LoggedFailure.EVICTED, LoggedFailure.CANCELLED)
        self._victims = self._of_kind(
            LoggedFailure.NOTICED, LoggedFailure.MISMATCHED, LoggedFailure.DIVERGED
        )
        self._victim_since: dict[int | None, LogPlace] = {}
        for victim in (*self._victims, *self._of_kind(LoggedFailure.NETWORK)):
            for rank in victim.ranks or [None]:
                self._victim_since.setdefault(rank, victim.place)

    def cause(self) -> Finding | None:
        """The likeliest cause, from the strongest kind of evidence down."""
        own = [f for f in self._causes(LoggedFailure.RAISED, LoggedFailure.KILLED) if self._own(f)]
        mismatches = self._causes(LoggedFailure.MISMATCHED, LoggedFailure.DIVERGED)
        if mismatches and not (own and _before(own[0].place, mismatches[0].place)):
            return causes.mismatch(mismatches)
        if own:
            return self._crash(own)
        if lost := self._causes(LoggedFailure.LOST):
            return causes.lost(lost)
        if network := self._causes(LoggedFailure.NETWORK):
            return causes.transport(network[0])
        exits = self._causes(LoggedFailure.EXITED)
        victims = self._causes(LoggedFailure.NOTICED)
        if (victims or exits) and not self._stall and (last := self._last_doubtful()):
            finding = self._crash([last])
            note = "Progress lines follow it; they may have been in other ranks' buffers."
            return replace(finding, confidence="possible", evidence=[*finding.evidence, note])
        if victims and not self._stall:
            return causes.unexplained(victims, exits)
        # In another file, an exit may as well have come of the stall.
        if self._stall:
            exits = [f for f in exits if _before(f.place, self._stall.first) and f.ranks]
        return self._exit(exits) if exits and not victims else None

    def first(self, kind: LoggedFailure.Kind.ValueType) -> LoggedFailure | None:
        return next(iter(self._of_kind(kind)), None)

    def _of_kind(self, *kinds: LoggedFailure.Kind.ValueType) -> list[LoggedFailure]:
        found = [failure for failure in self._all if failure.kind in kinds]
        several_files = len({failure.place.file for failure in found}) > 1
        if several_files and all(failure.place.time for failure in found):
            found.sort(key=lambda failure: failure.place.time)
        return found

    def _causes(self, *kinds: LoggedFailure.Kind.ValueType) -> list[LoggedFailure]:
        return [failure for failure in self._of_kind(*kinds) if not self._is_effect(failure)]

    def _is_effect(self, failure: LoggedFailure) -> bool:
        if self.endings and _before(self.endings[0].place, failure.place):
            return True
        stall = self._stall
        if stall is None:
            return False
        if failure.kind == LoggedFailure.RAISED and set(failure.ranks) & set(stall.missing_ranks):
            return False  # the late rank says at last what was wrong
        if failure.kind == LoggedFailure.RAISED or failure.signal not in (0, causes.SIGKILL):
            return _before(stall.first, failure.place)
        return not _before(failure.place, stall.first)

    def _own(self, failure: LoggedFailure) -> bool:
        """A victim often fails a second time as it cleans up."""
        ranks: Iterable[int | None] = failure.ranks or [None]
        noticed = [self._victim_since[rank] for rank in ranks if rank in self._victim_since]
        if noticed and failure.kind == LoggedFailure.RAISED and _WRAPPER.search(failure.message):
            return False
        return not (failure.ranks and any(_before(place, failure.place) for place in noticed))

    def _last_doubtful(self) -> LoggedFailure | None:
        """An exception that the job seemed to outlive, on a rank that was not heard of again."""
        exited = {rank for f in self._of_kind(LoggedFailure.EXITED)[:1] for rank in f.ranks}
        for failure in reversed(self._doubtful):
            silent = not any(rank in self._victim_since for rank in failure.ranks)
            if failure.kind == LoggedFailure.RAISED and silent:
                another_exited = exited and not self._victims and exited.isdisjoint(failure.ranks)
                return None if another_exited and failure.ranks else failure
        return None

    def _crash(self, own: list[LoggedFailure]) -> Finding:
        first = own[0]
        alike = [failure for failure in own if _gist(failure) == _gist(first)]
        ranks = sorted({rank for failure in alike for rank in failure.ranks})
        evidence = [f'The first failure is "{first.message}".']
        confidence: Confidence = "likely"
        if first.kind == LoggedFailure.KILLED:
            # A launcher kills the rest as it cleans up.
            reporter = next((failure for failure in alike if failure.ranks), first)
            ranks = list(reporter.ranks)
            if reporter is not first:
                evidence.append(f'Then: "{reporter.message}".')
        elif not ranks and (exited := self._first_to_exit()):
            ranks = list(exited.ranks)
            evidence.append(f"Then {exited.message}.")
        other = next((failure for failure in own if _gist(failure) != _gist(first)), None)
        if other is not None:
            evidence.append(
                f'{causes.who(other.ranks, "A rank")} also failed with "{other.message}".'
            )
            if not _before(first.place, other.place):
                confidence = "possible"
                evidence.append("They are in different files, so their order is unknown.")
        waiting = sorted({rank for rank in self._victim_since if rank is not None} - set(ranks))
        if waiting:
            evidence.append(f"The errors of {named(waiting)} only follow from it.")
        what = (
            f"raised {first.message}" if first.kind == LoggedFailure.RAISED else causes.death(first)
        )
        return Finding(
            kind="crashed",
            ranks=ranks,
            waiting_ranks=waiting,
            operations=[],
            confidence=confidence,
            summary=f"{named(ranks) if ranks else 'a rank'} {what}",
            location=Location(first.file, first.line_number, first.function)
            if first.file
            else None,
            evidence=evidence,
            advice=[causes.remedy(first), *([] if ranks else [_TAG_RANKS])],
        )

    def _first_to_exit(self) -> LoggedFailure | None:
        """A launcher's word counts only if no victim can have exited before the culprit."""
        exited = next((f for f in self._causes(LoggedFailure.EXITED) if f.ranks), None)
        if exited is None or any(not _before(exited.place, f.place) for f in self._victims):
            return None
        return exited

    def _exit(self, exits: list[LoggedFailure]) -> Finding:
        first = self._first_to_exit() or exits[0]
        ranks = list(first.ranks)
        return Finding(
            kind="crashed",
            ranks=ranks,
            waiting_ranks=[],
            operations=[],
            confidence="possible",
            summary=f"{named(ranks) if ranks else 'a rank'} ended early: {first.message}",
            evidence=["The output shows no error before it; the first to exit can be a victim."],
            advice=[f"Find the last lines of {named(ranks) if ranks else 'each rank'}."],
        )


def _before(one: LogPlace, other: LogPlace) -> bool:
    """Whether the order is known, and is this one."""
    if one.file == other.file:
        return one.offset < other.offset
    return 0 < one.time < other.time


def _gist(failure: LoggedFailure) -> str:
    """The same error holds other sizes and device numbers on each rank."""
    if failure.kind == LoggedFailure.KILLED:
        return f"signal {failure.signal}"
    return re.sub(r"\d+", "0", failure.message[:80])[:50]
