"""Finds the settings in which the ranks of a finding differ from most of the others."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import NamedTuple

from hvd_debug_proto.report_pb2 import RankReport

from ...ranks import RankSet
from ...verdict import Difference
from ..evidence import Evidence

# What login, sshd, a shell or a terminal sets. Ranks started over ssh always differ in these.
_OF_A_LOGIN = re.compile(
    r"USER(NAME)?|LOGNAME|MAIL|HOME|SHELL|HOST|MOTD_SHOWN|KRB5CCNAME|DISPLAY|XAUTHORITY|PS\d|STY"
    r"|(COLOR)?TERM(_\w+)?|TMUX\w*|LS_COLORS|LESS\w*|HIST[A-Z]+|EDITOR|PAGER|LINES|COLUMNS"
    r"|LANG(UAGE)?|(LC|SUDO|SELINUX)_\w+"
)
# The settings of libraries for communication and threads, and those that choose the libraries.
_BEARS_ON_A_HANG = re.compile(
    r"(?!\w*_VISIBLE_)(HOROVOD|[NR]CCL|GLOO|UC[XC]|FI|(I_|O)?MPI(CH|R)?|MV2|G?OMP|KMP|MKL|CUDA|TF"
    r"|(PY)?TORCH|XLA|JAX|LD|MASTER)_\w+|WORLD_SIZE|PYTHON(PATH|HASHSEED)"
)


def bears_on_a_hang(difference: Difference) -> bool:
    """Whether making the ranks alike in this is known to be worth a try."""
    if difference.what == "environment":
        return bool(_BEARS_ON_A_HANG.fullmatch(difference.name))
    return difference.what != "host"


class _Trait(NamedTuple):
    what: str
    key: Callable[[RankReport], str]  # equal for alike ranks, and empty if it was not read
    name: str = ""  # for a single setting, whose key is its value; else the key is of a table
    # Whether a missing name is a difference. It is none for a package, which is listed only once
    # it is loaded, or for a script, which is listed only while it is on a stack.
    absence_counts: bool = False


_TRAITS = (
    _Trait("script", lambda report: report.scripts),
    _Trait("version", lambda report: report.versions),
    _Trait("environment", lambda report: report.environment, absence_counts=True),
    _Trait("affinity", lambda report: report.surroundings.affinity, "CPU affinity"),
    _Trait("host", lambda report: report.identity.host, "host"),
)


class _Others:
    """One trait of the ranks that no finding names."""

    def __init__(self, evidence: Evidence, ranks: RankSet, trait: _Trait) -> None:
        self._evidence, self._trait = evidence, trait
        self._alike: dict[str, list[int]] = {}
        for rank in ranks:
            if key := trait.key(evidence.reports[rank]):
                self._alike.setdefault(key, []).append(rank)
        counts: Counter[tuple[str, str]] = Counter()
        self._set_on: Counter[str] = Counter()
        for key, members in self._alike.items():
            for name, value in self._table(key).items():
                counts[name, value] += len(members)
                self._set_on[name] += len(members)
        self._half = sum(map(len, self._alike.values())) / 2
        self._usual = {name: value for (name, value), n in counts.items() if n > self._half}

    def compare(self, ranks: RankSet) -> Iterator[Difference]:
        keys = {self._trait.key(self._evidence.reports[rank]) for rank in ranks}
        tables = [self._table(key) for key in keys if key]
        if not tables:
            return
        usual: dict[str, str | None] = {n: None for n in tables[0] if self._set_on[n] < self._half}
        for name, expected in sorted({**usual, **self._usual}.items()):
            values = {table.get(name) for table in tables}
            if len(values) != 1 or expected in values:
                continue
            if self._trait.absence_counts or None not in (expected, *values):
                having = (key for key in self._alike if self._table(key).get(name) == expected)
                others = sorted(rank for key in having for rank in self._alike[key])
                yield Difference(self._trait.what, name, values.pop(), expected, others)

    def _table(self, key: str) -> Mapping[str, str]:
        return {self._trait.name: key} if self._trait.name else self._evidence.variables(key)


class Differences:
    def __init__(self, evidence: Evidence, suspects: RankSet) -> None:
        self._evidence = evidence
        self._others = cache(partial(_Others, evidence, evidence.reported - suspects))

    def of(self, ranks: RankSet) -> list[Difference]:
        """Leaves out a login's variables, per-rank CPU binding, and a host with other ranks too."""
        evidence = self._evidence
        if not (ranks := ranks & evidence.reported):
            return []
        has_a_host = RankSet(evidence.hosts[evidence.host(ranks.first)]) == ranks
        traits = (trait for trait in _TRAITS if has_a_host or trait.what != "host")
        return [
            one
            for trait in traits
            for one in self._others(trait).compare(ranks)
            if not (one.what == "environment" and _OF_A_LOGIN.fullmatch(one.name))
            if not (one.what == "affinity" and len(one.others) < 2)
        ]
