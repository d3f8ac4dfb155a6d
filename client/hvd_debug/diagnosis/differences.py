"""Why this rank? The settings in which it differs from most of the others."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from ..ranks import RankSet
from ..verdict import Difference
from .evidence import Evidence

# What is compared, and the field of a report that holds its key into `Parts.variables`.
_TABLES = {"environment": "environment", "version": "versions"}


class Differences:
    def __init__(self, evidence: Evidence, suspects: RankSet) -> None:
        self._evidence = evidence
        self._others: dict[str, dict[str, list[int]]] = {what: {} for what in _TABLES}
        for rank in evidence.reported - suspects:
            for what, field in _TABLES.items():
                if key := getattr(evidence.reports[rank], field):
                    self._others[what].setdefault(key, []).append(rank)
        self._usual = {what: self._majority(alike) for what, alike in self._others.items()}

    def of(self, ranks: RankSet) -> list[Difference]:
        return [found for what in _TABLES for found in self._compare(what, ranks)]

    def _majority(self, alike: dict[str, list[int]]) -> Counter[tuple[str, str]]:
        counts: Counter[tuple[str, str]] = Counter()
        for key, ranks in alike.items():
            for setting in self._evidence.variables(key).items():
                counts[setting] += len(ranks)
        return counts

    def _compare(self, what: str, ranks: RankSet) -> Iterator[Difference]:
        evidence, alike = self._evidence, self._others[what]
        keys = {getattr(evidence.reports[r], _TABLES[what]) for r in ranks & evidence.reported}
        tables = [evidence.variables(key) for key in keys if key]
        if not tables or not alike:
            return
        half = sum(map(len, alike.values())) / 2
        usual: dict[str, str | None] = {}
        set_on: Counter[str] = Counter()
        for (name, value), count in self._usual[what].items():
            set_on[name] += count
            if count > half:
                usual[name] = value
        usual.update({name: None for name in tables[0] if set_on[name] < half})
        for name, expected in sorted(usual.items()):
            values = {table.get(name) for table in tables}
            if len(values) != 1 or expected in values:
                continue
            # A package shows only once a rank has loaded from its site-packages.
            if what == "version" and None in (expected, *values):
                continue
            others = (
                r for k in alike if evidence.variables(k).get(name) == expected for r in alike[k]
            )
            yield Difference(what, name, values.pop(), expected, sorted(others))
