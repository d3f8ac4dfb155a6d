"""Follows mpi4py's non-blocking requests to the wait or test that completes them."""

from __future__ import annotations

from sys import _getframe

from .layout import COLLECTIVE, NOTHING, ONE_OF_SEVERAL, RECEIVE, SEND, WAITED_ON
from .mpi4py_groups import LIBRARY
from .ring import UnfitNumber
from .wrapping import Call, intercept

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from types import FrameType
    from typing import Any

    from .groups import Group
    from .mpi4py_groups import Groups
    from .wrapping import Step

    Request = tuple[int, Group, int]  # kind, group and peer
    # One call of a wait or test: its requests' handles, the slots of those that it waits for, the
    # slots that summarise the others, and where MPI will say who has answered a wildcard.
    Completion = tuple[list[int], dict[int, int], Sequence[int], Any]

# The errors that we meet in reading bad arguments. mpi4py will refuse those arguments too.
REFUSALS = (TypeError, ValueError, AttributeError, LookupError, UnfitNumber)
# A wait summarises requests that have no slot, in one slot for each group, peer and direction.
MAX_SUMMARIES = 32


def as_int(value: Any) -> int:
    """A rank or tag. NumPy warns if `int` is given an array of one element."""
    return int(value.item() if type(value).__module__ == "numpy" else value)


def ask_for(args: tuple[Any, ...], kwargs: dict[str, Any], at: int, name: str, make: Any) -> Any:
    """An optional output argument of the call. It is added to `kwargs` if the job gave none."""
    if len(args) > at:
        return args[at]
    if kwargs.get(name) is None:
        kwargs[name] = make()
    return kwargs[name]


