"""A pool of mpi4py.futures. Its master and workers only poll, so their stacks must tell.

A master that waits for results waits for the workers that are in a task. An idle worker waits for
the master, but that alone is never a hang: the master may have nothing for it to do.
"""

from __future__ import annotations

from collections.abc import Iterator

from hvd_debug_proto.mpi_pools import pool_role
from hvd_debug_proto.report_pb2 import RECEIVE, RankReport
from hvd_debug_proto.threads import hands_over

from ...ranks import RankSet
from ..ledger import Entry, Ledger, Order, Row
from ..ranks.states import ThreadStates


def ledgers(states: ThreadStates, explained: RankSet) -> Iterator[Ledger]:
    evidence = states.evidence

    def having(role: str) -> RankSet:
        return evidence.where_stacks(lambda stacks: any(pool_role(one) == role for one in stacks))

    def ledger(ranks: RankSet, name: str, age_s: float, awaited: RankSet) -> Ledger:
        rows = [Row(ranks, [Entry(name, age_s, kind=RECEIVE)]), Row(awaited)]
        return Ledger("pools", Order.BY_NAME, "mpi4py", ranks | awaited, rows, limit="likely")

    masters, idle, busy = having("master"), having("idle"), having("busy")
    if masters and idle - explained:
        yield ledger(idle - explained, "next task", 0.0, masters)
    for rank in masters - explained if busy else ():
        report = evidence.reports[rank]
        if hands_over(evidence.main_stack(report)):
            ages = (report.progress.idle_s, *(_in_one_task_s(evidence.reports[r]) for r in busy))
            yield ledger(RankSet.one(rank), "task results", min(ages), busy)


def _in_one_task_s(worker: RankReport) -> float:
    """Without the recorder, many short tasks look like one long one unless no Python code runs."""
    return worker.progress.idle_s if worker.recording.recent else worker.progress.frozen_s
