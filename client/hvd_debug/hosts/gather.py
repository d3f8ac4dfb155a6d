"""Asks many sources at once, and folds their answers into one: on a host, a relay and the root."""

from __future__ import annotations

import logging
import math
import queue
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait

from hvd_debug_daemon.probes import shared
from hvd_debug_proto import parts
from hvd_debug_proto.agent_pb2 import AgentRequest
from hvd_debug_proto.service_pb2 import ACTIVITY, PROFILE
from hvd_debug_proto.snapshot_pb2 import Snapshot

from .sources import ANSWER_S, DIRECT_S, LATE, Source

_log = logging.getLogger(__name__)

_GRACE_S = 2.0
_ACTIVITY_S = 2.0
_RECHECK_S = 0.25
_HOP_S = 2.0  # by which a host must answer sooner than its caller
_FIRST_BATCH = 4
_BATCH_ABOVE = 32  # ranks
_MAX_KNOWN_PARTS = 64  # from each answer of the first batch

_Asked = dict["Future[Snapshot]", Source]


def gather(
    sources: Sequence[Source],
    request: AgentRequest,
    clean: Callable[[Snapshot], Snapshot] = lambda snapshot: snapshot,
) -> Snapshot:
    """`clean` gets the reports of this host's ranks, with all their parts."""
    here, elsewhere, look = Snapshot(), Snapshot(), request.look
    end = time.monotonic() + (request.within_s or 2 * DIRECT_S)
    grace_s = _GRACE_S + _ACTIVITY_S * bool(look.suspects or look.depth in (ACTIVITY, PROFILE))

    def ask(some: Sequence[Source], known: Sequence[str] = ()) -> _Asked:
        asked, left_s = {}, end - time.monotonic()
        for source in some:
            within_s = max(min(left_s, source.patience_s) - _HOP_S, _RECHECK_S)
            wanted = AgentRequest(look=look, known_parts=known, within_s=within_s)
            asked[source.look(wanted)] = source
        return asked

    remote = [source for source in sources if source.is_remote]
    known = list(request.known_parts)
    with shared.one_look():
        asked = ask([source for source in sources if not source.is_remote])
        if not known and len(remote) > 1 and sum(source.size for source in remote) > _BATCH_ABOVE:
            # Spread over the job, since neighbours fail together.
            step = max(math.ceil(len(remote) / _FIRST_BATCH), 2)
            first = ask(remote[::step])
            del remote[::step]
            known = _known_parts(first)
            asked.update(first)
        asked.update(ask(remote, known))
        while asked:
            again: list[Source] = []
            for source, answer, why in _answers(asked, grace_s, end):
                if why and (others := source.other_ways()):
                    again += others
                else:
                    source.complete(answer, why)
                    _add(answer, elsewhere if source.is_remote else here)
            asked = ask(again)
    if here.reports or here.absences:
        _add(clean(here), elsewhere)
    if missing := elsewhere.absences:
        _log.info("%d ranks gave no report: %s", len(missing), missing[0].gap.why)
    parts.leave_out(elsewhere.parts, request.known_parts)
    return elsewhere


def _known_parts(asked: _Asked) -> list[str]:
    """Returns the first answers' content hashes, so that the rest can omit identical stacks.

    Several sources are asked, since a single one may be the one that differs.
    """
    wait(asked, _GRACE_S, FIRST_COMPLETED)
    answers = [f.result() for f in wait(asked, _RECHECK_S).done if not f.exception()]
    return sorted({key for one in answers for key in parts.keys(one.parts)[-_MAX_KNOWN_PARTS:]})


def _answers(asked: _Asked, grace_s: float, end: float) -> Iterator[tuple[Source, Snapshot, str]]:
    """Each source with its answer as it comes; then the others, with no answer and the reason.

    All silent sources share one deadline: `grace_s`, or longer while answers keep coming,
    since the hosts or we ourselves may be overloaded. Nothing is waited for past `end`.
    """
    done: queue.SimpleQueue[Future[Snapshot]] = queue.SimpleQueue()
    for future in asked:
        future.add_done_callback(done.put)
    start, failed = time.monotonic(), {}
    deadline = start + ANSWER_S
    while asked:
        try:
            future = done.get(timeout=max(min(deadline, end) - time.monotonic(), 0))
        except queue.Empty:
            now = time.monotonic()
            longest_s = max(s.patience_s if f.running() else s.ack_s for f, s in asked.items())
            if now >= min(start + longest_s, end):
                break
            deadline = now + _RECHECK_S
            continue
        source = asked.pop(future)
        if error := future.exception():
            failed[source] = str(error) or type(error).__name__
            continue
        yield source, future.result(), ""
        now = time.monotonic()
        deadline = max(start + grace_s, now + min((now - start) / 2, grace_s))
        deadline = min(deadline, start + ANSWER_S)
    for source, why in {**failed, **dict.fromkeys(asked.values(), LATE)}.items():
        yield source, Snapshot(), why


def _add(answer: Snapshot, snapshot: Snapshot) -> None:
    # An arena never frees, so a part that is there already must not be copied again.
    for field, table in answer.parts.ListFields():
        known = getattr(snapshot.parts, field.name)
        for key in table:
            if key not in known:
                known[key].CopyFrom(table[key])
    for report in answer.reports:  # `extend` would encode and parse each
        snapshot.reports.add().CopyFrom(report)
    snapshot.absences.extend(answer.absences)
