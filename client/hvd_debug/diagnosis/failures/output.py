"""The errors, deaths and stalls in a job's output, as events."""

from __future__ import annotations

import re
import signal
from collections.abc import Iterator
from dataclasses import replace

from hvd_debug_proto.output_pb2 import Error, LoggedFailure, LogPlace, OutputEvidence

from ...ranks import RankSet, named
from ...verdict import Location
from ...wording import signal_name
from ..timeline import is_before, main_stall
from .failure import Event, Failure, Moment, Role, advice_for, disagreement, first_causes

_DISAGREEMENTS = (LoggedFailure.MISMATCHED, LoggedFailure.DIVERGED)
_OWN = (LoggedFailure.RAISED, LoggedFailure.KILLED)
_A_PEER_MAY_BE_DEAD = "a peer that has died gives the same error, but the output shows no death"
_MAY_BE_A_VICTIM = "the first to exit can be a victim"
_MAY_BE_BUFFERED = "progress lines follow it, but they may have been in other ranks' buffers"


def explaining_failure(output: OutputEvidence) -> Failure | None:
    """The first failure, unless a stall shows that its ranks were still at work afterwards."""
    stall, failure = main_stall(output), logged_failure(output)
    if not (stall and failure):
        return failure
    missing, waiting = RankSet(stall.missing_ranks), RankSet(stall.waiting_ranks)
    are_waiting = failure.ranks and failure.ranks <= waiting
    return None if are_waiting or (missing and not failure.ranks & missing) else failure


def logged_failure(output: OutputEvidence) -> Failure | None:
    log = _Log(output)
    causes = first_causes(list(log.events()))
    return log.completed(causes[0]) if causes else None


def first_of_kind(output: OutputEvidence, *kinds: int) -> LoggedFailure | None:
    return next((f for f in _lasting(output) if f.kind in kinds and not f.progress_followed), None)


def _lasting(output: OutputEvidence) -> list[LoggedFailure]:
    """The errors since the last restart that their ranks are not seen to have survived."""
    return [
        failure
        for failure in output.failures
        if not failure.survived and not any(is_before(failure.place, p) for p in output.restarts)
    ]


