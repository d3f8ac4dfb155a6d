"""The recorded ranks of a job, indexed by group: who belongs, and how far each has come."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property

from hvd_debug_proto.report_pb2 import Recording

from ....ranks import RankSet
from ...evidence import Evidence
from .calls import is_still_computing, waited_on


class RecordedJob:
    def __init__(
        self, evidence: Evidence, recordings: Mapping[int, Recording] | None = None
    ) -> None:
        """`recordings` are Flight Recorder's. By default, those of our own recorder are taken."""
        self.evidence = evidence
        reports = evidence.reports
        own = {r: report.recording for r, report in reports.items() if report.HasField("recording")}
        self.recordings = own if recordings is None else recordings
        self.waiting = {r: calls for r in own if (calls := waited_on(evidence, reports[r]))}
        self.members: dict[str, RankSet] = {}
        self.tracked: set[str] = set()  # groups in which we know which calls have completed
        # For each group, the ranks by how many collectives they have begun in it.
        self._counts: dict[str, dict[int, list[int]]] = {}
        self._uncounted: dict[str, list[int]] = {}  # ranks whose count is only a lower bound
        renumbered = set()
        for rank, recording in self.recordings.items():
            early = {
                c.group for c in recording.open if is_still_computing(evidence, reports[rank], c)
            }
            for group in recording.groups:
                self.members[group.id] = evidence.members(group.members)
                begun = group.collectives - (group.id in early)
                self._counts.setdefault(group.id, {}).setdefault(begun, []).append(rank)
                if group.HasField("completed"):
                    self.tracked.add(group.id)
                if group.at_least:
                    self._uncounted.setdefault(group.id, []).append(rank)
                if group.HasField("own_rank") and group.own_rank != rank:
                    renumbered.add(group.id)
        # Gloo does not record the members of a subgroup. We know those that have used it.
        self.partly_known = {group for group, members in self.members.items() if not members}
        for name in self.partly_known:
            self.members[name] = self.have_begun(name, 0)
        for name in renumbered:  # its members are not in the launcher's numbers
            del self.members[name]

    def have_begun(self, group: str, sequence: int) -> RankSet:
        counts = self._counts[group].items()
        return RankSet(rank for begun, ranks in counts if begun >= sequence for rank in ranks)

    def begun_by_all(self, group: str) -> int:
        """Return how many collectives every member has begun, leaving out those we cannot see."""
        never_used = self.members[group] - self.have_begun(group, 0) - self.unsure
        return 0 if never_used else min(self._counts[group])

    def unsure_in(self, group: str) -> RankSet:
        return (self.members[group] & self.unsure) | RankSet(self._uncounted.get(group, ()))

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
        return self.evidence.finished - RankSet(self.waiting)
