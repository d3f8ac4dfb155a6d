"""How sure a finding is. Three things decide: its sources' limits, unknown members, and the state
of the accused rank. No rule sets a confidence by itself.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from hvd_debug_proto.report_pb2 import STARTUP

from ..ranks import RankSet
from ..verdict import Confidence
from .evidence import Evidence
from .graph import Wait

LEVELS: tuple[Confidence, ...] = ("certain", "likely", "possible")
OF_UNRECORDED_ARGUMENTS: Confidence = "possible"  # that they differ


def weakest(*confidences: Confidence) -> Confidence:
    return max(confidences, key=LEVELS.index)


def strongest(confidences: Iterable[Confidence]) -> Confidence:
    return min(confidences, key=LEVELS.index, default="possible")


def of_wait(wait: Wait) -> Confidence:
    """How sure it is that its ranks wait for just the awaited ones."""
    return weakest(wait.ledger.limit, wait.limit)


def of_late_ranks(
    evidence: Evidence, waits: Sequence[Wait], late: RankSet, excused: RankSet
) -> dict[int, Confidence]:
    """Each late rank's confidence. The `excused` may be waiting too, or only slow to start."""
    found: dict[int, Confidence] = {}
    waits = [wait for wait in waits if wait.awaited & late]
    for level in reversed(LEVELS):
        awaited = RankSet.union(wait.awaited for wait in waits if of_wait(wait) == level)
        found.update(dict.fromkeys(awaited & late, level))
    for rank in late - evidence.with_stacks:
        found[rank] = weakest(found[rank], "likely")
    return {**found, **dict.fromkeys(excused, "possible")}


def of_cycle(waits: Sequence[Wait], is_a_tie: bool) -> Confidence:
    """For ranks that wait for each other. On a tie, no side is known to be the wrong one."""
    # Each source has its own idea of which call is first on a GPU.
    is_mixed = len({wait.ledger.source for wait in waits if wait.ledger.on_gpu}) > 1
    if is_mixed or any(wait.is_tentative or hides_its_peers(wait) for wait in waits):
        return "possible"
    return weakest("likely" if is_a_tie else "certain", *map(of_wait, waits))


def hides_its_peers(wait: Wait) -> bool:
    """A stack shows neither a peer nor a group, so a cycle through such a wait is a guess.

    Its rank may only be held up behind the real fault: by a message, in a subgroup, or as the root
    of a collective that the culprit has already left. A Horovod call's line stands for its tensor.
    """
    return not wait.is_grouped and wait.ledger.library != "horovod"


def of_unequal_calls(waits: Sequence[Wait]) -> Confidence:
    """Some ranks have finished without a call. They may have left early, which is less likely."""
    return weakest("likely", *map(of_wait, waits))


def of_transport(waits: Sequence[Wait], has_groups: bool, accused: RankSet) -> Confidence:
    """For waits in which nobody is late. A GPU that stands out may only be at a bad link's end."""
    is_partial = any(w.unsure or w.further or not w.ledger.is_whole for w in waits)
    if accused or is_partial or not has_groups:
        return "possible"
    return weakest("likely", strongest(wait.ledger.limit for wait in waits))


def of_unseen_ranks(evidence: Evidence, silent: RankSet) -> Confidence:
    """Ranks that gave no report may be victims. Those on a host that is silent less so.

    Where other ranks of the host answer, it may only be the sidecar that is slow.
    """
    is_host_silent = any(evidence.host(rank) not in evidence.hosts for rank in silent)
    return "likely" if is_host_silent else "possible"


def of_unnamed_ranks(waits: Sequence[Wait]) -> Confidence:
    """That some rank is late. Only start-up has no other way to time out."""
    return "likely" if all(wait.entry.kind == STARTUP for wait in waits) else "possible"
