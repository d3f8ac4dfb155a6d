"""Keeps the stalls within fixed limits, and folds their repeats."""

from __future__ import annotations

from hvd_debug_proto.output_pb2 import Stall

from ..diagnosis.timeline import HOROVOD_WARNINGS, from_different_coordinators, from_different_sets

MAX_STALLS = 100
MAX_STALL_BYTES = 8 << 20
MAX_OPERATIONS = 20_000
MAX_TIMED_OUT_OPERATIONS = 64
CUT = "…"  # ends a name that was cut off
_RECENT = 8  # a repeat or a recovery is looked for among this many stalls


class Stalls:
    def __init__(self) -> None:
        self.is_cut = False
        self.other: Stall | None = None  # the latest in words that no rule knows
        self._known: list[Stall] = []

    def add_wait(self, stall: Stall, attempt: int) -> Stall:
        """Each waiting rank reports the same stall. Returns the one that holds them all."""
        before = self.other if stall.source == Stall.OTHER else next(reversed(self._known), None)
        if before and before.last.offset >= attempt and _is_same_wait(before, stall):
            return _fold(before, stall)
        if stall.source == Stall.OTHER:
            self.other = stall
        else:
            self._keep(stall)
        return stall

    def add_warning(self, stall: Stall) -> Stall | None:
        """Add one of Horovod's. Returns the one that it repeats, and so replaces."""
        for index in reversed(range(len(self._known))[-_RECENT:]):
            before = self._known[index]
            if before.source not in HOROVOD_WARNINGS or from_different_coordinators(before, stall):
                continue
            if _is_same_warning(before, stall):
                self._known[index] = _with_earlier(before, stall)
                return before
            if not from_different_sets(before, stall):  # process sets take turns to warn
                break
        self._keep(stall)
        return None

    def end(self, source: Stall.Source.ValueType, operation: str) -> None:
        """Mark this source's recent warnings as over; with `operation`, only those about it."""
        for stall in self._known[-_RECENT:]:
            if stall.source == source and (not operation or operation in stall.operations):
                stall.passed |= not stall.fatal

    def in_order(self, restart: int) -> list[Stall]:
        """Folds them again, since a message of several lines is recorded late."""
        # A rule's own reading of a stall says more than its words alone.
        is_known = any(not one.passed and one.last.offset >= restart for one in self._known)
        other = [self.other] if self.other and not is_known else []
        stalls: list[Stall] = []
        for stall in sorted([*self._known, *other], key=lambda stall: stall.first.offset):
            is_apart = not stalls or stalls[-1].last.offset < restart < stall.first.offset
            if not is_apart and _belongs_to(stalls[-1], stall):
                _fold(stalls[-1], stall)
            else:
                stalls.append(stall)
        return stalls

    def _keep(self, stall: Stall) -> None:
        known = self._known
        known.append(stall)
        while len(known) > MAX_STALLS or (
            len(known) > 1 and sum(kept.ByteSize() for kept in known) > MAX_STALL_BYTES
        ):
            del known[0]
            self.is_cut = True


def _is_same_wait(before: Stall, stall: Stall) -> bool:
    if before.passed or before.source != stall.source:
        return False
    if before.missing_ranks and stall.missing_ranks and stall.source != Stall.MONITORED_BARRIER:
        return before.missing_ranks == stall.missing_ranks
    if not before.fatal and before.operations and stall.operations:
        return before.operations == stall.operations
    return True


def _belongs_to(before: Stall, stall: Stall) -> bool:
    """Whether `stall` is a repeat, or only a lower layer, such as Gloo, timing out in `before`."""
    says_more = stall.operations or stall.missing_ranks or stall.expected
    is_lower_layer = stall.fatal and not says_more and not before.passed
    return is_lower_layer or (
        before.source not in HOROVOD_WARNINGS and _is_same_wait(before, stall)
    )


def _fold(before: Stall, stall: Stall) -> Stall:
    if stall.missing_ranks:
        before.message = before.message if before.missing_ranks else stall.message
        before.missing_ranks[:] = sorted({*before.missing_ranks, *stall.missing_ranks})
    before.waiting_ranks.extend(stall.waiting_ranks)
    if before.count % 4096 == 0:  # now and then, as there may be very many
        before.waiting_ranks[:] = set(before.waiting_ranks)
    new = [name for name in stall.operations if name not in before.operations]
    before.operations.extend(new if len(before.operations) < MAX_TIMED_OUT_OPERATIONS else [])
    if stall.expected:
        before.arrived, before.expected = stall.arrived, stall.expected
    before.fatal |= stall.fatal
    before.truncated |= stall.truncated
    before.seconds = before.seconds or stall.seconds
    if before.source == stall.source:
        before.count += stall.count
        before.last.MergeFrom(stall.last)
    return before


def _is_same_warning(before: Stall, stall: Stall) -> bool:
    gap = stall.last.time - before.last.time if stall.last.time and before.last.time else None
    if gap is not None and 0 <= gap < 1.5 * stall.seconds:
        unbroken = True  # whatever was printed in between
    elif before.passed:
        return False
    else:
        unbroken = gap is None or not stall.seconds
    if not before.operations or _is_beginning_of(before, stall):
        return True
    # With no header, the earlier one is only the end of a list.
    shared = not before.seconds or not set(before.operations).isdisjoint(stall.operations)
    return unbroken and shared and before.missing_ranks == stall.missing_ranks


def _is_beginning_of(whole: Stall, part: Stall) -> bool:
    """Whether `part` is the same warning, cut off."""
    if not part.operations and not part.missing_ranks:
        return True
    known, count = set(whole.operations), len(part.missing_ranks)
    is_cut = (
        any(name.endswith(CUT) for name in part.operations)
        or (part.truncated and part.source != Stall.HOROVOD_BY_RANK)
        or any(row.truncated and len(row.operations) < 6 for row in part.absences)
    )
    # One late rank of several may arrive, but ranks that wait for each other do not.
    has_lost_rows = (
        len(whole.absences) > 1
        and count < len(whole.missing_ranks)
        and (part.source, part.missing_ranks[:]) == (whole.source, whole.missing_ranks[:count])
        and all(a.operations == b.operations for a, b in zip(whole.absences, part.absences))
    )
    return (
        (is_cut or has_lost_rows)
        and set(part.missing_ranks) <= set(whole.missing_ranks)
        and all(name in known or name.endswith(CUT) for name in part.operations)
    )


def _with_earlier(before: Stall, stall: Stall) -> Stall:
    if _is_beginning_of(before, stall):
        stall.source, stall.truncated = before.source, True
        del stall.operations[:], stall.absences[:]
        stall.absences.extend(before.absences)
        stall.missing_ranks[:] = before.missing_ranks
        stall.waiting_ranks[:] = before.waiting_ranks
    operations = dict.fromkeys([*before.operations, *stall.operations])
    stall.operations[:] = list(operations)[:MAX_OPERATIONS]
    stall.first.CopyFrom(before.first)
    stall.count += before.count
    stall.seconds = stall.seconds or before.seconds
    stall.truncated |= before.truncated
    stall.fatal |= before.fatal
    return stall
