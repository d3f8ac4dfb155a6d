"""Asks every rank or host at once, and puts the answers together into a snapshot."""

from __future__ import annotations

import logging
import math
import queue
import time
from collections.abc import Collection, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from datetime import datetime, timezone
from typing import Any, Union

from hvd_debug_daemon.probes import shared
from hvd_debug_proto import parts
from hvd_debug_proto.agent_pb2 import AgentRequest
from hvd_debug_proto.report_pb2 import RankReport
from hvd_debug_proto.service_pb2 import (
    ACTIVITY,
    COUNTERS,
    NATIVE,
    PROFILE,
    Depth,
    ReportRequest,
    SnapshotRequest,
)
from hvd_debug_proto.snapshot_pb2 import Absence, Job, Snapshot

from . import absences
from .sources import ANSWER_S, HostSource, Source

_log = logging.getLogger(__name__)

_GRACE_S = 2.0
_ACTIVITY_S = 2.0
_DIRECT_S = 40.0
_RECHECK_S = 0.25
_HOP_S = 2.0  # by which a host must answer sooner than its caller
_FIRST_BATCH = 4
_BATCH_ABOVE = 32  # ranks
_MAX_KNOWN_PARTS = 64  # from each answer of the first batch

AnySource = Union[Source, HostSource]
_Asked = dict["Future[Any]", AnySource]


def poll(
    sources: Sequence[AnySource],
    job: Job,
    depth: Depth.ValueType,
    suspects: Collection[int] = (),
    *,
    missing: Absence = absences.ON_ANOTHER_HOST,
) -> Snapshot:
    """A snapshot of the whole job. `missing` is the reason given for a rank that has no source."""
    taken_at = datetime.now(timezone.utc).isoformat(timespec="seconds")
    snapshot = gather(sources, AgentRequest(look=SnapshotRequest(depth=depth, suspects=suspects)))
    snapshot.job.CopyFrom(job)
    snapshot.taken_at = taken_at
    absences.add_missing_ranks(snapshot, missing)
    return snapshot


def gather(sources: Sequence[AnySource], request: AgentRequest) -> Snapshot:
    """Folds these sources' reports into one: the same step on a host, a relay and the root."""
    snapshot, look = Snapshot(), request.look
    end = time.monotonic() + (request.within_s or 2 * _DIRECT_S)
    grace_s = _GRACE_S + _ACTIVITY_S * bool(look.suspects or look.depth in (ACTIVITY, PROFILE))

    def ask(some: Sequence[AnySource], known: Sequence[str]) -> _Asked:
        within_s = max(min(end - time.monotonic(), ANSWER_S) - _HOP_S, _RECHECK_S)
        of_hosts = AgentRequest(look=look, known_parts=known, within_s=within_s)
        return {_ask(source, of_hosts): source for source in some}

    sources = sorted(sources, key=_size)
    known = list(request.known_parts)
    with shared.one_look():
        has_first_batch = not known and sum(map(_size, sources)) > _BATCH_ABOVE
        # Spread over the job, since neighbours fail together.
        first = sources[:: math.ceil(len(sources) / _FIRST_BATCH)] if has_first_batch else []
        asked = ask(first, known)
        if asked and len(asked) < len(sources):
            known = _known_parts(asked)
        asked.update(ask([source for source in sources if source not in first], known))
        silent = _collect(asked, snapshot, grace_s, end)
    again = [source for source in silent if source.try_another_way()]
    for source in again:
        del silent[source]
    silent.update(_collect(ask(again, request.known_parts), snapshot, grace_s, end))
    for source, why in silent.items():
        if isinstance(source, HostSource):
            snapshot.absences.extend(source.absences(why))
        else:
            snapshot.absences.append(absences.silent(source.identity, why))
    if snapshot.absences:
        _log.info(
            "%d ranks gave no report: %s", len(snapshot.absences), snapshot.absences[0].gap.why
        )
    parts.leave_out(snapshot.parts, request.known_parts)
    return snapshot


def _size(source: AnySource) -> int:
    return source.size if isinstance(source, HostSource) else 1


def _ask(source: AnySource, request: AgentRequest) -> Future[Any]:
    if isinstance(source, HostSource):
        return source.ask(request)
    depth, suspects = request.look.depth, request.look.suspects
    if depth == NATIVE or (depth == PROFILE and suspects):
        depth = depth if source.identity.rank in suspects else COUNTERS
    elif source.identity.rank in suspects:
        depth = ACTIVITY
    return source.ask(ReportRequest(depth=depth, known_parts=request.known_parts))


def _known_parts(asked: _Asked) -> list[str]:
    """Returns the first answers' content hashes, so that the rest can omit identical stacks.

    Several sources are asked, since a single one may be the one that differs.
    """
    wait(asked, _GRACE_S, FIRST_COMPLETED)
    answers = [f.result() for f in wait(asked, _RECHECK_S).done if not f.exception()]
    return sorted({key for one in answers for key in parts.keys(one.parts)[-_MAX_KNOWN_PARTS:]})


def _collect(asked: _Asked, snapshot: Snapshot, grace_s: float, end: float) -> dict[AnySource, str]:
    """Moves the answers from `asked` to the snapshot. Returns the other sources, with the reason.

    All silent sources share one deadline: `grace_s`, or longer while answers keep coming,
    since the hosts or we ourselves may be overloaded. A source that has acknowledged the
    request (its future is running) gets all of ANSWER_S. Nothing is waited for past `end`.
    """
    answers: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
    for future in asked:
        future.add_done_callback(answers.put)
    start = time.monotonic()
    deadline = latest = min(start + ANSWER_S, end)
    direct = {future for future, source in asked.items() if source.is_direct}
    silent = {}
    while asked:
        try:
            until = min(start + _DIRECT_S, end) if direct else deadline
            future = answers.get(timeout=max(until - time.monotonic(), 0))
        except queue.Empty:
            if direct or deadline == latest or not any(future.running() for future in asked):
                break
            deadline = min(deadline + _RECHECK_S, latest)
            continue
        direct.discard(future)
        source = asked.pop(future)
        if error := future.exception():
            silent[source] = str(error)
            continue
        _add(future.result(), snapshot)
        now = time.monotonic()
        deadline = min(max(start + grace_s, now + min((now - start) / 2, grace_s)), latest)
    return {**silent, **dict.fromkeys(asked.values(), "it did not answer in time")}


def _add(answer: RankReport | Snapshot, snapshot: Snapshot) -> None:
    # An arena never frees, so a part that is there already must not be copied again.
    for field, table in answer.parts.ListFields():
        known = getattr(snapshot.parts, field.name)
        for key in table:
            if key not in known:
                known[key].CopyFrom(table[key])
    answer.ClearField("parts")
    if isinstance(answer, RankReport):
        snapshot.reports.append(answer)
    else:
        snapshot.reports.extend(answer.reports)
        snapshot.absences.extend(answer.absences)
