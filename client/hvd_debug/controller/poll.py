"""Asks every rank at once, and puts the answers together into a snapshot."""

from __future__ import annotations

import queue
import time
from collections.abc import Collection, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from datetime import datetime, timezone

from hvd_debug_daemon.probes import shared
from hvd_debug_proto import parts
from hvd_debug_proto.report_pb2 import Gap, RankReport
from hvd_debug_proto.service_pb2 import ACTIVITY, COUNTERS, NATIVE, Depth, ReportRequest
from hvd_debug_proto.snapshot_pb2 import Absence, Job, Snapshot

from .sources import ANSWER_S, Source

_GRACE_S = 2.0
_ACTIVITY_S = 2.0
_DIRECT_S = 40.0
_RECHECK_S = 0.25
_SCOUTS = 4
_SCOUT_ABOVE = 32  # ranks
_MAX_KNOWN_PARTS = 64  # of each scout

_Asked = dict["Future[RankReport]", Source]


def poll(
    sources: Sequence[Source],
    job: Job,
    depth: Depth.ValueType,
    suspects: Collection[int] = (),
    *,
    all_here: bool = False,
    missing: Absence | None = None,
) -> Snapshot:
    """`all_here` says that a rank without a source has ended, and does not run elsewhere.

    `missing` is a better explanation of such ranks, from a caller that has one.
    """
    snapshot = Snapshot(job=job, taken_at=datetime.now(timezone.utc).isoformat(timespec="seconds"))

    def ask(some: Sequence[Source], known: Sequence[str] = ()) -> _Asked:
        usual = ReportRequest(depth=COUNTERS if depth == NATIVE else depth, known_parts=known)
        close = ReportRequest(depth=NATIVE if depth == NATIVE else ACTIVITY, known_parts=known)
        return {s.ask(close if s.identity.rank in suspects else usual): s for s in some}

    grace_s = _GRACE_S + (_ACTIVITY_S if suspects or depth == ACTIVITY else 0)
    with shared.one_look():
        asked, known = _scout(ask(sources[:_SCOUTS] if len(sources) > _SCOUT_ABOVE else ()))
        asked.update(ask(sources[len(asked) :], known))
        silent = _collect(asked, snapshot, grace_s)
    again = [source for source in silent if source.try_another_way()]
    for source in again:
        del silent[source]
    silent.update(_collect(ask(again), snapshot, grace_s))
    _add_absences(snapshot, silent, missing or _usual_absence(all_here))
    return snapshot


def _scout(asked: _Asked) -> tuple[_Asked, list[str]]:
    """What the first answers hold, the other ranks need not send. One alone may be the odd one."""
    wait(asked, _GRACE_S, FIRST_COMPLETED)
    answers = [f.result() for f in wait(asked, _RECHECK_S).done if not f.exception()]
    keys = {key for answer in answers for key in parts.keys(answer.parts)[-_MAX_KNOWN_PARTS:]}
    return asked, sorted(keys)


def _collect(asked: _Asked, snapshot: Snapshot, grace_s: float) -> dict[Source, str]:
    """Returns the sources that gave no report, each with the reason.

    However many are silent, they cost one deadline: `grace_s`, or half as long again as the last
    answer took, since the hosts or we ourselves may be overloaded. A source that has said that
    it is at work (its future is running) is not silent, and gets all of ANSWER_S.
    """
    answers: queue.SimpleQueue[Future[RankReport]] = queue.SimpleQueue()
    for future in asked:
        future.add_done_callback(answers.put)
    start = time.monotonic()
    deadline = start + ANSWER_S
    left, silent = dict(asked), {}
    direct = {future for future, source in asked.items() if source.is_direct}
    while left:
        try:
            until = start + _DIRECT_S if direct else deadline
            future = answers.get(timeout=max(until - time.monotonic(), 0))
        except queue.Empty:
            if deadline == start + ANSWER_S or not any(future.running() for future in left):
                break
            deadline = min(deadline + _RECHECK_S, start + ANSWER_S)
            continue
        direct.discard(future)
        source = left.pop(future)
        if error := future.exception():
            silent[source] = str(error)
            continue
        snapshot.parts.MergeFrom(future.result().parts)
        snapshot.reports.append(future.result())
        snapshot.reports[-1].ClearField("parts")
        now = time.monotonic()
        deadline = min(max(start + grace_s, now + (now - start) / 2), start + ANSWER_S)
    return {**silent, **dict.fromkeys(left.values(), "it did not answer in time")}


def _add_absences(snapshot: Snapshot, silent: dict[Source, str], missing: Absence) -> None:
    for source, why in silent.items():
        rank, host = source.identity.rank, source.identity.host
        gap = Gap(what="report", why=why, remedy=f"Check that {host} is up and can be reached.")
        snapshot.absences.add(rank=rank, host=host, cause=Absence.SILENT, gap=gap)
    identities = [report.identity for report in snapshot.reports]
    sizes = [report.identity.world_size for report in snapshot.reports if not report.ending.gone]
    snapshot.job.world_size = max(sizes, default=0) or snapshot.job.world_size
    accounted_for = {one.rank for one in identities} | {one.rank for one in snapshot.absences}
    for rank in range(snapshot.job.world_size):
        if rank not in accounted_for:
            snapshot.absences.add(rank=rank).MergeFrom(missing)


def _usual_absence(all_here: bool) -> Absence:
    if all_here:
        gap = Gap(what="report", why="the process has ended", remedy="Look at the job's output.")
        return Absence(cause=Absence.GONE, gap=gap)
    remedy = "Name the job's hosts with `hvd-debug snapshot -H`."
    gap = Gap(what="report", why="it does not run on this host", remedy=remedy)
    return Absence(cause=Absence.ELSEWHERE, gap=gap)
