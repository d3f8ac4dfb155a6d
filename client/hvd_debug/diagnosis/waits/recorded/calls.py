"""Which of a rank's recorded calls it is really waiting in."""

from __future__ import annotations

import re
from collections.abc import Sequence

from hvd_debug_proto.frames import below_own_code, innermost_own, source_line
from hvd_debug_proto.report_pb2 import Call, Frame, RankReport

from ....verdict import Location
from ...evidence import Evidence, location_of
from ...threads import explaining_thread
from ...victims import is_victims_error

DDP_BACKWARD = "DDP backward"
_POLLING_S = 1.0
_GROUP_MEMBER = re.compile(r"_\d+of\d+$")  # Horovod adds this to a grouped operation's name
_POLL = re.compile(r"\.(?:[Tt]est(?:all|any|some)?|is_completed)\(")
_WAITS_FOR_THREAD = re.compile(r"/threading\.py$|/queue\.py$|/concurrent/futures/|/asyncio/")


def waited_on(evidence: Evidence, report: RankReport) -> list[Call]:
    """The calls that keep the rank from going on, or that did until it gave up."""
    calls = [call for call in report.recording.open if call.library != "horovod"]
    if report.HasField("ending") and is_victims_error(report):
        calls = _last_failed(report.recording.recent) or calls
    return [
        call
        for call in calls
        if (call.blocking or call.error or _is_polled(evidence, report, call))
        and not _is_in_background(evidence, report, call)
        and not is_still_computing(evidence, report, call)
    ]


def submission_site(evidence: Evidence, rank: int, names: Sequence[str]) -> Location | None:
    """Where the user's code submitted the first of these Horovod operations, if asynchronously."""
    calls = evidence.reports[rank].recording.open if rank in evidence.reports else ()
    submitted = {_GROUP_MEMBER.sub("", name) for name in names} if calls else ()
    call = next((c for c in calls if c.library == "horovod" and c.name in submitted), None)
    return None if call is None else location_of([call.site])


def _last_failed(recent: Sequence[Call]) -> list[Call]:
    """The error that began the rank's end. Calls in its `finally` blocks tend to fail as well."""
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


def _is_polled(evidence: Evidence, report: RankReport, call: Call) -> bool:
    """A loop that only tests a request waits for it. One that also works does not."""
    if not call.HasField("polled_s") or call.polled_s > _POLLING_S:
        return False
    frame = innermost_own(evidence.main_stack(report)) or Frame()
    here, above = source_line(frame), source_line(frame, -1)
    return bool(_POLL.search(here) or (_POLL.search(above) and re.search("sleep|pass", here)))


def _is_in_background(evidence: Evidence, report: RankReport, call: Call) -> bool:
    """A listener's receive says nothing of a main thread that is busy with something else."""

    def made_it(frames: Sequence[Frame]) -> bool:
        site = call.site.file.rpartition("/")[2], call.site.function
        return any((frame.file.rpartition("/")[2], frame.function) == site for frame in frames)

    others = report.process.threads[1:]
    if not any(made_it(evidence.stack(thread.stack)) for thread in others):
        return False
    main = evidence.main_stack(report)
    awaits_a_thread = any(_WAITS_FOR_THREAD.search(frame.file) for frame in below_own_code(main))
    return not made_it(main) and not awaits_a_thread


def is_still_computing(evidence: Evidence, report: RankReport, call: Call) -> bool:
    """DDP waits only at the end of the backward pass, and then sleeps."""
    if call.name != DDP_BACKWARD or call.error or not report.process.threads:
        return False
    frames = evidence.main_stack(report)
    engine = next((i for i, f in enumerate(frames) if "/torch/autograd/" in f.file), len(frames))
    # On a GPU the hooks run on autograd's own thread.
    thread = explaining_thread(evidence, report.identity.rank)
    on_its_thread = engine < len(frames) and thread is not None and thread.frames != frames
    in_a_hook = on_its_thread or any(frame.own for frame in frames[engine:])
    return in_a_hook or report.process.threads[0].state == "R"
