"""Ranks that wait for a file lock which another rank holds."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from hvd_debug_proto.report_pb2 import LOCK, Step

from ...ranks import RankSet, named
from ...verdict import Confidence, Finding, Location
from ..chains import ranks_by_pid, steps_of
from ..evidence import Evidence
from ..graph import Wait, WaitGraph
from ..ledger import Entry, Ledger, Order
from ..ranks.threads import SLEEPS, loop_thread, threads_of

FILE_LOCKS = "file locks"


def file_lock_waits(evidence: Evidence, waiting: RankSet) -> Iterator[Wait]:
    """`waiting` are the ranks that already wait in an operation.

    A lock belongs to a process. So if its holder has other threads in the user's code, one of
    those may release it while the holder's loop waits.
    """
    alike: dict[tuple[int, str, Location | None, bool], dict[int, float]] = {}
    for rank in evidence.having("chains") - waiting:
        loop = loop_thread(evidence, rank)
        step = next(iter(steps_of(evidence, rank, loop)), None)
        if not (loop and step and step.kind in (Step.FILE_LOCK, Step.LOCK_FILE)):
            continue
        holder = ranks_by_pid(evidence, rank).get(step.holder.pid, rank)
        if holder != rank and step.holder.pid:
            polls = loop.thread.system_call.name in SLEEPS
            alike.setdefault((holder, step.target, loop.location, polls), {})[rank] = (
                loop.thread.still_s
            )
    for (holder, path, site, polls), ages in alike.items():
        ranks, awaited = RankSet(ages), RankSet.one(holder)
        others = (view for view in threads_of(evidence, holder) if not view.is_main)
        may_release = any(view.location and not view.is_child for view in others)
        # One that polls may give up.
        limit: Confidence = "likely" if polls else "certain"
        ledger = Ledger(FILE_LOCKS, Order.BY_LOCK, "", ranks | awaited, [], path, limit=limit)
        blocks = None if may_release else True
        entry = Entry(
            f"the lock on {path}", max(ages.values()), blocks=blocks, kind=LOCK, site=site
        )
        yield Wait(ledger, entry, ranks, awaited, ledger.members)


def with_lock_advice(graph: WaitGraph, finding: Finding) -> Finding:
    """Says how to mend a deadlock that runs through a file lock."""
    holders = RankSet(finding.ranks if finding.kind == "deadlock" else ())
    wait = next((w for w in graph.on(holders) if w.ledger.source == FILE_LOCKS), None)
    if wait is None:
        return finding
    text = (
        f"Have {named(wait.awaited)} release {wait.entry.name} before it waits for other ranks. "
        "Keep collective calls out of the code that holds a lock."
    )
    return replace(finding, advice=[text])
