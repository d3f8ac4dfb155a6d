"""Asks every rank at once, and puts the answers together into a snapshot."""

from __future__ import annotations

import logging
import queue
import time
from collections.abc import Collection, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from datetime import datetime, timezone

from hvd_debug_daemon.probes import shared
from hvd_debug_proto import parts
from hvd_debug_proto.report_pb2 import RankReport
from hvd_debug_proto.service_pb2 import ACTIVITY, COUNTERS, NATIVE, PROFILE, Depth, ReportRequest
from hvd_debug_proto.snapshot_pb2 import Absence, Job, Snapshot

from .absences import absent, add_missing_ranks
from .sources import ANSWER_S, Source

_log = logging.getLogger(__name__)

_GRACE_S = 2.0
_ACTIVITY_S = 2.0
_DIRECT_S = 40.0
_RECHECK_S = 0.25
_FIRST_BATCH = 4
_BATCH_ABOVE = 32  # ranks
_MAX_KNOWN_PARTS = 64  # from each rank of the first batch

ON_ANOTHER_HOST = absent(
    Absence.ELSEWHERE,
    "it does not run on this host",
    "Name the job's hosts with `hvd-debug snapshot -H`.",
)

_Asked = dict["Future[RankReport]", Source]


def poll(
    sources: Sequence[Source],
    job: Job,
    depth: Depth.ValueType,
    suspects: Collection[int] = (),
    *,
    missing: Absence = ON_ANOTHER_HOST,
) -> Snapshot:
    """`missing` is the reason given for each rank of the job that has no source."""
    snapshot = Snapshot(job=job, taken_at=datetime.now(timezone.utc).isoformat(timespec="seconds"))

    def ask(some: Sequence[Source], known: Sequence[str] = ()) -> _Asked:
        is_for_suspects = depth == NATIVE or (depth == PROFILE and bool(suspects))
        usual = ReportRequest(depth=COUNTERS if is_for_suspects else depth, known_parts=known)
        detailed = ReportRequest(depth=depth if is_for_suspects else ACTIVITY, known_parts=known)
        return {s.ask(detailed if s.identity.rank in suspects else usual): s for s in some}

    grace_s = _GRACE_S + (_ACTIVITY_S if suspects or depth in (ACTIVITY, PROFILE) else 0)
    with shared.one_look():
        asked, known = _known_parts(
            ask(sources[:_FIRST_BATCH] if len(sources) > _BATCH_ABOVE else ())
        )
        asked.update(ask(sources[len(asked) :], known))
        silent = _collect(asked, snapshot, grace_s)
    again = [source for source in silent if source.try_another_way()]
    for source in again:
        del silent[source]
    silent.update(_collect(ask(again), snapshot, grace_s))
    for source, why in silent.items():
        rank, host = source.identity.rank, source.identity.host
        _log.info("rank %d on %s gave no report: %s", rank, host, why)
        absence = absent(Absence.SILENT, why, f"Check that {host} is up and can be reached.", host)
        snapshot.absences.add(rank=rank).MergeFrom(absence)
    add_missing_ranks(snapshot, missing)
    return snapshot


def _known_parts(asked: _Asked) -> tuple[_Asked, list[str]]:
    """Returns the first ranks' content hashes, so that the rest can omit identical stacks.

    Several ranks are asked, since a single one may be the one that differs.
    """
    wait(asked, _GRACE_S, FIRST_COMPLETED)
    answers = [f.result() for f in wait(asked, _RECHECK_S).done if not f.exception()]
    keys = {key for answer in answers for key in parts.keys(answer.parts)[-_MAX_KNOWN_PARTS:]}
    return asked, sorted(keys)


def _collect(asked: _Asked, snapshot: Snapshot, grace_s: float) -> dict[Source, str]:
    """Returns the sources that gave no report, each with the reason.

    All silent sources share one deadline: `grace_s`, or 1.5 times as long as the last answer
    took, since the hosts or we ourselves may be overloaded. A source that has acknowledged the
    request (its future is running) gets all of ANSWER_S.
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
