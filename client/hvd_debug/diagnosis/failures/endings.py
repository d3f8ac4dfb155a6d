"""The first failures among the ranks' endings: those that no other rank's end has caused.

One failure brings on many. Peers lose their connections or time out, and the launcher signals
whoever is left. So an ending counts only if nothing before it could have caused it.
"""

from __future__ import annotations

import signal
from collections.abc import Sequence

from hvd_debug_proto.output_pb2 import Error
from hvd_debug_proto.report_pb2 import Ending, RankReport
from hvd_debug_proto.snapshot_pb2 import Absence

from ...ranks import RankSet
from ...verdict import Confidence, Location
from ..error_kinds import headline
from ..evidence import Evidence, location_of
from ..victims import error_kind, is_victims_error
from ..waits.graph import Wait
from .failure import Failure, advice_for, was_killed_by

_CANCELLATION_SLACK_S = 1.0  # a scheduler may signal the ranks just before it signals us
_TIE_S = 0.5  # endings reach us by different ways, so closer ones may be out of order
_LAUNCHERS_SIGNALS = {signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP}
_MAX_MESSAGE = 200

_Endings = dict[int, Ending]


def ending_failures(evidence: Evidence, recorded: Sequence[Wait]) -> list[Failure]:
    """The failures that came first. `recorded` are the waits in recorded calls and for a GPU."""
    endings = _endings(evidence)
    gave_up = _among(endings, timed_out(evidence, recorded))
    cut_off = _among(endings, evidence.where(is_victims_error))
    rest = {r: one for r, one in endings.items() if r not in gave_up and r not in cut_off}
    killed = {rank: one for rank, one in rest.items() if _was_killed(one)}
    failed = {rank: one for rank, one in rest.items() if rank not in killed and _is_error(one)}
    left = {rank: one for rank, one in rest.items() if rank not in killed and rank not in failed}

    first_error_s = _earliest(gave_up, killed, failed)
    blameless = RankSet.union(wait.ranks for wait in recorded if wait.moved_on)
    causes = {
        r: one for r, one in left.items() if one.age_s >= first_error_s and r not in blameless
    }
    explained_s = _earliest(gave_up, failed, cut_off if causes else {})
    first_killed, confidence = _first_killed(evidence, killed, explained_s, recorded)
    causes |= first_killed | _own_errors(failed, _earliest(gave_up, first_killed))

    alike: dict[tuple[str, Location | None], list[int]] = {}
    for rank, ending in sorted(causes.items()):
        alike.setdefault((_describe(ending), location_of(ending.frames)), []).append(rank)
    failures = [
        Failure(
            RankSet(ranks),
            what,
            _advice(evidence.reports[ranks[0]]),
            confidence if ranks[0] in killed else "certain",
            location=location,
            is_error=ranks[0] not in left
            and not (ranks[0] in killed and _may_have_finished(evidence, ranks[0])),
        )
        for (what, location), ranks in alike.items()
    ]
    if gone := RankSet(r for r, a in evidence.absences.items() if a.cause == Absence.GONE):
        what = "is no longer running"
        failures.append(Failure(gone, what, ("last_output",), "likely", is_error=False))
    return failures


def timed_out(evidence: Evidence, recorded: Sequence[Wait] = ()) -> RankSet:
    """Ranks that gave up waiting. Their waits count as stalled whatever their age."""
    # NCCL's watchdog gives up by aborting the process.
    long = RankSet.union(wait.ranks for wait in recorded if wait.age_s >= evidence.threshold_s)
    aborted = evidence.where(lambda report: report.ending.signal == signal.SIGABRT)
    return (long & aborted) | evidence.where(lambda r: error_kind(r) == Error.TIMED_OUT)


def _endings(evidence: Evidence) -> _Endings:
    job = evidence.snapshot.job
    since = job.cancelled_ago_s + _CANCELLATION_SLACK_S if job.HasField("cancelled_by") else -1
    return {
        rank: report.ending
        for rank, report in evidence.reports.items()
        if report.HasField("ending") and report.ending.age_s > since
    }