class _Log:
    def __init__(self, output: OutputEvidence) -> None:
        lasting, self._stall = _lasting(output), main_stall(output)
        self._all = [failure for failure in lasting if not failure.progress_followed]
        self._outlived = [f for f in lasting if f.progress_followed and f.kind in _OWN]
        self._victims = [f for f in self._all if f.kind in (f.NOTICED, *_DISAGREEMENTS)]
        self._divergence = next((f for f in self._victims if f.kind == f.DIVERGED), None)
        self._exits = [f for f in self._all if f.kind == f.EXITED]
        # Of the reports of one signal, the first that gives a rank and the first that gives a line.
        killed = [f for f in reversed(self._all) if f.kind == f.KILLED]
        self._named_in = {failure.signal: failure for failure in killed if failure.ranks}
        self._located_in = {failure.signal: failure for failure in killed if failure.file}
        self._has_crashed = any(failure.signal not in (0, signal.SIGKILL) for failure in killed)
        # NCCL prints the reason for a system error, such as a lack of memory, after the error.
        lost = [f for f in self._all if f.kind == f.NETWORK and f.error_kind != Error.NCCL_SYSTEM]
        cut_off = reversed([*self._victims, *lost])
        self._victim_since = {rank: f.place for f in cut_off for rank in f.ranks or [None]}
        self._cut_off = RankSet(rank for rank in self._victim_since if rank is not None)
        # The first exit that a launcher reports, unless a victim can have exited before it.
        first = max((f for f in self._exits if f.ranks), key=lambda f: f.first_to_end, default=None)
        is_first = first and all(is_before(first.place, victim.place) for victim in self._victims)
        self._first_exit = first if is_first else None
        has_exit_status = any(f.first_to_end and not f.signal for f in self._all)
        self._a_rank_exited_first = has_exit_status and not self._victims

    def events(self) -> Iterator[Event]:
        """Those that say more come first, as the first of a role is the one that is told."""
        if self._stall:
            yield Event(Role.GAVE_UP, _moment(self._stall.first))
        yield from filter(None, map(self._event, sorted(self._all, key=self._says_less)))
        # The last error that the job seemed to outlive, of a rank that was not heard of again.
        silent = (f for f in reversed(self._outlived) if not RankSet(f.ranks) & self._cut_off)
        if (last := next(silent, None)) and (self._victims or self._may_have_ended(last)):
            crash = replace(_crash(last, last, _MAY_BE_BUFFERED), confidence="possible")
            yield Event(Role.OUTLIVED, _moment(last.place), crash, last.ranks)

    def completed(self, failure: Failure) -> Failure:
        """Add the victims, and the rank if only the launcher's report gives it."""
        if failure.kind != "crashed":
            return failure
        ranks, notes, topics = failure.ranks, list(failure.notes), failure.topics
        if not ranks and self._first_exit and "tag_ranks" in topics:
            ranks = RankSet(self._first_exit.ranks)
            notes.append(_quoted("then came", self._first_exit))
        others = (f for f in self._all if f.kind == f.RAISED and f.message not in failure.what)
        other = next((f for f in others if not RankSet(f.ranks) & (ranks | self._cut_off)), None)
        if other:
            who = named(other.ranks) if other.ranks else "a rank"
            notes.append(_quoted(f"{who} also failed with", other))
        if victims := self._cut_off - ranks:
            notes.append(f"the errors of {named(victims)} only follow from another's")
        topics = tuple(topic for topic in topics if not (ranks and topic == "tag_ranks"))
        return replace(failure, ranks=ranks, victims=victims, notes=tuple(notes), topics=topics)

    def _may_have_ended(self, error: LoggedFailure) -> bool:
        """Whether the job was cut short, and no other rank is said to have exited first."""
        if not self._exits:
            return any(failure.kind == failure.TERMINATED for failure in self._all)
        exited = set(self._exits[0].ranks)
        return not (exited and error.ranks and exited.isdisjoint(error.ranks))

    def _says_less(self, failure: LoggedFailure) -> tuple[bool, ...]:
        return (
            failure.error_kind == Error.NCCL_SYSTEM,
            failure.kind == failure.LOST and not failure.ranks,
            failure.kind == failure.EXITED and failure is not self._first_exit,
        )

    def _event(self, logged: LoggedFailure) -> Event | None:
        moment, message, ranks = _moment(logged.place), logged.message, logged.ranks
        if logged.kind in (logged.RAISED, logged.KILLED):
            return self._own_event(logged, moment)
        if logged.kind in _DISAGREEMENTS:
            told = self._divergence or logged  # other operations also have other arguments
            error = Error.OPERATIONS_DIFFER if self._divergence else logged.error_kind
            failure = disagreement(told.message, error or Error.ARGUMENTS_DIFFER)
            failure = replace(failure, operations=tuple(logged.operations))
            return Event(Role.DISAGREEMENT, moment, failure, gist="a disagreement")
        if logged.kind == logged.LOST:
            what = message if ranks else f"a part of the job was lost: {message}"
            failure = Failure(what, ("lost_host",), "likely", "crashed" if ranks else "unreachable")
            return Event(Role.LOST, moment, failure, ranks, "a loss")
        if logged.kind == logged.NETWORK:
            what = f"ranks could not communicate: {message}"
            topics = advice_for(logged.error_kind or Error.CANNOT_CONNECT)
            failure = Failure(what, topics, "possible", "transport", notes=(_A_PEER_MAY_BE_DEAD,))
            return Event(Role.NETWORK, moment, failure)
        if logged.kind == logged.NOTICED and not self._stall:
            what = f"failed, but the output shows only a victim's error: {message}".split(". ")[0]
            then = [f"then {f.message}, but that can be a victim too" for f in self._exits[:1]]
            failure = Failure(what, ("earlier_error",), "possible", notes=tuple(then))
            return Event(Role.VICTIM, moment, failure)
        if logged.kind == logged.EXITED and not self._victims and (ranks or not self._stall):
            telling = [line for line in logged.context if not line.endswith(":")]  # no headings
            after = "".join(f', after "{line}"' for line in telling[-1:])
            notes = (*_lines_before(logged), _MAY_BE_A_VICTIM)
            failure = Failure(f"ended early: {message}{after}", ("last_output",), "possible")
            return Event(Role.EXITED, moment, replace(failure, notes=notes), ranks)
        is_cancelled = logged.kind in (logged.EVICTED, logged.CANCELLED)
        return Event(Role.CANCELLED, moment) if is_cancelled else None

    def _own_event(self, logged: LoggedFailure, moment: Moment) -> Event | None:
        """None if the rank is a victim, which often fails again as it cleans up."""
        noticed = [self._victim_since[r] for r in logged.ranks or [None] if r in self._victim_since]
        is_later = logged.ranks and any(is_before(place, logged.place) for place in noticed)
        if is_later or (noticed and logged.error_kind == Error.WRAPPER):
            return None
        if logged.kind == logged.RAISED:
            if self._stall and set(logged.ranks) & set(self._stall.missing_ranks):
                # The late rank says at last what was wrong before the stall.
                stall = self._stall.first
                moment = Moment(stall.file, stall.offset - 1, stall.offset - 1)
            gist = re.sub(r"\d+", "0", logged.message[:80])[:50]  # sizes and devices differ
            return Event(Role.OWN, moment, _crash(logged, logged), logged.ranks, gist)
        if logged.signal == signal.SIGKILL and logged.ranks and self._a_rank_exited_first:
            return None  # torchrun kills the ranks that outlast its SIGTERM
        # A launcher kills the rest as it cleans up, so only the first rank that is named counts.
        named_first = logged if logged.ranks else self._named_in.get(logged.signal, logged)
        failure = _crash(self._located_in.get(logged.signal, logged), named_first)
        if logged.signal == signal.SIGKILL and self._has_crashed:
            # A launcher may list the ranks that it killed before the one that crashed.
            failure = replace(failure, confidence="possible")
        role = Role.KILLED if logged.signal in (0, signal.SIGKILL) else Role.OWN
        return Event(role, moment, failure, named_first.ranks)


