"""Each rank's part in the verdict, and the page's map and table of the ranks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from hvd_debug_proto.snapshot_pb2 import Snapshot

from ..ranks import RankSet
from ..verdict import RankState, Verdict
from .finding_facts import waiters
from .grouping import alike
from .plain import cut, printable
from .stack_tree import describe_ending

# A rank is shown in the first of these roles that it has.
ROLES = {
    "cause": "Cause",
    "suspect": "Possible cause",
    "straggler": "Straggler",
    "waiting": "Waiting",
    "unknown": "Not known",
    "running": "Not waiting",
    "unseen": "Not seen",
}
_MAX_CELLS = 8192
_MAX_NAMED_HOSTS = 16
_MAX_ROWS = 5000
_MAX_SEARCHED_CHARACTERS = 8_000_000


class Roles:
    """The ranks that are known to exist, by their part in the verdict and by their host."""

    def __init__(self, verdict: Verdict, snapshot: Snapshot) -> None:
        findings = verdict.findings
        candidates: dict[str, list[Sequence[int]]] = {
            "cause": [f.ranks for f in findings if f.confidence != "possible"],
            "suspect": [f.ranks for f in findings],
            "straggler": [each.ranks for each in verdict.stragglers if each.kind != "turns"],
            "waiting": [
                *(f.waiting_ranks for f in findings),
                *(wait.ranks for wait in verdict.waits),
                *(each.ranks for each in verdict.rank_states if each.state == "waiting"),
            ],
            "unknown": [each.ranks for each in verdict.rank_states if each.state == "unknown"],
            "running": [[report.identity.rank for report in snapshot.reports]],
            "unseen": [[a.rank for a in snapshot.absences], range(verdict.world_size or 0)],
        }
        self.everyone = RankSet()
        self.ranks: dict[str, RankSet] = {}
        for role, lists in candidates.items():
            self.ranks[role] = RankSet.union(map(RankSet, lists)) - self.everyone
            self.everyone |= self.ranks[role]
        self.blamed = self.ranks["cause"] | self.ranks["suspect"] | self.ranks["straggler"]
        self.host_of = {absence.rank: absence.host for absence in snapshot.absences}
        self.host_of.update((r.identity.rank, r.identity.host) for r in snapshot.reports)
        self.on_host = alike((host, rank) for rank, host in sorted(self.host_of.items()) if host)

    def shared_by(self, ranks: RankSet) -> str:
        """The role that all of these ranks have, or else an empty string."""
        return next((role for role, holders in self.ranks.items() if ranks <= holders), "")


class RankMap:
    """`named` has all of a few hosts, or else those with a cause. The `unnamed` are drawn small."""

    def __init__(self, roles: Roles) -> None:
        on_host = {name: RankSet(ranks) for name, ranks in roles.on_host.items()}
        if elsewhere := roles.everyone - RankSet.union(on_host.values()):
            on_host[""] = elsewhere
        blamed = [name for name, ranks in on_host.items() if ranks & roles.blamed]
        is_few = len(on_host) <= _MAX_NAMED_HOSTS
        all_fit = is_few and len(roles.everyone) <= _MAX_CELLS
        cells = (
            (name, (rank, role))
            for name in (on_host if all_fit else dict.fromkeys([*blamed, *on_host]))
            for role, ranks in roles.ranks.items()
            for rank in ranks & on_host[name]
        )
        hosts = [(name, sorted(drawn)) for name, drawn in alike(islice(cells, _MAX_CELLS)).items()]
        named = len(hosts) if is_few else min(len(blamed), _MAX_NAMED_HOSTS)
        self.named, self.unnamed = hosts[:named], hosts[named:]
        self.left_out = max(len(roles.everyone) - _MAX_CELLS, 0)


class Row(NamedTuple):
    ranks: RankSet
    state: RankState
    hosts: list[str]
    endings: list[str]  # "raised ValueError: …"
    texts: list[int]  # by which the search finds it, as indexes into RankTable.texts


class RankTable:
    def __init__(self, verdict: Verdict, snapshot: Snapshot, roles: Roles) -> None:
        ended = {r.identity.rank: r.ending for r in snapshot.reports if r.ending.ByteSize()}
        known, listed = RankSet(roles.host_of), RankSet()
        # Many rows share one long list of operations, so each text is written to the page once.
        self.texts: dict[str, int] = {}
        self._room = _MAX_SEARCHED_CHARACTERS
        self.rows: list[Row] = []
        self.size = 0
        for candidates, state in _states(verdict, roles):
            if not (ranks := candidates - listed):
                continue
            listed |= ranks
            self.size += 1
            if self.size <= _MAX_ROWS:
                hosts = list(dict.fromkeys(filter(None, map(roles.host_of.get, ranks & known))))
                ends = (describe_ending(ended[r], whole=True) for r in ranks & known if r in ended)
                endings = list(dict.fromkeys(ends))
                place = [state.location.file, state.location.source] if state.location else []
                texts = [*self._index(state.operations), *self._index([*hosts, *endings, *place])]
                self.rows.append(Row(ranks, state, hosts, endings, texts))

    def _index(self, pieces: list[str]) -> list[int]:
        """Empty if there is no text, or no room for it."""
        text = " ".join(printable(cut(piece, 4000)) for piece in pieces)
        if text and text not in self.texts and len(text) <= self._room:
            self.texts[text] = len(self.texts)
            self._room -= len(text)
        return [self.texts[text]] if text in self.texts else []


def _states(verdict: Verdict, roles: Roles) -> Iterator[tuple[RankSet, RankState]]:
    """A rank is listed in the first state that it comes with."""
    if slow := roles.ranks["straggler"]:  # to the verdict, these only work or wait
        for state in verdict.rank_states:
            yield RankSet(state.ranks) & slow, replace(state, state="straggler")
    yield from ((RankSet(state.ranks), state) for state in verdict.rank_states)
    # A log has no states, and tells only of the ranks that it names.
    findings = [] if verdict.rank_states else verdict.findings[:50]
    for finding in findings:
        for side in finding.sides:
            state = RankState([], finding.kind, side.operations, None, side.location)
            yield RankSet(side.ranks) & RankSet(finding.ranks), state
        yield RankSet(finding.ranks), RankState([], finding.kind, [], None, finding.location)
    for finding in findings:
        for side in finding.sides:
            state = RankState([], "waiting", side.operations, None, side.location)
            yield RankSet(side.ranks), state
        for ranks, operations in waiters(finding, verdict):
            yield ranks, RankState([], "waiting", operations, None, None)
