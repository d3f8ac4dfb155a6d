"""Waits from NCCL's own counts of launched collectives, which `--nccl-ras` adds.

They cover what nothing else counts: the collectives inside a TensorFlow or JAX step.
"""

from __future__ import annotations

from collections.abc import Iterator

from hvd_debug_proto.surroundings_pb2 import NcclCommunicator

from ...ranks import RankSet, named
from ..evidence import Evidence
from .graph import Wait


def nccl_waits(evidence: Evidence, explained: RankSet) -> Iterator[Wait]:
    """A rank that has launched more than another member, and runs no Python code, waits for it.

    `explained` are the ranks whose waits a better source shows.
    """
    for name, members in _stuck_communicators(evidence).items():
        totals = {rank: sum(member.launched.values()) for rank, member in members.items()}
        least = min(totals.values())
        behind = RankSet(rank for rank, total in totals.items() if total == least)
        ages = {
            rank: evidence.reports[rank].progress.frozen_s
            for rank in RankSet(members) - behind - explained
            if evidence.reports[rank].progress.frozen_s > 0
        }
        if ages:
            is_whole = len(members) == next(iter(members.values())).size
            yield Wait(
                ranks=RankSet(ages),
                awaited=behind,
                members=RankSet(members),
                operations=("an NCCL collective",),
                age_s=max(ages.values()),
                library="nccl",
                group=name,
                confidence="likely" if is_whole else "possible",
                number=least + 1,
                on_gpu=True,
            )


def describe_counts(evidence: Evidence, ranks: RankSet) -> Iterator[str]:
    """A line for each communicator of these ranks in which the counts differ."""
    for members in _stuck_communicators(evidence).values():
        if ranks & RankSet(members):
            alike: dict[str, list[int]] = {}
            for rank, member in members.items():
                counts = ", ".join(f"{n} {kind}" for kind, n in sorted(member.launched.items()))
                alike.setdefault(counts or "none", []).append(rank)
            sides = (f"{named(RankSet(who))}: {counts}" for counts, who in list(alike.items())[:4])
            yield f"collectives launched, by NCCL's count: {'; '.join(sides)}"


def _stuck_communicators(evidence: Evidence) -> dict[str, dict[int, NcclCommunicator]]:
    found: dict[str, dict[int, NcclCommunicator]] = {}
    for rank, report in evidence.reports.items():
        for member in report.surroundings.nccl:
            if member.stuck_apart:
                found.setdefault(member.id, {})[rank] = member
    return found
