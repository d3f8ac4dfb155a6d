"""The recorded ranks of a job, indexed by group: who belongs, and how far each has come."""

from __future__ import annotations

from functools import cached_property

from ....ranks import RankSet
from ...evidence import Evidence
from .calls import is_still_computing, waited_on


class RecordedJob:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self.recordings = {
            rank: report.recording
            for rank, report in evidence.reports.items()
            if report.HasField("recording")
        }
        self.waiting = {
            rank: calls
            for rank in self.recordings
            if (calls := waited_on(evidence, evidence.reports[rank]))
        }
        self.members: dict[str, RankSet] = {}
        # For each group, the ranks by how many collectives they have begun in it.
        self._counts: dict[str, dict[int, list[int]]] = {}
        renumbered = set()
        for rank, recording in self.recordings.items():
            report = evidence.reports[rank]
            early = {c.group for c in recording.open if is_still_computing(evidence, report, c)}
            for group in recording.groups:
                self.members[group.id] = evidence.members(group.members)
                begun = group.collectives - (group.id in early)
                self._counts.setdefault(group.id, {}).setdefault(begun, []).append(rank)
                if group.HasField("own_rank") and group.own_rank != rank:
                    renumbered.add(group.id)
        for name in renumbered:  # its members are not in the launcher's numbers
            del self.members[name]

    def have_begun(self, group: str, sequence: int) -> RankSet:
        counts = self._counts[group].items()
        return RankSet(rank for begun, ranks in counts if begun >= sequence for rank in ranks)

    def is_level(self, group: str) -> bool:
        """Every member that knows the group has begun as many collectives in it."""
        counts = self._counts[group]
        return len(counts) == 1 and sum(map(len, counts.values())) == len(self.members[group])

    @cached_property
    def unsure(self) -> RankSet:
        """Ranks that may be in any call without our knowing."""
        evidence = self.evidence
        outside = evidence.with_stacks - evidence.where(lambda report: report.stack_call.library)
        return evidence.world - RankSet(self.recordings) - outside - self.ended

    @cached_property
    def ended(self) -> RankSet:
        return self.evidence.where(lambda report: report.HasField("ending"))

    @cached_property
    def finished(self) -> RankSet:
        """Ranks that ran to the end of the program."""
        return self.evidence.where(
            lambda r: r.ending.orderly and not (r.ending.exception or r.ending.exit_code)
        ) - RankSet(self.waiting)