def _moment(place: LogPlace) -> Moment:
    return Moment(place.file, place.offset, place.offset, place.time)


def _crash(logged: LoggedFailure, named_in: LoggedFailure, *remarks: str) -> Failure:
    """`named_in` is the message that gives its rank, which may be another."""
    is_raised = logged.kind == logged.RAISED
    topics = advice_for(logged.error_kind, 0 if is_raised else logged.signal)
    if is_raised:
        what, topics = f"raised {logged.message}", (*topics, "tag_ranks")
    elif logged.error_kind == Error.HOST_MEMORY:
        what = "ran out of memory"
    elif logged.error_kind == Error.GPU_FAULT:
        what = f"met a GPU fault: {logged.message}"
    elif logged.signal:
        what = f"was killed by {signal_name(logged.signal)}"
        topics = ("native_crash_here",) if logged.file and topics == ("native_crash",) else topics
    else:
        what, topics = f"died: {logged.message}", ("last_output", "sigkill")
    notes = [_quoted("the first failure is", logged), *_lines_before(logged)]
    if named_in != logged:
        notes.append(_quoted("then came", named_in))
    if logged.log_name and not named_in.ranks:
        what = f"in {logged.log_name} {what}"
    location = Location(logged.file, logged.line_number, logged.function) if logged.file else None
    failure = Failure(what, topics, "likely", location=location, notes=(*notes, *remarks))
    return replace(failure, traceback=tuple(logged.traceback))


def _lines_before(logged: LoggedFailure) -> list[str]:
    return [f'before that, the output says "{line}"' for line in logged.context]


def _quoted(lead: str, failure: LoggedFailure) -> str:
    return f'{lead} "{failure.message}"' + (f" in {failure.log_name}" if failure.log_name else "")