def _among(endings: _Endings, ranks: RankSet) -> _Endings:
    return {rank: endings[rank] for rank in ranks if rank in endings}


def _earliest(*groups: _Endings) -> float:
    """The age of the first of these endings; -1 if there is none."""
    return max((one.age_s for endings in groups for one in endings.values()), default=-1.0)


def _was_killed(ending: Ending) -> bool:
    """Whether it ended by a signal that a launcher might send, and was not already exiting."""
    if ending.exception:
        return ending.exception == "KeyboardInterrupt"
    if ending.orderly or ending.HasField("exit_code"):
        return False
    return not _crashed(ending)


def _crashed(ending: Ending) -> bool:
    return ending.signal not in (0, *_LAUNCHERS_SIGNALS)


def _is_error(ending: Ending) -> bool:
    return bool(ending.exception or ending.exit_code or _crashed(ending))


def _own_errors(failed: _Endings, before_s: float) -> _Endings:
    """Errors that came before any failed rank was gone, so that nobody could have noticed one.

    Those that raised the same error at the same place count too, however much later.
    """
    noticed_s = max(before_s, _earliest({rank: one for rank, one in failed.items() if one.gone}))
    first = {
        rank: one
        for rank, one in failed.items()
        # A handler for the launcher's SIGTERM may exit with any status, but seldom raises.
        if one.age_s + (_TIE_S if one.exception or one.signal else 0) >= noticed_s
    }
    known = {(one.exception, location_of(one.frames)) for one in first.values() if one.exception}
    return {
        rank: one
        for rank, one in failed.items()
        if rank in first or (one.exception, location_of(one.frames)) in known
    }


def _first_killed(
    evidence: Evidence, killed: _Endings, explained_s: float, recorded: Sequence[Wait]
) -> tuple[_Endings, Confidence]:
    """The rank that was killed from outside, as opposed to those that its launcher then ended."""
    first_s = _earliest(killed)
    if not killed or (explained_s >= 0 and first_s < explained_s + _TIE_S):
        return {}, "certain"
    tied = {rank: one for rank, one in killed.items() if one.age_s + _TIE_S >= first_s}
    # Most launchers ask with SIGTERM first. MPICH's sends SIGKILL at once.
    tied = {rank: one for rank, one in tied.items() if _may_be_sigkill(one)} or tied
    if len(tied) == 1:
        return tied, "certain"
    awaited = RankSet.union(wait.awaited for wait in recorded)
    sinks = _among(tied, awaited - RankSet.union(wait.ranks for wait in recorded))
    return (sinks, "likely") if len(sinks) == 1 else ({}, "possible")


def _may_be_sigkill(ending: Ending) -> bool:
    """True for an unknown signal too, as the kernel forgets it once the launcher reaps the rank."""
    return not ending.exception and ending.signal in (signal.SIGKILL, 0)


def _may_have_finished(evidence: Evidence, rank: int) -> bool:
    """Whether it may have ended normally: we have neither its exit status nor a recording."""
    report = evidence.reports[rank]
    is_known = report.ending.signal or report.ending.exception or report.HasField("recording")
    return not is_known and not evidence.snapshot.job.exit_status


def _describe(ending: Ending) -> str:
    if ending.exception:
        message = headline(ending.message)[:_MAX_MESSAGE]
        return f"raised {ending.exception}" + (f": {message}" if message else "")
    if ending.signal and not (ending.orderly and ending.signal in _LAUNCHERS_SIGNALS):
        return was_killed_by(ending.signal)
    if ending.HasField("exit_code"):
        return f"exited early with status {ending.exit_code}"
    return "exited early" if ending.orderly else "ended abruptly"


def _advice(report: RankReport) -> tuple[str, ...]:
    ending = report.ending
    if ending.exception:
        return advice_for(error_kind(report)) + ("still_exiting",) * (not ending.gone)
    if ending.orderly:
        return ("crash_at_exit",) if _crashed(ending) else ("left_early",)
    if ending.signal == signal.SIGKILL or _crashed(ending):
        return advice_for(Error.OWN, ending.signal)
    return ("last_output",)
