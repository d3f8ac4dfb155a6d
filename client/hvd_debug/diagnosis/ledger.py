"""What one source of evidence knows about one group of ranks, in a form common to all sources.

`sources/` writes ledgers, and `match/` reads from them who waits for whom. Two rules hold:

- A member with no row is unknown, never absent. So is one whose row is not complete.
- A ledger holds one source's numbers. Those of two sources are never compared.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from hvd_debug_proto.output_pb2 import Stall
from hvd_debug_proto.report_pb2 import COLLECTIVE, Arguments, CallKind

from ..ranks import RankSet
from ..verdict import Confidence, Location

NOBODY = RankSet()
JOIN = "join.noname"  # a rank that has submitted this answers every other operation of Horovod


class Order(Enum):
    """How one member's entries are paired with another's. Each has its module in `match/`."""

    BY_NUMBER = auto()  # the members make the same collectives in the same order
    BY_NAME = auto()  # in any order, as Horovod's tensors
    BY_CHANNEL = auto()  # a send with a receive
    BY_LOCK = auto()
    UNGROUPED = auto()  # the source shows a call, and not who else takes part in it


class Stage(Enum):
    MISSING = auto()  # the source says that the rank has not begun it
    POSTED = auto()  # begun, but the rank does not advance it, as behind other work on its GPU
    RUNNING = auto()
    STARTED = auto()  # running, and its kernel was seen to start
    RETURNED = auto()  # the call has returned, which does not prove that it matched the others'
    DONE = auto()


class Entry(NamedTuple):
    """One operation of a rank."""

    name: str  # empty if the source does not give it
    age_s: float = 0.0
    stage: Stage = Stage.RUNNING
    blocks: bool | None = True  # whether the rank waits on it; None if it may be held elsewhere
    number: int = 0  # from 1, among the group's collectives or the messages with one peer
    kind: CallKind.ValueType = COLLECTIVE
    arguments: Mapping[str, str] = {}
    site: Location | None = None  # where it was submitted
    # The rest is for messages and locks.
    peer: int | None = None
    tag: int | None = None  # of a lock: 1 if it is exclusive
    requests: int = 1  # how many alike ones it stands for
    batch: int = 0  # the entries of one batch are waited on together, as in Waitall
    is_alternative: bool = False  # any one of the batch will do, as in Waitany

    @property
    def may_block(self) -> bool:
        return self.blocks is not False

    @property
    def is_open(self) -> bool:
        return self.stage in (Stage.POSTED, Stage.RUNNING, Stage.STARTED)


class Row(NamedTuple):
    """Ranks whose entries are alike. They share a row, so that large jobs stay cheap."""

    ranks: RankSet
    entries: Sequence[Entry] = ()
    is_complete: bool = True  # only then does a missing entry or count prove anything
    begun: int = 0  # how many collectives they have begun; the count may outlive the entries
    sent: Mapping[int, int] = {}  # how many messages, by peer
    received: Mapping[int, int] = {}
    is_cut: bool = False  # they wait on further requests, of which nothing is known


@dataclass(frozen=True, eq=False)
class Ledger:
    source: str
    order: Order
    library: str
    members: RankSet  # those that are known to belong, in the job's own numbers
    rows: Sequence[Row]
    group: str = ""  # the source's id for the group; empty if it shows no groups
    title: str = ""  # what the user calls the group, such as "mesh_tp"
    limit: Confidence = "certain"  # the most that a finding may claim on this evidence
    is_whole: bool = True  # the group has no other members
    on_gpu: bool = False  # it is the ranks' GPUs that wait, whatever their threads do
    stall: Stall | None = None  # the message in the job's output that it comes from

    @property
    def known(self) -> RankSet:
        """The ranks with a complete row."""
        return RankSet.union(row.ranks for row in self.rows if row.is_complete)

    def waiting(self) -> RankSet:
        """The ranks that may be blocked on an entry."""
        return RankSet.union(r.ranks for r in self.rows if any(e.may_block for e in r.entries))


def named_arguments(arguments: Arguments) -> dict[str, str]:
    return {field.name: str(value) for field, value in arguments.ListFields()}
