"""Waits from the recorder: mpi4py and torch.distributed calls, with their groups and numbers."""

from __future__ import annotations

from collections.abc import Iterator

from hvd_debug_proto.report_pb2 import COLLECTIVE, RECEIVE, SEND, Call

from ..ranks import RankSet
from .evidence import Evidence, location_of
from .waits import NOBODY, Wait, named_arguments

_Signature = tuple[str, tuple[tuple[str, str], ...]]


def recorded_waits(evidence: Evidence) -> Iterator[Wait]:
    recorded = evidence.where(lambda report: report.HasField("recording"))
    members = {
        group.id: evidence.members(group.members)
        for rank in recorded
        for group in evidence.reports[rank].recording.groups
    }
    collectives: dict[tuple[str, int], dict[_Signature, dict[int, Call]]] = {}
    for rank in recorded:
        for call in evidence.reports[rank].recording.open:
            if not call.blocking or call.group not in members:
                continue
            if call.kind == COLLECTIVE:
                sides = collectives.setdefault((call.group, call.sequence), {})
                sides.setdefault(_signature(call), {})[rank] = call
            elif call.kind in (SEND, RECEIVE):
                yield _point_to_point(rank, call, members[call.group])
    for (group, sequence), sides in collectives.items():
        begun = _have_begun(evidence, members[group] & recorded, group, sequence)
        for signature, calls in sides.items():
            elsewhere = RankSet(r for other in sides if other != signature for r in sides[other])
            unsure = members[group] - evidence.reported
            call = calls[min(calls)]
            yield Wait(
                ranks=RankSet(calls),
                awaited=(members[group] - begun - unsure) | elsewhere,
                members=members[group],
                operations=(call.name,),
                age_s=max(one.age_s for one in calls.values()),
                library=call.library,
                group=group,
                unsure=unsure,
                arguments=dict(signature[1]),
                site=location_of([call.site]),
            )


def _signature(call: Call) -> _Signature:
    return call.name, tuple(named_arguments(call.arguments).items())


def _have_begun(evidence: Evidence, ranks: RankSet, group: str, sequence: int) -> RankSet:
    return RankSet(
        rank
        for rank in ranks
        for known in evidence.reports[rank].recording.groups
        if known.id == group and known.collectives >= sequence
    )


def _point_to_point(rank: int, call: Call, members: RankSet) -> Wait:
    ranks = RankSet.one(rank)
    has_peer = call.HasField("peer")
    return Wait(
        ranks=ranks,
        awaited=RankSet([call.peer]) if has_peer else members - ranks,
        members=RankSet([rank, call.peer]) if has_peer else members,
        operations=(call.name,),
        age_s=call.age_s,
        library=call.library,
        group=call.group,
        kind=call.kind,
        unsure=NOBODY,
        any_of=not has_peer,
        arguments={"tag": str(call.tag)} if call.HasField("tag") else {},
        site=location_of([call.site]),
    )
