"""Says why a rank gave no report, however the job was reached."""

from __future__ import annotations

import socket
from collections.abc import Mapping, Sequence

from hvd_debug_proto.agent_pb2 import JobShare
from hvd_debug_proto.report_pb2 import Gap, Identity
from hvd_debug_proto.snapshot_pb2 import Absence, Snapshot

from ..discovery import Job

_HOSTS_NAMED = 3
INSTALL = (
    "Install hvd-debug there under the same path, or put `hvd-debug sidecar --` before the rank's "
    "command if it is installed under another."
)


def absent(cause: Absence.Cause.ValueType, why: str, remedy: str, host: str = "") -> Absence:
    return Absence(cause=cause, host=host, gap=Gap(what="report", why=why, remedy=remedy))


ENDED = absent(Absence.GONE, "the process has ended", "Look at the job's output.")
ON_ANOTHER_HOST = absent(
    Absence.ELSEWHERE,
    "it does not run on this host",
    "Name the job's hosts with `hvd-debug snapshot -H`.",
)


def add_missing_ranks(snapshot: Snapshot, reason: Absence) -> None:
    """Gives `reason` for every rank that the snapshot does not mention yet."""
    # An elastic job's size is what its ranks say now.
    sizes = [report.identity.world_size for report in snapshot.reports if not report.ending.gone]
    snapshot.job.world_size = max(sizes, default=0) or snapshot.job.world_size
    known = {r.identity.rank for r in snapshot.reports} | {a.rank for a in snapshot.absences}
    for rank in range(snapshot.job.world_size):
        if rank not in known:
            snapshot.absences.add(rank=rank).MergeFrom(reason)


def silent(identity: Identity, why: str, relay: str = "") -> Absence:
    """A rank that was asked. If only its `relay` is silent, that says nothing of the rank."""
    if relay:
        why = f"its reports pass through {relay}, which does not answer"
        absence = absent(
            Absence.ELSEWHERE, why, "Try again in 30 s, when its host has called anew."
        )
    else:
        absence = absent(
            Absence.SILENT, why, f"Check that {identity.host} is up and can be reached."
        )
    absence.rank, absence.host = identity.rank, identity.host
    return absence


def not_on_this_host(job: Job) -> Absence:
    if job.unnumbered:
        why = f"it has no number yet, and may be pid {' or '.join(map(str, job.unnumbered[:8]))}"
        return absent(Absence.ELSEWHERE, why, "Read those with `py-spy dump`, or try again later.")
    return ENDED if job.is_all_here else ON_ANOTHER_HOST


def not_on_these_hosts(
    found: Sequence[JobShare], failed: Sequence[Absence], world_size: int
) -> Absence:
    """A host names its ranks only when it answers, so this works by elimination."""
    if sum(host_job.started_ranks for host_job in found) == world_size:
        return ENDED
    if not failed:
        why = "it was found on none of the hosts that were looked at"
        remedy = "Name every host of the job; if you did, look for its end in the job's output."
        return absent(Absence.ELSEWHERE, why, remedy)
    why = "; ".join(absence.gap.why for absence in failed[:_HOSTS_NAMED])
    if len(failed) > _HOSTS_NAMED:
        why += f"; and {len(failed) - _HOSTS_NAMED} more hosts"
    lost_none = all(len(host_job.ranks) >= host_job.started_ranks for host_job in found)
    is_down = lost_none and all(absence.cause == Absence.SILENT for absence in failed)
    host = failed[0].host if lost_none and len(failed) == 1 else ""
    return absent(Absence.SILENT if is_down else Absence.ELSEWHERE, why, failed[0].gap.remedy, host)


def has_not_called(
    lacks_us: Mapping[str, bool | None], port: int | None, rendezvous_advice: str
) -> Absence:
    """Under `run`. `lacks_us` has the silent hosts that ssh asked, with None for no answer."""
    how_to_call = (
        "check that the launcher passes PYTHONPATH and HVD_DEBUG_* on, and that no firewall "
        f"closes port {port} of {socket.gethostname()}."
    )
    if lacking := [host for host, is_missing in lacks_us.items() if is_missing]:
        why, remedy = f"hvd-debug is not installed on {', '.join(lacking)}", INSTALL
    elif lacks_us and None not in lacks_us.values():
        why = f"hvd-debug is installed on {', '.join(lacks_us)}, but no sidecar there has called"
        remedy = f"If its ranks have started, {how_to_call}"
    elif rendezvous_advice:
        why = "it is not on this host, and no `hvd-debug run` on another has brought it in"
        remedy = "Start the job with `hvd-debug run` on every host. " + rendezvous_advice
    elif port is None:
        why = "it has no sidecar, and no process on this host was found to be that rank"
        remedy = "If it has ended, see the job's output; if it is on another host, use "
        remedy += "`hvd-debug snapshot -H`."
    else:
        why = "no sidecar has called; hvd-debug may not be installed on its host"
        remedy = f"If it is, {how_to_call}"
    return absent(Absence.ELSEWHERE, why, remedy)
