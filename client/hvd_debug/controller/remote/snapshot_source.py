"""One look at a job on many hosts: every agent's answer, and why any rank is missing."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from datetime import datetime, timezone

from hvd_debug_proto.agent_pb2 import AgentRequest
from hvd_debug_proto.report_pb2 import Gap
from hvd_debug_proto.service_pb2 import Depth, SnapshotRequest
from hvd_debug_proto.snapshot_pb2 import Absence, Snapshot

from .agent_connection import HostError, Link, wait_for
from .matching import SpreadJob

_HOSTS_NAMED = 3


class RemoteLook:
    def __init__(self, job: SpreadJob, links: Sequence[Link]) -> None:
        self._job = job
        self._ids = itertools.count(1)
        chosen = set(map(id, job.shares))
        held = {link: [s for s in link.shares or () if id(s) in chosen] for link in links}
        self._shares = {link: shares for link, shares in held.items() if shares}
        self._unopened = {link.host.name: link.trouble for link in links if link.trouble}

    def __call__(self, depth: Depth.ValueType, suspects: Collection[int] = ()) -> Snapshot:
        now = datetime.now(timezone.utc).isoformat(timespec="seconds")
        snapshot = Snapshot(job=self._job.job, taken_at=now)
        self._ask_all(SnapshotRequest(depth=depth, suspects=suspects))
        for link, shares in self._shares.items():
            if link.answer is not None:
                snapshot.reports.extend(link.answer.reports)
                snapshot.parts.MergeFrom(link.answer.parts)
                snapshot.absences.extend(link.answer.absences)
            elif link.trouble:
                gap = _gap(link.trouble.why, link.trouble.remedy)
                for share in shares:
                    for rank in share.ranks:
                        snapshot.absences.add(rank=rank, host=share.host, gap=gap)
        for report in snapshot.reports:
            report.identity.job = snapshot.job.id
        self._add_ranks_never_found(snapshot)
        return snapshot

    def _ask_all(self, request: SnapshotRequest) -> None:
        links, number = list(self._shares), next(self._ids)
        wait_for(links, lambda _: True)  # a host that was silent may have spoken since
        for link, shares in self._shares.items():
            link.ask(AgentRequest(id=number, jobs=[s.job.id for s in shares], look=request))
        asked = [link for link in links if link.trouble is None]
        wait_for(asked, lambda link: link.answer is not None)

    def _add_ranks_never_found(self, snapshot: Snapshot) -> None:
        # An elastic job's size is what its ranks say now.
        sizes = [r.identity.world_size for r in snapshot.reports if not r.ending.gone]
        size = snapshot.job.world_size = max(sizes, default=0) or snapshot.job.world_size
        known = {r.identity.rank for r in snapshot.reports} | {a.rank for a in snapshot.absences}
        absence = self._explain_missing(size)
        for rank in sorted(set(range(size)) - known):
            snapshot.absences.add(rank=rank).MergeFrom(absence)

    def _explain_missing(self, size: int) -> Absence:
        """Nothing says which ranks a host has until it answers, so this is by elimination."""
        shares, unopened = self._job.shares, self._unopened
        if sum(share.started_ranks for share in shares) == size:
            gap = _gap("the process has ended", "Look at the job's output.")
            return Absence(cause=Absence.GONE, gap=gap)
        if not unopened:
            why = "it was found on none of the hosts that were looked at"
            remedy = "Name every host of the job; if you did, look for its end in the job's output."
            return Absence(cause=Absence.ELSEWHERE, gap=_gap(why, remedy))
        troubles: list[HostError] = list(unopened.values())
        why = "; ".join(trouble.why for trouble in troubles[:_HOSTS_NAMED])
        if len(troubles) > _HOSTS_NAMED:
            why += f"; and {len(troubles) - _HOSTS_NAMED} more hosts"
        lost_none = all(len(share.ranks) >= share.started_ranks for share in shares)
        is_down = lost_none and all(trouble.is_down for trouble in troubles)
        return Absence(
            cause=Absence.SILENT if is_down else Absence.ELSEWHERE,
            host=next(iter(unopened)) if lost_none and len(unopened) == 1 else "",
            gap=_gap(why, troubles[0].remedy),
        )


def _gap(why: str, remedy: str) -> Gap:
    return Gap(what="report", why=why, remedy=remedy)
