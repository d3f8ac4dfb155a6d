"""Waits in a pool of mpi4py.futures. Its master and workers only poll, so their stacks must tell.

A master that waits for results waits for the workers that are in a task. An idle worker waits for
the master, but that alone is never a hang: the master may have nothing for it to do.
"""

from __future__ import annotations

from collections.abc import Iterator

from hvd_debug_proto.mpi_pools import pool_role
from hvd_debug_proto.report_pb2 import RECEIVE, RankReport

from ....ranks import RankSet
from ...evidence import Evidence
from ..graph import Wait
from .callers import joins_a_thread


def pool_waits(evidence: Evidence, explained: RankSet) -> Iterator[Wait]:
    """`explained` are the ranks that wait in a recorded call."""
    stacks = evidence.snapshot.parts.stacks
    roles = {key: role for key in stacks if (role := pool_role(evidence.stack(key)))}
    if not roles:
        return

    def having(role: str) -> RankSet:
        return evidence.where(lambda r: any(roles.get(t.stack) == role for t in r.process.threads))

    masters, idle, busy = having("master"), having("idle"), having("busy")
    pool = masters | idle | busy
    if masters and idle - explained:
        yield Wait(idle - explained, masters, pool, ("next task",), 0.0, "mpi4py", kind=RECEIVE)
    if not busy:
        return
    for rank in masters - explained:
        report = evidence.reports[rank]
        if joins_a_thread(evidence.main_stack(report)):
            in_task_s = min(_in_one_task_s(evidence.reports[worker]) for worker in busy)
            yield Wait(
                ranks=RankSet.one(rank),
                awaited=busy,
                members=pool,
                operations=("task results",),
                age_s=min(in_task_s, report.progress.idle_s),
                library="mpi4py",
                kind=RECEIVE,
                confidence="likely",
            )


def _in_one_task_s(worker: RankReport) -> float:
    """Without the recorder, many short tasks look like one long one unless no Python code runs."""
    return worker.progress.idle_s if worker.recording.recent else worker.progress.frozen_s
