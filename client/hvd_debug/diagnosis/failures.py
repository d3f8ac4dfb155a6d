"""The first failure: the rank whose end was its own doing, and not caused by another's."""

from __future__ import annotations

import re
import signal
from dataclasses import dataclass

from hvd_debug_proto.report_pb2 import Ending
from hvd_debug_proto.snapshot_pb2 import Absence

from ..ranks import RankSet
from ..verdict import Confidence, Location
from .evidence import Evidence, location_of

_VICTIMS_ERROR = re.compile(
    r"timed? ?out|connection (closed|reset|refused)|broken pipe|has been shut down", re.IGNORECASE
)
_CANCELLATION_SLACK_S = 1.0  # a scheduler may signal the ranks just before it signals us


@dataclass(frozen=True)
class Failure:
    ranks: RankSet
    what: str  # completes "Rank 2 ..."
    location: Location | None = None
    confidence: Confidence = "certain"
    # An ordinary exit is a failure only if another rank waits for it.
    is_error: bool = True
    advice: str = "Look for the first error of that rank in the job's output."


def first_failures(evidence: Evidence) -> list[Failure]:
    endings = _endings(evidence)
    alike: dict[tuple[str, Location | None, bool], list[int]] = {}
    errors = {rank: ending for rank, ending in endings.items() if _is_error(ending)}
    earliest = max((ending.age_s for ending in errors.values()), default=0.0)
    for rank, ending in endings.items():
        # After the first error the launcher ends the rest.
        if not is_victims_error(ending) if ending.exception else ending.age_s >= earliest:
            key = (_describe(ending), location_of(ending.frames), _is_error(ending))
            alike.setdefault(key, []).append(rank)
    failures = [
        Failure(RankSet(ranks), what, location, is_error=is_error)
        for (what, location, is_error), ranks in alike.items()
    ]
    if gone := RankSet(r for r, a in evidence.absences.items() if a.cause == Absence.GONE):
        failures.append(Failure(gone, "is no longer running", None, "likely", is_error=False))
    return failures


def is_victims_error(ending: Ending) -> bool:
    return bool(_VICTIMS_ERROR.search(f"{ending.exception} {ending.message}"))


def timed_out(evidence: Evidence) -> RankSet:
    """Ranks that gave up waiting. Their waits count as stalled whatever their age."""
    return evidence.where(lambda report: re.search("timed? ?out", report.ending.message, re.I))


def _endings(evidence: Evidence) -> dict[int, Ending]:
    job = evidence.snapshot.job
    since = job.cancelled_ago_s + _CANCELLATION_SLACK_S if job.HasField("cancelled_by") else -1
    return {
        rank: report.ending
        for rank, report in evidence.reports.items()
        if report.HasField("ending") and report.ending.age_s > since
    }


def _is_error(ending: Ending) -> bool:
    return bool(ending.exception or ending.signal or ending.exit_code)


def _describe(ending: Ending) -> str:
    if ending.exception:
        return f"raised {ending.exception}" + (f": {ending.message}" if ending.message else "")
    if ending.signal:
        names = {number.value: number.name for number in signal.Signals}
        return f"was killed by {names.get(ending.signal, f'signal {ending.signal}')}"
    if ending.HasField("exit_code"):
        return f"exited early with status {ending.exit_code}"
    return "exited early" if ending.orderly else "ended abruptly"
