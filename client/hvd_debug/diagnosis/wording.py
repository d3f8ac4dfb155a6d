"""Phrases that the rules share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ..ranks import RankSet, named, verb
from ..wording import duration, some
from .evidence import Evidence
from .graph import Wait

_WAITS_SHOWN = 4


def who(evidence: Evidence, ranks: RankSet) -> str:
    """`rank 2 (node2, pid 4121)` or `ranks 2-3 (node2)`."""
    details = [hosts_of(evidence, ranks)]
    report = evidence.reports.get(ranks.first) if len(ranks) == 1 else None
    if report and report.process.pid:
        details.append(f"pid {report.process.pid}")
    known = ", ".join(filter(None, details))
    return f"{named(ranks)} ({known})" if known else named(ranks)


def hosts_of(evidence: Evidence, ranks: RankSet) -> str:
    return some(evidence.hosts_of(ranks))


def operations_of(waits: Iterable[Wait]) -> list[str]:
    return sorted({name for wait in waits for name in wait.operations})


def goal_of(operations: Sequence[str]) -> str:
    """`a, b`, or `a and 2 more`."""
    return some(operations, most=1 if len(operations) > 2 else 2)


def describe_waits(waits: Sequence[Wait]) -> list[str]:
    return [describe_wait(wait) for wait in waits[:_WAITS_SHOWN]]


def describe_wait(wait: Wait) -> str:
    text = f"{named(wait.ranks)} {verb(wait.ranks, 'has', 'have')} waited {duration(wait.age_s)}"
    text += f" on {some(wait.operations)}" if wait.operations else " in an operation under way"
    text += f" in {wait.ledger.title}" if wait.ledger.title else ""
    return text + (f" for {named(wait.awaited)}" if wait.awaited and wait.is_grouped else "")
