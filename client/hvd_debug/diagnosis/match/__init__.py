"""Reads from ledgers who waits for whom, and chooses between sources that show the same rank."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from ...ranks import RankSet
from ..confidence import LEVELS, of_wait, strongest
from ..evidence import Evidence
from ..graph import Wait, ranks_of
from ..ledger import Ledger, Order
from .locks import lock_waits
from .messages import message_waits
from .named import named_waits
from .ordered import ordered_waits


def grouped_waits(evidence: Evidence, ledgers: Sequence[Ledger]) -> Iterator[Wait]:
    """The waits in the ledgers that show who takes part. `ungrouped.py` has the others."""
    by_source: dict[str, list[Ledger]] = {}
    for ledger in ledgers:
        by_source.setdefault(ledger.source, []).append(ledger)
    for own in by_source.values():
        waiting = RankSet.union(ledger.waiting() for ledger in own)
        channels = [ledger for ledger in own if ledger.order is Order.BY_CHANNEL]
        waits = list(message_waits(evidence, channels, waiting))
        for ledger in own:
            if ledger.order is Order.BY_NUMBER:
                waits += ordered_waits(ledger)
            elif ledger.order is Order.BY_NAME:
                waits += named_waits(ledger)
            elif ledger.order is Order.BY_LOCK:
                waits += lock_waits(ledger, waiting)
        # Of several requests that a rank waits on, those that lack nobody may well have finished.
        held = ranks_of(w for w in waits if w.awaited and not w.is_tentative)
        for wait in waits:
            if wait.awaited or wait.unsure or not wait.ranks & held:
                yield wait
            elif wait.ranks - held:
                yield replace(wait, ranks=wait.ranks - held)


def fullest(waits: Iterable[Wait], *, across_libraries: bool) -> list[Wait]:
    """Keep each rank's waits from one source only: that of the fullest ledger in which it waits.

    A rank can wait in two libraries at once. So their sources compete only `across_libraries`.
    """
    by_ledger: dict[Ledger, list[Wait]] = {}
    for wait in waits:
        by_ledger.setdefault(wait.ledger, []).append(wait)
    if len({ledger.source for ledger in by_ledger}) < 2:
        return [wait for own in by_ledger.values() for wait in own]
    kept: list[Wait] = []
    claims: dict[tuple[str, str], RankSet] = {}
    for own in sorted(by_ledger.values(), key=_shortcomings):
        ledger = own[0].ledger
        library = "" if across_libraries else ledger.library
        rivals = [r for (of, by), r in claims.items() if of == library and by != ledger.source]
        taken = RankSet.union(rivals)
        for wait in own:
            # Output without tags shows a wait and no rank. That counts if no rival shows more.
            if (ranks := wait.ranks - taken) or not (wait.ranks or rivals):
                kept.append(wait if ranks == wait.ranks else replace(wait, ranks=ranks))
                key = (library, ledger.source)
                claims[key] = claims.get(key, ranks) | ranks
    return kept


def _shortcomings(waits: Sequence[Wait]) -> tuple[int, ...]:
    """Sorts the fullest ledger first. On a tie, the order of the sources decides."""
    return (
        len(RankSet.union(wait.unsure for wait in waits)),
        not any(wait.disagrees for wait in waits),
        LEVELS.index(strongest(map(of_wait, waits))),
        all(wait.is_tentative for wait in waits),
        any(not wait.awaited for wait in waits),
        -len(ranks_of(waits)),
    )
