"""The sets of ranks whose waiting can be compared."""

from __future__ import annotations

from hvd_debug_proto.report_pb2 import COLLECTIVE, RECEIVE, SEND, Call, RankReport, StackCall

from ...ranks import RankSet
from ..evidence import Evidence

_RECENT_S = 600.0


def peer_groups(evidence: Evidence) -> list[RankSet]:
    """The groups that make collectives and are no pipeline or farm of workers, largest first."""
    groups = {
        evidence.members(key)
        for key in {key for report in evidence.reports.values() for key in _group_keys(report)}
    }
    if not evidence.where(lambda report: report.recording.groups or report.horovod.process_sets):
        # Samples show a call, but neither its group nor its peer.
        sends = evidence.where(lambda r: any(_is_message(p.call) for p in r.profile.places))
        return [] if sends else [evidence.reported]
    usable = (group for group in groups if len(group) > 1 and not _has_stages(evidence, group))
    return sorted(usable, key=lambda group: (-len(group), group.first))


def _group_keys(report: RankReport) -> set[str]:
    used = {c.group for c in report.recording.recent if c.kind == COLLECTIVE and _is_recent(c)}
    keys = {group.members for group in report.recording.groups if group.id in used}
    return keys | {one.members for one in report.horovod.process_sets}


def _has_stages(evidence: Evidence, group: RankSet) -> bool:
    """Whether members pass messages as stages or a master do, and not as a grid's neighbours."""
    for rank in group & evidence.reported:
        calls = [c for c in evidence.reports[rank].recording.recent if _is_message(c)]
        calls = [c for c in calls if _is_recent(c) and (c.peer in group or not c.HasField("peer"))]
        if calls and (len({call.peer for call in calls}) == 1 or calls[0].library != "mpi4py"):
            return True
    return False


def _is_message(call: Call | StackCall) -> bool:
    return call.kind in (SEND, RECEIVE) and not call.name.lower().startswith("sendrecv")


def _is_recent(call: Call) -> bool:
    return call.age_s - call.took_s < _RECENT_S
