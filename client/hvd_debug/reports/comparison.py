"""What differs between two diagnoses: of one job at two times, or of two jobs."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from operator import attrgetter
from posixpath import basename
from typing import Any, Protocol

from hvd_debug_proto.report_pb2 import RankReport
from hvd_debug_proto.snapshot_pb2 import Snapshot

from ..verdict import SCHEMA, Finding, Location, RankState, Straggler, Verdict, as_plain
from .roles import Roles

# Variables that differ between any two launches.
_PER_LAUNCH = re.compile(
    r"(HVD_DEBUG|SSH|PMIX?|SLURMD?|PBS|LSB|HYDRA|TORCHELASTIC|OMPI_MCA_(orte|ess))_\w+"
    r"|\w*_PORT|_|OLDPWD|SHLVL"
)


@dataclass(frozen=True)
class Change:
    """Ranks of one job that changed in the same way between the two snapshots."""

    ranks: list[int]
    moved: bool | None  # None if one of the snapshots lacks them
    operations: int | None  # how many recorded collectives each began; None if not known
    old: RankState
    new: RankState


@dataclass(frozen=True)
class Fault:
    """What is at fault in both snapshots."""

    ranks: list[int]
    hosts: list[str] | None  # None if they are anonymised or not known
    locations: list[Location]


@dataclass(frozen=True)
class Setting:
    what: str  # "version", "environment" or "script"
    name: str
    old: str | None
    new: str | None


@dataclass(frozen=True)
class Comparison:
    same_job: bool
    old: Verdict
    new: Verdict
    again: Fault
    changes: list[Change]  # for one job
    settings: list[Setting]  # for two

    def to_dict(self) -> dict[str, Any]:
        verdicts = {"old": self.old.to_dict(), "new": self.new.to_dict()}
        return {"schema": SCHEMA, **as_plain(self), **verdicts}


class Diagnosed(Protocol):
    snapshot: Snapshot
    verdict: Verdict


def compare(old: Diagnosed, new: Diagnosed) -> Comparison:
    """For one job, the earlier snapshot is taken as the old one, whichever is given first."""
    is_same = bool(old.snapshot.job.id) and old.snapshot.job.id == new.snapshot.job.id
    if is_same and new.snapshot.taken_at < old.snapshot.taken_at:
        old, new = new, old
    changes = list(_changes(old, new)) if is_same else []
    settings = [] if is_same else list(_settings(old.snapshot, new.snapshot))
    return Comparison(is_same, old.verdict, new.verdict, _again(old, new), changes, settings)


def causes(verdict: Verdict) -> list[Finding | Straggler]:
    """The stragglers, and the findings that are more than `possible`."""
    slow = (one for one in verdict.stragglers if one.kind != "turns")  # those have no culprit
    return [*(f for f in verdict.findings if f.confidence != "possible"), *slow]


def _again(old: Diagnosed, new: Diagnosed) -> Fault:
    (ranks, hosts, lines), (new_ranks, new_hosts, new_lines) = _at_fault(old), _at_fault(new)
    # Each bundle numbers its anonymised hosts anew, so their names cannot be compared.
    is_known = hosts and new_hosts and not any(one.startswith("host-") for one in hosts | new_hosts)
    return Fault(
        sorted(ranks & new_ranks),
        sorted(hosts & new_hosts) if is_known else None,
        [location for line, location in new_lines.items() if line in lines],
    )


def _at_fault(found: Diagnosed) -> tuple[set[int], set[str], dict[Any, Location]]:
    """A line is known by its text, since another job may run an edited copy in another folder."""
    ranks = {rank for one in causes(found.verdict) for rank in one.ranks}
    host_of = Roles(found.verdict, found.snapshot).host_of
    places = filter(None, (one.location for one in causes(found.verdict)))
    lines = {(basename(at.file), at.function, at.source or at.line): at for at in places}
    return ranks, {host_of.get(rank, "") for rank in ranks} - {""}, lines


def _changes(old: Diagnosed, new: Diagnosed) -> Iterator[Change]:
    before, after = ({r.identity.rank: r for r in d.snapshot.reports} for d in (old, new))
    between_s = _seconds_between(old.snapshot, new.snapshot)
    rows = [
        {r: n for n, s in enumerate(d.verdict.rank_states) for r in s.ranks} for d in (old, new)
    ]
    alike: dict[tuple[int, int, bool | None, int | None], list[int]] = {}
    for rank in sorted(rows[0].keys() & rows[1].keys()):
        moved = count = None
        if rank in before and rank in after:
            count = _collectives_between(before[rank], after[rank])
            moved = count > 0 or _has_moved(before[rank], after[rank], between_s)
        alike.setdefault((rows[0][rank], rows[1][rank], moved, count or None), []).append(rank)
    for (first, second, moved, count), ranks in alike.items():
        was, now = old.verdict.rank_states[first], new.verdict.rank_states[second]
        moved = moved if moved is None else moved or was.operations != now.operations
        yield Change(ranks, moved, count, replace(was, ranks=ranks), replace(now, ranks=ranks))


def _collectives_between(before: RankReport, after: RankReport) -> int:
    """How many collectives the rank began, by a recorder that both snapshots have read; else 0."""
    for old, new in (
        (before.recording, after.recording),
        (before.flight_recorder, after.flight_recorder),
    ):
        if old.groups and new.groups:
            was, now = (sum(group.collectives for group in one.groups) for one in (old, new))
            return max(now - was, 0)
    return 0


def _has_moved(before: RankReport, after: RankReport, between_s: float) -> bool:
    """Whether it has completed an operation, ended, or is seen with another stack."""
    progress = after.progress
    # The margin is there because `taken_at` has whole seconds, and a snapshot takes time.
    has_completed = progress.seen and progress.idle_s < max(between_s - 2, before.progress.idle_s)
    stacks = {thread.stack for r in (before, after) for thread in r.process.threads[:1]} - {""}
    return has_completed or before.ending.gone != after.ending.gone or len(stacks) > 1


def _seconds_between(old: Snapshot, new: Snapshot) -> float:
    try:
        first, second = (datetime.fromisoformat(one.taken_at) for one in (old, new))
        return (second - first).total_seconds()
    except (ValueError, TypeError):
        return 0.0


def _settings(old: Snapshot, new: Snapshot) -> Iterator[Setting]:
    for what in ("version", "script", "environment"):
        key = attrgetter(what if what == "environment" else f"{what}s")
        before, after = _usual(old, key), _usual(new, key)
        # A package shows only once it is loaded, and a script only while it is on a stack.
        names = before.keys() | after.keys() if what == "environment" else before.keys() & after
        for name in sorted(names) if before and after else ():
            if before.get(name) != after.get(name) and not _PER_LAUNCH.fullmatch(name):
                yield Setting(what, name, before.get(name), after.get(name))


def _usual(snapshot: Snapshot, key: Callable[[RankReport], str]) -> dict[str, str]:
    """The table that most ranks have."""
    tables = snapshot.parts.variables
    counts = Counter(key(report) for report in snapshot.reports if key(report) in tables)
    usual = tables[counts.most_common(1)[0][0]].values if counts else {}
    # Hidden values are numbered within one bundle, so their numbers say nothing across two.
    return {name: re.sub(r"\[redacted-\d+\]", "[redacted]", usual[name]) for name in usual}
