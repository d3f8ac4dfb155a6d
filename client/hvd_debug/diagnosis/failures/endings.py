"""The ranks' own endings, as events."""

from __future__ import annotations

import math
import re
import signal
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from hvd_debug_proto.output_pb2 import Error
from hvd_debug_proto.report_pb2 import Ending, RankReport
from hvd_debug_proto.snapshot_pb2 import Absence

from ...ranks import RankSet
from ...verdict import Confidence
from ...wording import signal_name
from ..error_kinds import DISAGREEMENTS, error_kind, headline, is_victims_error
from ..evidence import Evidence, location_of
from ..graph import Wait
from ..ranks.states import ThreadStates
from ..thresholds import CANCELLATION_SLACK_S, TIE_S
from .failure import Event, Failure, Moment, Role, advice_for, disagreement, first_causes

_LAUNCHERS_SIGNALS = {signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP}
_MAX_MESSAGE = 200
_HOROVOD_FILE = re.compile(r"(?:^|-packages/)horovod/")


def ending_failures(evidence: Evidence, waits: Sequence[Wait], gave_up: RankSet) -> list[Failure]:
    """The first errors, the ranks that left before any error, and those that are simply gone."""
    job = evidence.snapshot.job
    since_s = job.cancelled_ago_s + CANCELLATION_SLACK_S if job.HasField("cancelled_by") else -1
    ended = ended_with(evidence, lambda ending: ending.age_s > since_s)
    victims = evidence.where(is_victims_error, ended - gave_up)
    victims |= _refused_by_horovod(evidence, ended - gave_up - victims)
    waited, rest = ended & gave_up, ended - gave_up - victims
    killed = rest & ended_with(evidence, _was_killed)
    errors = ended_with(evidence, lambda one: one.exception or one.exit_code or _crashed(one))
    failed = (rest - killed) & errors

    # A rank that left with its side of a disagreement has done nothing wrong by leaving. One
    # whose Python has ended, and that waits in a compiled exit handler, has not left.
    blameless = RankSet.union(w.ranks for w in waits if w.moved_on or w.ledger.library == "mpi")
    first_s = _age_of_first(evidence, waited | killed | failed)
    left = (rest - killed - failed - blameless) & ended_with(evidence, lambda e: e.age_s >= first_s)
    explained_s = _age_of_first(evidence, waited | failed | victims if left else waited | failed)
    events = [
        *(_event(evidence, rank, Role.GAVE_UP) for rank in waited),
        *(_event(evidence, rank, Role.OWN) for rank in failed),
        *_first_killed(evidence, killed, explained_s, waits),
    ]
    failures = first_causes(events)
    early = first_causes([_event(evidence, rank, Role.EXITED) for rank in left])
    if victims and not (failures or waits):  # Horovod's shutdown has emptied the queues
        level: Confidence = "likely" if len(left) < len(victims) else "possible"
        early = [replace(one, confidence=level, is_error=True, victims=victims) for one in early]
    failures += early
    if gone := evidence.absent(Absence.GONE):
        what = "is no longer running"
        failures.append(Failure(what, ("last_output",), "likely", ranks=gone, is_error=False))
    return failures


def ended_with(evidence: Evidence, test: Callable[[Ending], object]) -> RankSet:
    return evidence.where(lambda report: test(report.ending), evidence.having("ending"))


def timed_out(states: ThreadStates, waits: Sequence[Wait]) -> RankSet:
    """Ranks that gave up waiting. Their waits count as stalled whatever their age."""
    evidence = states.evidence
    # NCCL's watchdog gives up by aborting the process.
    aborted = ended_with(evidence, lambda ending: ending.signal == signal.SIGABRT)
    long = RankSet.union(wait.ranks for wait in waits if wait.age_s >= evidence.threshold_s)
    calls = {rank: states.stack_call(rank) for rank in aborted - long}
    long |= RankSet(r for r, call in calls.items() if call and call.age_s >= evidence.threshold_s)
    raised = evidence.where(lambda r: error_kind(r) == Error.TIMED_OUT, evidence.having("ending"))
    return (long & aborted) | raised


def _event(evidence: Evidence, rank: int, role: Role, confidence: Confidence = "certain") -> Event:
    report = evidence.reports[rank]
    ending, location = report.ending, location_of(report.ending.frames)
    if role is Role.GAVE_UP:
        return Event(role, Moment(0, -ending.age_s, -ending.age_s))
    # A handler for the launcher's SIGTERM may exit with any status, but seldom raises.
    slack_s = TIE_S if role is Role.OWN and (ending.exception or ending.signal) else 0
    # Nobody notices the error of a rank that lingers, as in MPI_Finalize.
    moment = Moment(0, -ending.age_s - slack_s, -ending.age_s if ending.gone else math.inf)
    if ending.exception and (error := error_kind(report)) in DISAGREEMENTS:
        failure = disagreement(headline(ending.message)[:_MAX_MESSAGE], error)
        return Event(Role.DISAGREEMENT, moment, failure)
    if ending.exception and error == Error.MAY_HAVE_WAITED:
        confidence = "possible"
    # Without its exit status or a recording, a rank that is gone may have ended normally.
    is_known = ending.signal or ending.exception or report.HasField("recording")
    is_abnormal = bool(is_known or evidence.snapshot.job.exit_status)
    is_error = role is Role.OWN or (role is Role.KILLED and is_abnormal)
    what, topics = _describe(ending), _advice(report)
    if ending.exit_code and _all_ran_to_the_end(evidence, ending.exit_code):
        what, topics = f"exited with status {ending.exit_code}", ("own_status",)
    failure = Failure(what, topics, confidence, location=location, is_error=is_error)
    return Event(role, moment, failure, [rank], (ending.exception or what, location))


