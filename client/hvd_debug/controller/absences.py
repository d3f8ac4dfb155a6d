"""Says why a rank gave no report, however the job was reached."""

from __future__ import annotations

from collections.abc import Sequence

from hvd_debug_proto.agent_pb2 import JobShare
from hvd_debug_proto.snapshot_pb2 import Absence

from ..discovery import Job
from ..hosts.sources import absent

_HOSTS_NAMED = 3

ENDED = absent(Absence.GONE, "the process has ended", "Look at the job's output.")
ON_ANOTHER_HOST = absent(
    Absence.ELSEWHERE,
    "it does not run on this host",
    "Name the job's hosts with `hvd-debug snapshot -H`.",
)


def not_on_this_host(job: Job) -> Absence:
    if job.unnumbered:
        why = f"it has no number yet, and may be pid {' or '.join(map(str, job.unnumbered[:8]))}"
        return absent(Absence.ELSEWHERE, why, "Read those with `py-spy dump`, or try again later.")
    return ENDED if job.is_all_here else ON_ANOTHER_HOST


def not_on_these_hosts(
    found: Sequence[JobShare], failed: Sequence[Absence], world_size: int
) -> Absence:
    """A host names its ranks only when it answers, so this works by elimination."""
    if sum(share.started_ranks for share in found) == world_size:
        return ENDED
    if not failed:
        why = "it was found on none of the hosts that were looked at"
        remedy = "Name every host of the job; if you did, look for its end in the job's output."
        return absent(Absence.ELSEWHERE, why, remedy)
    why = "; ".join(absence.gap.why for absence in failed[:_HOSTS_NAMED])
    if len(failed) > _HOSTS_NAMED:
        why += f"; and {len(failed) - _HOSTS_NAMED} more hosts"
    lost_none = all(len(share.ranks) >= share.started_ranks for share in found)
    is_down = lost_none and all(absence.cause == Absence.SILENT for absence in failed)
    host = failed[0].host if lost_none and len(failed) == 1 else ""
    return absent(Absence.SILENT if is_down else Absence.ELSEWHERE, why, failed[0].gap.remedy, host)
