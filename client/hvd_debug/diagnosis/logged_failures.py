"""The first failure in a job's output, told apart from the errors that it caused."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace

from hvd_debug_proto.output_pb2 import LoggedFailure, LogPlace, Stall

from ..ranks import named
from ..verdict import Confidence, Finding, Location
from .logged_words import CHECK_INTERFACES, SAME_PATH, capital

_SIGKILL = 9
# The real message of these comes on later lines, or another rank's output has cut it off.
_WRAPPER = re.compile(r"^[\w.]+:?$|root error\(s\) found|Graph execution error|in user code")
_TAG_RANKS = (
    "Tag the output with ranks: mpirun --tag-output, mpiexec -l or srun --label; "
    "or start the job with `hvd-debug run`."
)


class Failures:
    """A job's failures, without those that came of a stall or a cancellation."""

    def __init__(self, failures: Iterable[LoggedFailure], stall: Stall | None) -> None:
        self._all = [failure for failure in failures if not failure.survived]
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
            return _mismatch(mismatches)
        if own:
            return self._crash(own)
        if lost := self._causes(LoggedFailure.LOST):
            return _lost(lost)
        if network := self._causes(LoggedFailure.NETWORK):
            return _transport(network[0])
        exits = self._causes(LoggedFailure.EXITED)
        victims = self._causes(LoggedFailure.NOTICED)
        if victims and not self._stall:
            return _unexplained(victims, exits)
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
        if failure.kind == LoggedFailure.RAISED or failure.signal not in (0, _SIGKILL):
            return _before(stall.first, failure.place)
        return not _before(failure.place, stall.first)

    def _own(self, failure: LoggedFailure) -> bool:
        """A victim often fails a second time as it cleans up."""
        ranks: Iterable[int | None] = failure.ranks or [None]
        noticed = [self._victim_since[rank] for rank in ranks if rank in self._victim_since]
        if noticed and failure.kind == LoggedFailure.RAISED and _WRAPPER.search(failure.message):
            return False
        return not (failure.ranks and any(_before(place, failure.place) for place in noticed))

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
            evidence.append(f"{capital(exited.message)}.")
        other = next((failure for failure in own if _gist(failure) != _gist(first)), None)
        if other is not None:
            evidence.append(f'{_who(other.ranks, "A rank")} also failed with "{other.message}".')
            if not _before(first.place, other.place):
                confidence = "possible"
                evidence.append("They are in different files, so their order is unknown.")
        waiting = sorted({rank for rank in self._victim_since if rank is not None} - set(ranks))
        if waiting:
            evidence.append(f"The errors of {named(waiting)} only follow from it.")
        what = f"raised {first.message}" if first.kind == LoggedFailure.RAISED else _death(first)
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
            advice=[_remedy(first), *([] if ranks else [_TAG_RANKS])],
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
            evidence=[
                f"{capital(first.message)}.",
                "The output shows no error before that, and the first to exit can be a victim.",
            ],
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


def _who(ranks: Iterable[int], otherwise: str) -> str:
    return capital(named(ranks)) if ranks else otherwise


def _death(failure: LoggedFailure) -> str:
    if re.search(r"(?i)oom|out of memory", failure.message):
        return "ran out of memory"
    return f"died of signal {failure.signal}"


def _remedy(failure: LoggedFailure) -> str:
    if failure.signal == _SIGKILL:
        return (
            "SIGKILL most often comes from the out-of-memory killer or from a pod's removal: "
            "see dmesg, sacct or `kubectl describe pod`."
        )
    if failure.kind == LoggedFailure.KILLED:
        return "Run with PYTHONFAULTHANDLER=1 to see the line on which native code fails."
    if re.search(r"(?i)out ?of ?memory|\boom\b|resource_?exhausted", failure.message):
        return "Lower the batch size, and check that no two ranks share a GPU."
    return "Mend this error first: the other ranks' errors and time-outs follow from it."


def _mismatch(mismatches: list[LoggedFailure]) -> Finding:
    first = mismatches[0]
    if first.kind == LoggedFailure.DIVERGED:
        advice = SAME_PATH
    elif "device" in first.message:
        advice = "Put the tensor on the same kind of device everywhere: does each rank see a GPU?"
    else:
        advice = "Pass the same shape, type and root on every rank; check the last, short batch."
    return Finding(
        kind="diverged" if first.kind == LoggedFailure.DIVERGED else "mismatch",
        ranks=[],
        waiting_ranks=[],
        operations=list(dict.fromkeys(name for f in mismatches for name in f.operations)),
        confidence="certain",
        summary=f"ranks disagree about an operation: {first.message.rstrip('.')}",
        evidence=["Each rank gets this error, and it does not show which side is the odd one."],
        advice=[advice],
    )


def _lost(lost: list[LoggedFailure]) -> Finding:
    first = next((failure for failure in lost if failure.ranks), lost[0])
    ranks = sorted({rank for failure in lost for rank in failure.ranks})
    finding = Finding(
        kind="unreachable",
        ranks=[],
        waiting_ranks=[],
        operations=[],
        confidence="likely",
        summary=f"a part of the job was lost: {first.message}",
        evidence=[f'The output says "{first.message}".'],
        advice=["Look for a preemption, a reboot or an out-of-memory kill on that host."],
    )
    if ranks:
        summary = f"{named(ranks)} {first.message}"
        return replace(finding, kind="crashed", ranks=ranks, summary=summary)
    return finding


def _transport(failure: LoggedFailure) -> Finding:
    advice = [CHECK_INTERFACES, "Check that no firewall stands between the hosts."]
    if re.search(r"shared memory|unhandled|internal error|completion|ibv_", failure.message):
        advice = [
            "Run with NCCL_DEBUG=INFO, and read the first WARN line.",
            "Try NCCL_P2P_DISABLE=1 or NCCL_IB_DISABLE=1, and in a container a larger /dev/shm.",
        ]
    return Finding(
        kind="transport",
        ranks=[],
        waiting_ranks=[],
        operations=[],
        confidence="possible",
        summary=f"ranks could not communicate: {failure.message}",
        evidence=["A peer that has died gives the same error, but the output shows no death."],
        advice=advice,
    )


def _unexplained(victims: list[LoggedFailure], exits: list[LoggedFailure]) -> Finding:
    noticed = sorted({rank for victim in victims for rank in victim.ranks})
    evidence = [f"{_who(noticed, 'A rank')} only noticed trouble elsewhere."]
    if exited := next((failure for failure in exits if failure.ranks), None):
        evidence.append(f"{capital(exited.message)}, but that can be a victim too.")
    return Finding(
        kind="crashed",
        ranks=[],
        waiting_ranks=noticed,
        operations=[],
        confidence="possible",
        summary=f"the output shows only a victim's error: {victims[0].message.split('. ')[0]}",
        evidence=evidence,
        advice=[
            "Look for an earlier error, and for a rank that printed none: it may have been "
            "killed, or have finished early with fewer steps.",
        ],
    )
