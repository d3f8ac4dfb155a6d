"""Which of a rank's recorded calls it is really waiting in."""

from __future__ import annotations

import re
from collections.abc import Sequence

from hvd_debug_proto.report_pb2 import Call, RankReport

from ....verdict import Location
from ...evidence import Evidence, location_of
from ...polling import is_being_tested
from ...threads import explaining_thread
from ...victims import is_victims_error
from .callers import holds_up_the_rank, thread_of

DDP_BACKWARD = "DDP backward"
_SAME_ROUND_S = 1.0
_GROUP_MEMBER = re.compile(r"_\d+of\d+$")  # Horovod adds this to a grouped operation's name
_POLL = re.compile(r"test(all|any|some)?|im?probe", re.I)


def waited_on(evidence: Evidence, report: RankReport) -> list[Call]:
    """The calls that keep the rank from going on, or that did until it gave up."""
    calls = [call for call in report.recording.open if call.library != "horovod"]
    if report.HasField("ending") and is_victims_error(report):
        calls = _last_failed(report.recording.recent) or calls
    waited = [call for call in calls if call.blocking or call.error]
    waited += _polled(evidence, report, calls)
    return [
        call
        for call in waited
        if holds_up_the_rank(evidence, report, call)
        and not is_still_computing(evidence, report, call)
    ]


def submission_site(evidence: Evidence, rank: int, names: Sequence[str]) -> Location | None:
    """Where the user's code submitted the first of these Horovod operations, if asynchronously."""
    calls = evidence.reports[rank].recording.open if rank in evidence.reports else ()
    submitted = {_GROUP_MEMBER.sub("", name) for name in names} if calls else ()
    call = next((c for c in calls if c.library == "horovod" and c.name in submitted), None)
    return None if call is None else location_of([call.site])


def _last_failed(recent: Sequence[Call]) -> list[Call]:
    """The first of the rank's closing run of failed calls. `finally` blocks tend to fail too."""
    ended = sorted(recent, key=lambda call: call.age_s - call.took_s)  # the latest first
    failed = []
    for call in ended:
        if not call.error:
            break
        failed.append(call)
    if not failed:
        return []
    first = Call()
    first.CopyFrom(failed[-1])
    first.age_s = first.took_s  # the wait is over
    return [first]


def _polled(evidence: Evidence, report: RankReport, calls: list[Call]) -> list[Call]:
    """The requests that a thread tests in a loop that does nothing else, as waits for them.

    A stop flag that is tested between steps is no wait.
    """
    by_thread: dict[int, list[Call]] = {}
    for call in filter(is_being_tested, calls):
        by_thread.setdefault(call.thread, []).append(call)
    waits = []
    for tid, tested in by_thread.items():
        poll = _poll_of(evidence, report, tested[0])
        latest_s = min(call.polled_s for call in tested)
        tested = [call for call in tested if poll and call.polled_s < latest_s + _SAME_ROUND_S]
        ends = [c.age_s - c.took_s for c in report.recording.recent if c.thread == tid]
        for call in tested:
            wait = Call()
            wait.CopyFrom(call)
            wait.age_s = min([call.age_s, *ends])
            wait.alternative = len(tested) > 1 and not poll.endswith("all")
            waits.append(wait)
    return waits


def _poll_of(evidence: Evidence, report: RankReport, call: Call) -> str:
    """The function with which the call's thread polls in an idle loop, or ""."""
    if not call.HasField("thread"):  # an older recording, whose frames do not say
        return report.stack_call.name if _POLL.fullmatch(report.stack_call.name) else ""
    thread = thread_of(evidence, report, call)
    frames = evidence.stack(thread.stack) if thread else ()
    return next((frame.polls for frame in reversed(frames) if frame.polls), "")


def is_still_computing(evidence: Evidence, report: RankReport, call: Call) -> bool:
    """Whether DDP's backward pass still computes. It waits only at its end, and then sleeps."""
    if call.name != DDP_BACKWARD or call.error or not report.process.threads:
        return False
    frames = evidence.main_stack(report)
    engine = next((i for i, f in enumerate(frames) if "/torch/autograd/" in f.file), len(frames))
    # On a GPU the hooks run on autograd's own thread.
    thread = explaining_thread(evidence, report.identity.rank)
    on_its_thread = engine < len(frames) and thread is not None and thread.frames != frames
    in_a_hook = on_its_thread or any(frame.own for frame in frames[engine:])
    return in_a_hook or report.process.threads[0].state == "R"
