"""A comparison of two bundles, as text."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import compress

from ..ranks import named, verb
from ..verdict import RankState, Verdict
from ..wording import file_and_line, in_order, some
from .comparison import Change, Comparison, Setting, causes
from .finding_facts import heading
from .plain import cut, printable

_ROWS = 20
_SETTINGS = {"version": "Versions", "script": "Scripts", "environment": "Settings"}


def render_comparison(comparison: Comparison) -> str:
    return "\n".join(printable(cut(line, 500)) for line in _lines(comparison))


def _lines(comparison: Comparison) -> Iterator[str]:
    yield _headline(comparison)
    yield ""
    yield from _block("Old", [_status(comparison.old)])
    yield from _block("New", [_status(comparison.new)])
    if causes(comparison.old) and causes(comparison.new) and not comparison.same_job:
        yield from _block("At fault", list(_again(comparison)))
    for label, moved in (("Moved", True), ("Not moved", False), ("Not seen", None)):
        yield from _block(label, [_change(c) for c in comparison.changes if c.moved is moved])
    if not comparison.same_job:
        for what, label in _SETTINGS.items():
            rows = [_setting(one) for one in comparison.settings if one.what == what]
            yield from _block(label, rows or ["no difference seen"])


def _headline(comparison: Comparison) -> str:
    if comparison.same_job:
        moved = [rank for change in comparison.changes if change.moved for rank in change.ranks]
        return f"ONE JOB: {named(moved) if moved else 'no rank'} moved between the two snapshots"
    again = comparison.again
    same = list(compress(("host", "rank", "line"), (again.hosts, again.ranks, again.locations)))
    if not same:
        return "TWO JOBS: no fault is seen in both"
    listed = " and ".join(", ".join(same).rsplit(", ", 1))
    return f"TWO JOBS: the same {listed} {verb(same, 'is', 'are')} at fault again"


def _status(verdict: Verdict) -> str:
    slow = [straggler.summary for straggler in verdict.stragglers[:1]]
    return f"{heading(verdict).upper()}: {'; '.join([verdict.summary, *slow])}"


def _again(comparison: Comparison) -> Iterator[str]:
    again = comparison.again
    if again.hosts is None:
        yield "the hosts cannot be compared, as they are anonymised or not known"
    else:
        yield f"the same host: {some(again.hosts, 4)}" if again.hosts else "another host"
    yield f"the same {named(again.ranks)}" if again.ranks else "another rank"
    for place in again.locations:
        yield f"the same line: {file_and_line(place)} in {place.function}  {place.source}".rstrip()
    verdicts = (comparison.old, comparison.new)
    if not again.locations and all(any(one.location for one in causes(v)) for v in verdicts):
        yield "another line"


def _change(change: Change) -> str:
    old, new = _state(change.old), _state(change.new)
    text = f"{named(change.ranks)}: {new if old == new else f'{old} → {new}'}"
    return text + (f", after {change.operations:,} more collectives" if change.operations else "")


def _state(state: RankState) -> str:
    operations = f" on {some(in_order(state.operations), 1)}" if state.operations else ""
    place = f" at {file_and_line(state.location)}" if state.location else ""
    return state.state + operations + place


def _setting(setting: Setting) -> str:
    if setting.what == "script":
        return f"{setting.name} has other contents"
    old, new = ("unset" if one is None else cut(one, 100) for one in (setting.old, setting.new))
    return f"{setting.name}: {old} → {new}"


def _block(label: str, rows: list[str]) -> list[str]:
    more = [f"… {len(rows) - _ROWS} more with --json"] if rows[_ROWS:] else []
    return [f"  {'' if n else label:12} {row}" for n, row in enumerate(rows[:_ROWS] + more)]
