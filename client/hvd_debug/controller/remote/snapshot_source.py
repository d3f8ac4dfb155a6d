"""Takes a snapshot of a job on many hosts: every agent's answer, and why any rank is missing."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from datetime import datetime, timezone

from hvd_debug_proto.agent_pb2 import AgentRequest
from hvd_debug_proto.service_pb2 import Depth, SnapshotRequest
from hvd_debug_proto.snapshot_pb2 import Snapshot

from ..absences import add_missing_ranks, not_on_these_hosts
from .agent_connection import AgentConnection, wait_for
from .matching import MultiHostJob


class RemoteSnapshotSource:
    def __init__(self, job: MultiHostJob, agents: Sequence[AgentConnection]) -> None:
        self._job = job
        self._ids = itertools.count(1)
        chosen = set(map(id, job.host_jobs))
        held = {agent: [s for s in agent.host_jobs or () if id(s) in chosen] for agent in agents}
        self._host_jobs = {agent: host_jobs for agent, host_jobs in held.items() if host_jobs}
        self._failed = [agent.absence for agent in agents if agent.absence]

    def __call__(self, depth: Depth.ValueType, suspects: Collection[int] = ()) -> Snapshot:
        now = datetime.now(timezone.utc).isoformat(timespec="seconds")
        snapshot = Snapshot(job=self._job.job, taken_at=now)
        self._ask_all(SnapshotRequest(depth=depth, suspects=suspects))
        for agent, host_jobs in self._host_jobs.items():
            if agent.answer is not None:
                snapshot.reports.extend(agent.answer.reports)
                snapshot.parts.MergeFrom(agent.answer.parts)
                snapshot.absences.extend(agent.answer.absences)
            elif agent.absence:
                for host_job in host_jobs:
                    for rank in host_job.ranks:
                        snapshot.absences.add(rank=rank, host=host_job.host, gap=agent.absence.gap)
        for report in snapshot.reports:
            report.identity.job = snapshot.job.id
        reason = not_on_these_hosts(self._job.host_jobs, self._failed, snapshot.job.world_size)
        add_missing_ranks(snapshot, reason)
        return snapshot

    def _ask_all(self, request: SnapshotRequest) -> None:
        agents, number = list(self._host_jobs), next(self._ids)
        wait_for(agents, lambda _: True)  # a host that was silent may have spoken since
        for agent, host_jobs in self._host_jobs.items():
            agent.ask(AgentRequest(id=number, jobs=[s.job.id for s in host_jobs], look=request))
        asked = [agent for agent in agents if agent.absence is None]
        wait_for(asked, lambda agent: agent.answer is not None)
