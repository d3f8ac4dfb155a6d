"""Waits in recorded collectives.

The members of a group must make the same collectives in the same order. So a rank in the group's
nth waits for those that have not begun their nth, and for those whose nth is something else.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from hvd_debug_proto.report_pb2 import COLLECTIVE, Call

from ....ranks import RankSet
from ...evidence import location_of
from ..graph import Wait, named_arguments
from .groups import RecordedJob

_Calls = dict[int, Call]  # by rank
PROGRAM_END = "the end of the program"


def collective_waits(job: RecordedJob, group: str, stuck: dict[int, _Calls]) -> Iterator[Wait]:
    """`stuck` holds the calls that ranks wait in, by their number in the group."""
    first = min(stuck)
    if not _absent(job, group, first) and (sides := _first_disagreement(job, group, first)):
        age_s = max(call.age_s for call in stuck[first].values())
        everyone = RankSet(rank for side in sides for rank in side)
        for side in sides:
            wait = _wait(job, group, side, everyone - RankSet(side))
            has_moved_on = any(
                rank not in stuck[first] or call.sequence != first for rank, call in side.items()
            )
            unsure = job.members[group] - everyone
            yield replace(wait, age_s=age_s, moved_on=has_moved_on, unsure=unsure)
        stuck = {
            number: {rank: call for rank, call in calls.items() if rank not in everyone}
            for number, calls in stuck.items()
        }
    for number, calls in stuck.items():
        if calls:
            yield from _waits_for_absent(job, group, number, calls)


def _waits_for_absent(job: RecordedJob, group: str, number: int, calls: _Calls) -> Iterator[Wait]:
    absent = _absent(job, group, number) or _not_progressing(job, group, number)
    for side in _sides(calls, by_arguments=False):
        yield _wait(job, group, side, absent | (RankSet(calls) - RankSet(side)))
    # One rank with a step too many is the odd one; the others have not left early.
    finished = absent & job.finished
    if len(finished) > len(job.members[group] - finished):
        wait = _wait(job, group, calls, RankSet(calls))
        yield replace(
            wait,
            ranks=finished,
            operations=(PROGRAM_END,),
            arguments={},
            site=None,
            moved_on=True,
            confidence="likely",
        )


def _wait(job: RecordedJob, group: str, calls: _Calls, awaited: RankSet) -> Wait:
    call = calls[min(calls)]
    return Wait(
        ranks=RankSet(calls),
        awaited=awaited,
        members=job.members[group],
        operations=(call.name,),
        age_s=max(one.age_s for one in calls.values()),
        library=call.library,
        group=group,
        number=call.sequence,
        unsure=job.unsure_in(group),
        arguments=named_arguments(call.arguments),
        site=location_of([call.site]),
    )


def _absent(job: RecordedJob, group: str, number: int) -> RankSet:
    return job.members[group] - job.have_begun(group, number) - job.unsure_in(group)


def _not_progressing(job: RecordedJob, group: str, number: int) -> RankSet:
    """Return the members that posted it and left MPI, which advances only inside its calls."""
    return RankSet(
        rank
        for rank in job.members[group] - RankSet(job.waiting) - job.unsure
        if rank in job.recordings
        for call in job.recordings[rank].open
        if (call.library, call.kind, call.group, call.sequence)
        == ("mpi4py", COLLECTIVE, group, number)
    )


def _first_disagreement(job: RecordedJob, group: str, latest: int) -> list[_Calls]:
    """Group the members by what they did at the last number where they differ, if any.

    A broadcast or a reduction may return on some ranks before the rest have joined in. So the rank
    with the wrong root can be long gone, and the one that is stuck can be innocent.
    """
    history = _history(job, group)
    # Where completion is known, what has completed everywhere did match.
    oldest = latest if group in job.tracked else 0
    for number in sorted((n for n in history if oldest <= n <= latest), reverse=True):
        if number < latest and len(history[number]) < len(history.get(latest, ())):
            break  # beyond what every rank remembers, sides could not be counted
        if len(sides := _sides(history[number], by_arguments=True)) > 1:
            return sides
    return []


def first_unmatched(job: RecordedJob, group: str) -> int:
    """Return the first number that some member has not begun, or at which the members differ."""
    history = _history(job, group).items()
    differing = (number for number, calls in history if len(_sides(calls, by_arguments=True)) > 1)
    return min([job.begun_by_all(group) + 1, *differing])


def _history(job: RecordedJob, group: str) -> dict[int, _Calls]:
    history: dict[int, _Calls] = {}
    for rank in filter(job.recordings.__contains__, job.members[group]):
        for call in (*job.recordings[rank].recent, *job.recordings[rank].open):
            if call.group == group and call.kind == COLLECTIVE:
                history.setdefault(call.sequence, {})[rank] = call
    return history


def _sides(calls: _Calls, by_arguments: bool) -> list[_Calls]:
    """Group the ranks by their call, and by those arguments that every rank has recorded."""
    arguments = {rank: named_arguments(c.arguments) for rank, c in calls.items() if by_arguments}
    compared = sorted(set.intersection(*map(set, arguments.values()))) if arguments else []
    sides: dict[tuple[str, ...], _Calls] = {}
    for rank, call in calls.items():
        name = "Barrier" if call.name == "barrier" else call.name  # one operation in mpi4py
        sides.setdefault((name, *(arguments[rank][key] for key in compared)), {})[rank] = call
    return list(sides.values())