def _all_ran_to_the_end(evidence: Evidence, status: int) -> bool:
    """Whether every rank exited by itself, with this status or 0, so that none was left waiting."""

    def has_exited(ending: Ending) -> bool:
        is_calm = ending.orderly and not (ending.exception or ending.signal)
        return is_calm and ending.gone and ending.exit_code in (0, status)

    return all(has_exited(report.ending) for report in evidence.reports.values()) and (
        evidence.reported == evidence.world
    )


def _first_killed(
    evidence: Evidence, killed: RankSet, explained_s: float, waits: Sequence[Wait]
) -> Iterator[Event]:
    """The rank that was killed from outside, as opposed to those that its launcher then ended."""
    first_s = _age_of_first(evidence, killed)
    if explained_s >= 0 and first_s < explained_s + TIE_S:
        return
    tied = killed & ended_with(evidence, lambda ending: ending.age_s + TIE_S >= first_s)
    # Most launchers ask with SIGTERM first. MPICH's sends SIGKILL at once. An unknown signal may be
    # that too, as the kernel forgets it once the launcher reaps the rank.
    sigkilled = ended_with(evidence, lambda e: not e.exception and e.signal in (signal.SIGKILL, 0))
    tied = tied & sigkilled or tied
    late = tied & RankSet.union(w.awaited for w in waits) - RankSet.union(w.ranks for w in waits)
    if len(tied) == 1:
        yield _event(evidence, tied.first, Role.KILLED)
    # An awaited rank may only have been a moment late, so it must also be the first to have ended.
    # The pid that MPICH's launcher reports is no help: it is often that of a rank that it killed.
    elif len(late) == 1 and _age_of_first(evidence, late) == _age_of_first(evidence, tied):
        yield _event(evidence, late.first, Role.KILLED, "likely")


def _refused_by_horovod(evidence: Evidence, ended: RankSet) -> RankSet:
    """The ranks in which Horovod raised an error after another rank had begun to exit.

    That exit shuts Horovod down on every rank. Any call then fails, and not always in those words.
    """
    raised = ended & ended_with(
        evidence, lambda e: e.exception and e.frames and _HOROVOD_FILE.search(e.frames[-1].file)
    )
    exit_s = _age_of_first(evidence, evidence.where(lambda r: r.ending.orderly, ended - raised))
    return evidence.where(lambda r: r.ending.age_s < exit_s and error_kind(r) == Error.OWN, raised)


def _age_of_first(evidence: Evidence, ended: RankSet) -> float:
    """-1 if there is no ending."""
    return max((evidence.reports[rank].ending.age_s for rank in ended), default=-1.0)


def _was_killed(ending: Ending) -> bool:
    """Whether it ended by a signal that a launcher might send, and was not already exiting."""
    if ending.exception:
        return ending.exception == "KeyboardInterrupt"
    return not (ending.orderly or ending.HasField("exit_code") or _crashed(ending))


def _crashed(ending: Ending) -> bool:
    return ending.signal not in (0, *_LAUNCHERS_SIGNALS)


def _describe(ending: Ending) -> str:
    if ending.exception:
        message = headline(ending.message)[:_MAX_MESSAGE]
        return f"raised {ending.exception}" + (f": {message}" if message else "")
    if ending.signal and not (ending.orderly and ending.signal in _LAUNCHERS_SIGNALS):
        return f"was killed by {signal_name(ending.signal)}"
    if ending.HasField("exit_code"):
        return f"exited early with status {ending.exit_code}"
    return "exited early" if ending.orderly else "ended abruptly"


def _advice(report: RankReport) -> tuple[str, ...]:
    ending = report.ending
    if ending.exception:
        return (*advice_for(error_kind(report)), *([] if ending.gone else ["still_exiting"]))
    if ending.orderly:
        is_seen = report.HasField("recording") or ending.HasField("exit_code")
        early = ("left_early",) if is_seen else ("unseen_error", "left_early")
        return ("crash_at_exit",) if _crashed(ending) else early
    if ending.signal == signal.SIGKILL or _crashed(ending):
        return advice_for(Error.OWN, ending.signal)
    return ("last_output",)
