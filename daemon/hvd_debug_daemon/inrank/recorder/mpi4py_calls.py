"""Wrappers for mpi4py's collectives and messages.

These run in the job's inner loops, where each further Python call would cost a tenth of the
whole budget. That is why they spell out `Ring.begin` and `Ring.end`, and do not use `wrap`.
"""

from __future__ import annotations

import sys
from struct import error as Unpackable
from sys import _getframe
from time import monotonic

from . import session
from .hide_frames import conceal, dress_as, leave_traceback
from .layout import COLLECTIVE, NEW_CALL, NOTHING, RECEIVE, SEND, WORD
from .wrapping import Call, wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .ring import Group, Ring

LIBRARY = "mpi4py"
MAX_DTYPES = 256

_write = NEW_CALL.pack_into


class Calls:
    def __init__(
        self, mpi: Any, ring: Ring, groups: dict[int, Group], handle_of: Callable[[Any], int]
    ) -> None:
        self.mpi = mpi
        self.ring = ring
        self.groups = groups
        self.handle_of = handle_of
        # NumPy's array type, once the job has imported it, and the note of each dtype.
        self._dtypes: dict[Any, int] = {}
        self._array: Any = None

    def collective(
        self, original: Any, root_at: int | None, buffer: str | None, posts: bool = False
    ) -> Any:
        ring, groups, handle_of, dtypes = self.ring, self.groups, self.handle_of, self._dtypes
        memory, words, times = ring.memory, ring.words, ring.times
        take, give_back = ring.free.popleft, ring.free.append
        operation = ring.operation(LIBRARY, original.__name__, COLLECTIVE)
        places = operation.direct

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            slot = dtype = 0
            root = count = NOTHING
            try:
                slot = take()
                group = groups[handle_of(args[0])]
                words[group.counter] = group.collectives = number = group.collectives + 1
                if root_at:
                    root = args[root_at] if len(args) > root_at else kwargs.get("root", 0)
                if buffer:
                    data: Any = args[1] if len(args) > 1 else kwargs.get(buffer)
                    if type(data) is self._array:
                        count, dtype = data.size, dtypes.get(data.dtype) or self._note(data.dtype)
                    else:
                        count, dtype = self._measure(data)
                caller = _getframe(1)
                seen = places.get(caller.f_lasti)
                if seen is None or seen[0] is not caller.f_code:
                    seen = ring.place(operation, caller)
                at = slot * WORD
                _write(memory, at, seen[1], group.id, number, root, count, dtype, monotonic())
            except Exception as problem:  # noqa: BLE001
                slot = self.pass_over(problem, slot)
            try:
                result = original(*args, **kwargs) if kwargs else original(*args)
            except BaseException as error:
                session.guarded(self._collective_failed, slot, args, error)
                leave_traceback()
                raise
            if not slot:
                return result
            if posts:
                ring.post(handle_of(result), slot)
            else:
                times[slot] = monotonic()
                give_back(slot)
            return result

        return dress_as(original, wrapper)

    def _collective_failed(self, slot: int, args: tuple[Any, ...], error: BaseException) -> None:
        refused = isinstance(error, (TypeError, ValueError))  # before MPI saw it
        if refused and args and isinstance(args[0], self.mpi.Comm):
            self.ring.count_collective(self.groups[self.handle_of(args[0])], -1)
        if slot:
            self.ring.fail(slot, error)

    def pass_over(self, problem: Exception, slot: int = 0) -> int:
        """No slot for this call. Arguments that mpi4py will refuse too are no failure of ours."""
        if slot:
            self.ring.forget(slot)
        refusable = (TypeError, ValueError, AttributeError, IndexError, Unpackable)
        if not isinstance(problem, refusable) or not self.ring.free:
            session.switch_off(problem)
        return 0

    def _measure(self, data: Any) -> tuple[int, int]:
        """The element count and dtype of an array, or of the usual `[array, MPI.DOUBLE]`."""
        if self._array is None:
            self._array = getattr(sys.modules.get("numpy"), "ndarray", None)
        if type(data) in (list, tuple) and len(data) == 2 and type(data[1]) is self.mpi.Datatype:
            data = data[0]
        if type(data) is not self._array:
            return NOTHING, 0
        return data.size, self._dtypes.get(data.dtype) or self._note(data.dtype)

    def _note(self, dtype: Any) -> int:
        if len(self._dtypes) >= MAX_DTYPES:
            return 0
        note = self._dtypes[dtype] = self.ring.dtype(dtype.name)
        return note

    def message(self, original: Any, kind: int, peer_at: int, posts: bool = False) -> Any:
        """A send or a receive. The tag always follows the peer."""
        ring, groups, handle_of = self.ring, self.groups, self.handle_of
        memory, times = ring.memory, ring.times
        take, give_back = ring.free.popleft, ring.free.append
        operation = ring.operation(LIBRARY, original.__name__, kind)
        places = operation.direct
        sends, tag_at = kind == SEND, peer_at + 1
        peer_name, usual_tag = ("dest", 0) if sends else ("source", NOTHING)
        nobody, anybody = self.mpi.PROC_NULL, self.mpi.ANY_SOURCE
        consumes = original.__name__.lower() != "probe"

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            slot = 0
            try:
                slot = take()
                group = groups[handle_of(args[0])]
                given = len(args)
                peer = args[peer_at] if given > peer_at else kwargs.get(peer_name, anybody)
                tag = args[tag_at] if given > tag_at else kwargs.get("tag", usual_tag)
                counts = group.sent if sends else group.received
                number = counts[peer] + 1
                if consumes:
                    counts[peer] = number
                caller = _getframe(1)
                seen = places.get(caller.f_lasti)
                if seen is None or seen[0] is not caller.f_code:
                    seen = ring.place(operation, caller)
                _write(memory, slot * WORD, seen[1], group.id, number, peer, tag, 0, monotonic())
            except Exception as problem:  # noqa: BLE001
                slot = self.pass_over(problem, slot)
            try:
                result = original(*args, **kwargs) if kwargs else original(*args)
            except BaseException as error:
                if slot:
                    session.guarded(ring.fail, slot, error)
                leave_traceback()
                raise
            if not slot:
                return result
            if posts and peer != nobody:
                ring.post(handle_of(result), slot)
            else:
                times[slot] = monotonic()
                give_back(slot)
            return result

        return dress_as(original, wrapper)

    def exchange(self, original: Any, positions: tuple[int, int, int, int]) -> Any:
        """Sendrecv, as a send and a receive that are both waited on."""
        ring, groups, handle_of = self.ring, self.groups, self.handle_of
        begin, end = ring.begin, ring.end
        send = ring.operation(LIBRARY, original.__name__, SEND)
        receive = ring.operation(LIBRARY, original.__name__, RECEIVE)
        dest_at, sendtag_at, source_at, recvtag_at = positions
        nobody, anybody = self.mpi.PROC_NULL, self.mpi.ANY_SOURCE

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            slots = []
            try:
                group, caller, given = groups[handle_of(args[0])], _getframe(1), len(args)
                peer = args[dest_at] if given > dest_at else kwargs.get("dest", nobody)
                tag = args[sendtag_at] if given > sendtag_at else kwargs.get("sendtag", 0)
                group.sent[peer] = sequence = group.sent[peer] + 1
                if peer != nobody:
                    slots.append(begin(send, caller, group.id, sequence, peer, tag))
                peer = args[source_at] if given > source_at else kwargs.get("source", anybody)
                tag = args[recvtag_at] if given > recvtag_at else kwargs.get("recvtag", NOTHING)
                group.received[peer] = sequence = group.received[peer] + 1
                if peer != nobody:
                    slots.append(begin(receive, caller, group.id, sequence, peer, tag))
            except Exception as problem:  # noqa: BLE001
                self.pass_over(problem)
            try:
                result = original(*args, **kwargs) if kwargs else original(*args)
            except BaseException as error:
                for slot in slots:
                    session.guarded(ring.fail, slot, error)
                leave_traceback()
                raise
            for slot in slots:
                end(slot)
            return result

        return dress_as(original, wrapper)

    def unattributed(self, original: Any, name: str) -> Any:
        def before(call: Call) -> None:
            call.open(self.ring, LIBRARY, name, COLLECTIVE)

        return wrap(original, before)


conceal(globals())
