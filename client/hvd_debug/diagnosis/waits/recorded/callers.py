"""Which thread made a recorded call, and whether the rank depends on that thread."""

from __future__ import annotations

import re
from collections.abc import Sequence

from hvd_debug_proto.frames import below_own_code, file_and_function, function_name
from hvd_debug_proto.report_pb2 import COLLECTIVE, Call, Frame, RankReport, Thread

from ...evidence import Evidence, location_of, own_code_mentions
from ...states import has_moved
from ...threads import loop_thread

# Where a thread waits for another to finish, and where it waits for an item or an event.
_JOINS = re.compile(r"/threading\.py:(join|_shutdown)$|/concurrent/futures/_base\.py:")
_AWAITS = re.compile(r"/(threading|queue)\.py:|/asyncio/")
_SIGNALS = (".put", ".set(", ".set_result(", ".notify", ".release(")


def thread_of(evidence: Evidence, report: RankReport, call: Call) -> Thread | None:
    """The thread that made the call. An older recording names none, so its function must tell."""
    threads = report.process.threads
    if call.thread:
        return next((thread for thread in threads if thread.tid == call.thread), None)
    for thread in () if call.HasField("thread") else threads:
        if _function(call.site) in map(_function, evidence.stack(thread.stack)):
            return thread
    return threads[0] if threads else None


def holds_up_the_rank(evidence: Evidence, report: RankReport, call: Call) -> bool:
    """Whether the call blocks the rank: it is the main thread's, or that one depends on its thread.

    Any other is a listener's receive or a heartbeat, beside a main thread with other work.
    """
    threads = report.process.threads
    if call.error or (not call.thread and (call.HasField("thread") or len(threads) < 2)):
        return True
    thread, loop = thread_of(evidence, report, call), loop_thread(evidence, report.identity.rank)
    if thread is None or loop is None:  # no stack shows what the rank's other threads do
        return call.kind == COLLECTIVE
    if thread in (threads[0], loop.thread):
        return True
    is_joined = joins_a_thread(evidence.main_stack(report))
    if not (is_joined or _feeds_the_main_thread(evidence, report, thread)):
        return False
    blocked = {thread.tid, *(one.thread for one in report.recording.open if one.blocking)}
    if not any(t.tid not in blocked and location_of(evidence.stack(t.stack)) for t in threads[1:]):
        return True
    # The main thread may be waiting for one of the free threads instead. So this one counts only
    # if it makes collectives, as a training loop does, and waits for longer than a heartbeat.
    own_calls = (call, *(one for one in report.recording.recent if one.thread == call.thread))
    is_old = call.age_s >= evidence.threshold_s / 2
    return is_old and any(one.kind == COLLECTIVE for one in own_calls)


def joins_a_thread(frames: Sequence[Frame]) -> bool:
    polls = all(own_code_mentions(frames[-1:], text) for text in (".is_alive(", "sleep("))
    return polls or _is_in(frames, _JOINS)


def _feeds_the_main_thread(evidence: Evidence, report: RankReport, thread: Thread) -> bool:
    """The main thread has long waited on a queue or an event, and this thread's code serves one."""
    if has_moved(evidence, report):
        return False
    frames = evidence.stack(thread.stack)
    is_waiting = _is_in(evidence.main_stack(report), _AWAITS)
    return is_waiting and any(own_code_mentions(frames, text) for text in _SIGNALS)


def _is_in(frames: Sequence[Frame], pattern: re.Pattern[str]) -> bool:
    return any(pattern.search(file_and_function(f)) for f in below_own_code(frames))


def _function(frame: Frame) -> tuple[str, str]:
    return frame.file.rpartition("/")[2], function_name(frame)
