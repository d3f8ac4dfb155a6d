"""The map of ranks by host, each coloured by its part in the verdict."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass

from hvd_debug_proto.snapshot_pb2 import Snapshot

from ..verdict import Verdict

# Most telling first: a rank shows the first role that it has.
ROLES = {
    "cause": "Cause",
    "suspect": "Possible cause",
    "waiting": "Waiting",
    "running": "Not waiting",
    "unseen": "Not seen",
}
BLAMED = ("cause", "suspect")
MOST_CELLS = 8192
_MOST_NAMED_HOSTS = 16


@dataclass(frozen=True)
class Host:
    name: str
    ranks: list[int]


@dataclass(frozen=True)
class RankMap:
    counts: dict[str, int]  # of each role, over the whole job
    named: list[Host]  # drawn with their names: all of a few, or else those with a cause
    unnamed: list[Host]  # drawn small
    left_out: int


def roles(verdict: Verdict, snapshot: Snapshot) -> dict[int, str]:
    """The role of every rank that is known to exist."""
    result = dict.fromkeys(range(verdict.world_size or 0), "unseen")
    result.update((absence.rank, "unseen") for absence in snapshot.absences)
    result.update((report.identity.rank, "running") for report in snapshot.reports)
    for waiting in [w.ranks for w in verdict.waits] + [f.waiting_ranks for f in verdict.findings]:
        result.update(dict.fromkeys(waiting, "waiting"))
    for finding in sorted(verdict.findings, key=lambda each: each.confidence != "possible"):
        role = "suspect" if finding.confidence == "possible" else "cause"
        result.update(dict.fromkeys(finding.ranks, role))
    return result


def rank_map(role_of: dict[int, str], snapshot: Snapshot) -> RankMap:
    host_of = {absence.rank: absence.host for absence in snapshot.absences}
    host_of.update((report.identity.rank, report.identity.host) for report in snapshot.reports)
    on_host: dict[str, list[int]] = defaultdict(list)
    for rank in sorted(role_of):
        on_host[host_of.get(rank, "")].append(rank)
    blamed = {host_of.get(rank, "") for rank, role in role_of.items() if role in BLAMED}

    hosts, room = [], MOST_CELLS
    is_few = len(on_host) <= _MOST_NAMED_HOSTS
    in_order = is_few and len(role_of) <= MOST_CELLS
    for name in on_host if in_order else sorted(on_host, key=lambda name: name not in blamed):
        ranks = on_host[name]
        if len(ranks) > room:
            ranks = sorted(sorted(ranks, key=lambda rank: role_of[rank] not in BLAMED)[:room])
        if ranks:
            hosts.append(Host(name, ranks))
            room -= len(ranks)
    named = len(hosts) if is_few else min(len(blamed), _MOST_NAMED_HOSTS)
    counts = Counter(role_of.values())
    return RankMap(
        {role: counts[role] for role in ROLES if counts[role]},
        hosts[:named],
        hosts[named:],
        len(role_of) - (MOST_CELLS - room),
    )
