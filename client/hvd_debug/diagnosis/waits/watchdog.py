"""Waits from what PyTorch's NCCL watchdog prints: each rank's last enqueued and completed work.

The members of a group number their collectives alike, so the numbers show who has not reached the
operation that timed out, and who ran another one under its number.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from hvd_debug_proto.output_pb2 import LoggedWork, OutputEvidence

from ...ranks import RankSet
from .graph import NOBODY, Wait

DEFAULT_GROUP = "0"
# These are numbered apart from the collectives, and differently on each rank.
_POINT_TO_POINT = ("SEND", "RECV", "COALESCED")
_SAME_SIZE_ON_ALL = ("ALLREDUCE", "BROADCAST", "REDUCE", "_ALLGATHER_BASE", "_REDUCE_SCATTER_BASE")


def watchdog_waits(output: OutputEvidence, timeout: Wait) -> list[Wait]:
    """Refine `timeout`, which only says who printed a time-out, group by group."""
    groups: defaultdict[str, list[LoggedWork]] = defaultdict(list)
    for work in output.work:
        groups[work.group].append(work)
    # Before PyTorch 2.3 no group is named. A rank with its global number is in the default one.
    if all(_rank(work) == work.group_rank for work in groups[""]) and DEFAULT_GROUP not in groups:
        groups[DEFAULT_GROUP] = groups[""]
    del groups[""]
    waits = [
        wait
        for name, members in groups.items()
        if _can_compare(name, members)
        for wait in _group_waits(replace(timeout, group=name), members, output.world_size)
    ]
    # A rank that is behind in one group may be waiting in another, whose state is not printed.
    is_tagged = all(work.HasField("rank") for work in output.work)
    waits = [
        wait
        if is_tagged and (wait.members or len(groups) == 1)
        else replace(wait, confidence="possible")
        for wait in waits
    ]
    rest = timeout.ranks - RankSet.union(wait.ranks for wait in waits)
    return [*waits, replace(timeout, ranks=rest)] if rest or not waits else waits


def _rank(work: LoggedWork) -> int:
    return work.rank if work.HasField("rank") else work.group_rank


def _can_compare(name: str, members: list[LoggedWork]) -> bool:
    """Whether their counts compare. Two with one group rank show that groups share the name."""
    return (
        len({work.group_rank for work in members}) == len(members)
        and (name == DEFAULT_GROUP or all(work.HasField("rank") for work in members))
        and not any(work.operation in _POINT_TO_POINT for work in members)
    )


def _group_waits(timeout: Wait, members: list[LoggedWork], world_size: int) -> Iterator[Wait]:
    stuck = [work for work in members if work.operation or work.enqueued > work.completed]
    if not stuck:
        return
    number = min(work.sequence or work.completed + 1 for work in stuck)
    seen, waiting = RankSet(map(_rank, members)), RankSet(map(_rank, stuck))
    behind = RankSet(_rank(w) for w in members if w.HasField("enqueued") and w.enqueued < number)
    behind -= waiting
    is_default = timeout.group == DEFAULT_GROUP
    everyone = RankSet(range(max(world_size, max(seen) + 1))) if is_default else seen
    sides: defaultdict[tuple[str, int | None], list[int]] = defaultdict(list)
    for work in stuck:
        if work.sequence == number:
            has_size = work.operation in _SAME_SIZE_ON_ALL and work.HasField("input_elements")
            sides[work.operation, work.input_elements if has_size else None].append(_rank(work))
    operations = tuple(dict.fromkeys(name for name, _ in sides)) or timeout.operations
    wait = replace(timeout, ranks=waiting, operations=operations, unsure=everyone - seen)
    if behind:
        yield replace(wait, awaited=behind, confidence="likely")
    elif len(sides) > 1:
        differing = RankSet(rank for ranks in sides.values() for rank in ranks)
        for (name, elements), ranks in sides.items():
            yield replace(
                wait,
                ranks=RankSet(ranks),
                awaited=differing - RankSet(ranks),
                members=everyone,
                unsure=everyone - differing,
                operations=(name,),
                arguments={} if elements is None else {"elements": str(elements)},
                confidence="likely",
            )
    elif is_default and world_size and seen == everyone:
        yield replace(wait, members=waiting, unsure=NOBODY, confidence="likely")
    else:
        yield wait