class Requests:
    """The newest requests have a slot in `ring.posted`. All are in `_pending`, by MPI handle."""

    def __init__(self, groups: Groups) -> None:
        self.mpi, self.ring = groups.mpi, groups.ring
        self.groups, self.handle_of = groups, groups.handle_of
        self._nobody, self._anybody = self.mpi.PROC_NULL, self.mpi.ANY_SOURCE
        # These two grow only as MPI's own table of requests does.
        self._pending: dict[int, Request] = {}
        self._persistent: dict[int, tuple[str, int, Request]] = {}  # name, tag and the rest

    def post(self, request: Any, slot: int, kind: int, group: Group, peer: int = NOTHING) -> None:
        if peer == self._nobody and kind != COLLECTIVE:
            self.ring.end(slot)
        else:
            handle = self.handle_of(request)
            self._pending[handle] = kind, group, peer
            self.ring.post(handle, slot)

    def waiting(self, original: Any) -> Any:
        """Wait for one request. It is common in inner loops, so it has its own, cheaper steps."""
        ring, pending, handle_of, anybody = self.ring, self._pending, self.handle_of, self._anybody

        def begin(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, Any, Any]:
            handle = handle_of(args[0])
            request, slot = pending.pop(handle, None), ring.posted.pop(handle, 0)
            if slot:
                ring.wait_on(slot)
            else:
                omitted = [request] if request else []
                (slot,) = self._summarise(original.__name__, _getframe(2), omitted, WAITED_ON)
            if request is None or request[0] != RECEIVE:
                return slot, None, None
            if request[2] == anybody:
                return slot, request, ask_for(args, kwargs, 1, "status", self.mpi.Status)
            return slot, request, None

        def end(call: tuple[int, Any, Any], _: object) -> None:
            slot, receive, status = call
            if receive:
                _, group, peer = receive
                at, next_number = group.received[peer if status is None else status.source]
                ring.words[at] = next_number()
            ring.end(slot)

        return intercept(
            original, begin, end, lambda call, error: ring.fail(call[0], error), REFUSALS
        )

    def completing(self, original: Any) -> Any:
        """Wraps Waitall, Waitany, Waitsome and every kind of Test."""
        ring, pending, handle_of, name = self.ring, self._pending, self.handle_of, original.__name__
        waits, which = name.lower().startswith("wait"), name[len("wait") :]
        state = WAITED_ON if which == "all" else ONE_OF_SEVERAL
        has_one_status = which in ("", "any")
        status = ("status", self.mpi.Status) if has_one_status else ("statuses", list)
        anybody = self._anybody
        completes_all = waits and state == WAITED_ON

        def begin(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Completion:
            if which:
                handles = list(
                    map(handle_of, _listed(args[1] if len(args) > 1 else kwargs["requests"]))
                )
            else:
                handles = [handle_of(args[0])]
            slots: dict[int, int] = {}
            omitted, statuses = [], None
            for handle in handles:
                request = pending.get(handle)
                if request is None:
                    continue
                if request[2] == anybody and request[0] == RECEIVE:
                    statuses = ask_for(args, kwargs, 2 if which else 1, *status)
                if waits and handle not in slots:
                    slot = ring.posted.pop(handle, 0)
                    if slot:
                        slots[handle] = slot
                        ring.wait_on(slot, state)
                    else:
                        omitted.append(request)
            if omitted or (waits and not slots):
                return handles, slots, self._summarise(name, _getframe(2), omitted, state), statuses
            return handles, slots, (), statuses

        def end(call: Completion, result: Any) -> None:
            handles, slots, summaries, statuses = call
            for order, handle in enumerate(
                handles if completes_all else _completed(result, handles)
            ):
                request = pending.pop(handle, None)
                if request is not None and request[0] == RECEIVE:
                    _, group, peer = request
                    if peer == anybody and statuses is not None:
                        peer = (statuses if has_one_status else statuses[order]).source
                    at, next_number = group.received[peer]
                    ring.words[at] = next_number()
                slot = slots.pop(handle, 0) or ring.posted.pop(handle, 0)
                if slot:
                    ring.end(slot)
            for slot in summaries:
                ring.end(slot)
            if completes_all:
                return
            for handle, slot in slots.items():
                ring.post(handle, slot)
            for handle in () if waits else handles:
                slot = ring.posted.get(handle, 0)
                if slot:
                    ring.polled(slot, _getframe(2))

        return intercept(original, begin, end, self._failed, REFUSALS)

    def _summarise(
        self, name: str, caller: FrameType, omitted: list[Request], state: int
    ) -> list[int]:
        """Opens slots that summarise `omitted`, or if it is empty, one for an unknown wait."""
        ring, unknown = self.ring, self.ring.groups.unknown
        counts: dict[Request, int] = {} if omitted else {(COLLECTIVE, unknown, NOTHING): 0}
        for request in sorted(omitted, key=lambda request: request[0] != RECEIVE):
            if request[0] == COLLECTIVE or (request not in counts and len(counts) >= MAX_SUMMARIES):
                request = RECEIVE, unknown, NOTHING
            counts[request] = counts.get(request, 0) + 1
        slots = []
        for (kind, group, peer), count in counts.items():
            operation = ring.operation(LIBRARY, name, kind)
            slots.append(ring.begin(operation, caller, group.id, 0, peer, NOTHING, count))
            ring.wait_on(slots[-1], state)
        return slots

    def _failed(self, call: Completion, error: BaseException) -> None:
        _, slots, summaries, _ = call
        for slot in (*summaries, *slots.values()):
            self.ring.fail(slot, error)
        for handle in slots:
            self._pending.pop(handle, None)

    def persistent(self, kind: int) -> Step:
        """The step after `Send_init` and the like, which say what each `Start` will do."""

        def after(call: Call) -> None:
            peer = tag = NOTHING
            if kind == SEND:
                peer, tag = call.argument(2, "dest"), call.argument(3, "tag", 0)
            elif kind == RECEIVE:
                peer, tag = call.argument(2, "source", self._anybody), call.argument(3, "tag", tag)
            request = kind, self.groups.of(call.args[0]), as_int(peer)
            self._persistent[self.handle_of(call.result)] = call.name, as_int(tag), request

        return after

    def started(self, call: Call) -> None:
        several = isinstance(call.args[0], type)
        for request in _listed(call.argument(1, "requests") if several else call.args[:1]):
            if self.handle_of(request) not in self._persistent:
                continue
            name, tag, (kind, group, peer) = self._persistent[self.handle_of(request)]
            number = group.count() if kind == COLLECTIVE else 0
            if kind == SEND:
                number = group.sent.add(peer)
            operation = self.ring.operation(LIBRARY, name, kind)
            slot = self.ring.begin(operation, call.caller, group.id, number, peer, tag)
            self.post(request, slot, kind, group, peer)

    def cancel(self, call: Call) -> None:
        if call.args and isinstance(call.args[0], self.mpi.Request):
            self._pending.pop(self.handle_of(call.args[0]), None)
            self.ring.withdraw(self.handle_of(call.args[0]))

    def free(self, call: Call) -> None:
        self.cancel(call)
        if call.args and isinstance(call.args[0], self.mpi.Request):
            self._persistent.pop(self.handle_of(call.args[0]), None)


def _listed(requests: Any) -> Sequence[Any]:
    """Going through any other kind of sequence could run the job's own code."""
    return requests if type(requests) in (list, tuple) else ()


def _completed(result: Any, handles: list[int]) -> Sequence[int]:
    """Those that a wait or test completed. Its result begins with a flag, an index or a list."""
    first = result[0] if isinstance(result, tuple) else result
    if first is True:
        return handles
    if first is False or first is None or not handles:
        return ()
    return [
        handles[index] for index in (first if isinstance(first, list) else [first]) if index >= 0
    ]
