"""Follows mpi4py's non-blocking requests to the wait or test that completes them."""

from __future__ import annotations

from sys import _getframe
from time import monotonic

from . import session
from .hide_frames import conceal, dress_as, leave_traceback
from .layout import BEGAN, COLLECTIVE, NOTHING, ONE_OF_SEVERAL, POLLED, SEND, STATE, WAITED_ON
from .mpi4py_calls import LIBRARY, Calls
from .wrapping import Call, wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

    from .ring import Group

MAX_PERSISTENT = 65536


class Requests:
    """Open requests are in `ring.posted`, by MPI handle."""

    def __init__(self, mpi: Any, calls: Calls) -> None:
        self.mpi = mpi
        self.ring = calls.ring
        self.groups = calls.groups
        self.pass_over = calls.pass_over
        self.handle_of = calls.handle_of
        # What each persistent request does when started: name, kind, group, peer and tag.
        self._plans: dict[int, tuple[str, int, Group, Any, Any]] = {}

    def methods(self) -> Iterator[tuple[type, str, Callable[[Any], Any]]]:
        """Each method to replace, with the function that makes its wrapper."""
        request, persistent = self.mpi.Request, self.mpi.Prequest
        for spell in (str.capitalize, str.lower):
            yield request, spell("wait"), self.wait
            for ending in ("all", "any", "some"):
                yield request, spell("wait" + ending), self.wait_for_several
            for ending in ("", "all", "any", "some"):
                yield request, spell("test" + ending), self.test
            yield request, spell("free"), lambda original: wrap(original, self._free)
        for name in ("Start", "Startall"):
            yield persistent, name, lambda original: wrap(original, _nothing, self._start)

    def wait(self, original: Any) -> Any:
        ring, handle_of, take = self.ring, self.handle_of, self.ring.posted.pop
        words, times, give_back = ring.words, ring.times, ring.free.append
        untracked = wrap(original, self._wait_for_unknown)

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            try:
                slot = take(handle_of(args[0]), 0)
            except Exception as problem:  # noqa: BLE001
                slot = self.pass_over(problem)
            try:
                if not slot:
                    return untracked(*args, **kwargs)
                times[slot + BEGAN] = monotonic()
                words[slot + STATE] = WAITED_ON
                result = original(*args, **kwargs) if kwargs else original(*args)
            except BaseException as error:
                if slot:
                    session.guarded(ring.fail, slot, error)
                leave_traceback()
                raise
            times[slot] = monotonic()
            give_back(slot)
            return result

        return dress_as(original, wrapper)

    def _wait_for_unknown(self, call: Call) -> None:
        """A request that we did not see begin, or have lost track of."""
        call.open(self.ring, LIBRARY, "Wait", COLLECTIVE)

    def wait_for_several(self, original: Any) -> Any:
        ring, take = self.ring, self.ring.posted.pop
        unknown = ring.operation(LIBRARY, original.__name__, COLLECTIVE)
        needs_all = original.__name__.endswith("all")
        state = WAITED_ON if needs_all else ONE_OF_SEVERAL

        def wrapper(cls: type, *args: Any, **kwargs: Any) -> Any:
            handles: list[int] = []
            slots: list[int] = []
            try:
                handles = self._handles(args[0] if args else kwargs.get("requests"))
                slots = [take(handle, 0) for handle in handles]
                for slot in filter(None, slots):
                    ring.wait_on(slot, state)
                if not any(slots):
                    slots.append(ring.begin(unknown, _getframe(1)))
            except Exception as problem:  # noqa: BLE001
                self.pass_over(problem)
            try:
                result = original(cls, *args, **kwargs)
            except BaseException as error:
                for slot in filter(None, slots):
                    session.guarded(ring.fail, slot, error)
                leave_traceback()
                raise
            done = range(len(handles)) if needs_all else _completed(result, len(handles))
            for index, slot in enumerate(slots):
                if slot and (index in done or index == len(handles)):
                    ring.end(slot)
                elif slot:
                    ring.post(handles[index], slot)
            return result

        return dress_as(original, wrapper)

    def test(self, original: Any) -> Any:
        ring, posted = self.ring, self.ring.posted
        single = original.__name__.lower() == "test"

        def wrapper(subject: Any, *args: Any, **kwargs: Any) -> Any:
            handles: list[int] = []
            try:
                if single:
                    handles = [self.handle_of(subject)]
                else:
                    handles = self._handles(args[0] if args else kwargs.get("requests"))
            except Exception as problem:  # noqa: BLE001
                self.pass_over(problem)
            try:
                result = original(subject, *args, **kwargs)
            except BaseException:
                leave_traceback()
                raise
            if result and handles:
                for index in _completed(result, len(handles)):
                    slot = posted.pop(handles[index], 0)
                    if slot:
                        ring.end(slot)
            for handle in handles:
                slot = posted.get(handle, 0)
                if slot:
                    ring.times[slot + POLLED] = monotonic()
            return result

        return dress_as(original, wrapper)

    def _handles(self, requests: Any) -> list[int]:
        # Going through any other kind of sequence could run the job's own code.
        return list(map(self.handle_of, requests)) if type(requests) in (list, tuple) else []

    def persistent(self, original: Any, kind: int) -> Any:
        def after(call: Call) -> None:
            peer = tag = NOTHING
            if kind == SEND:
                peer, tag = call.argument(2, "dest"), call.argument(3, "tag", 0)
            elif kind != COLLECTIVE:
                peer = call.argument(2, "source", self.mpi.ANY_SOURCE)
                tag = call.argument(3, "tag", NOTHING)
            to_nobody = kind != COLLECTIVE and peer == self.mpi.PROC_NULL
            handle = self.handle_of(call.result)
            self._plans.pop(handle, None)
            if len(self._plans) < MAX_PERSISTENT and not to_nobody:
                group = self.groups[self.handle_of(call.args[0])]
                self._plans[handle] = original.__name__, kind, group, int(peer), int(tag)

        return wrap(original, _nothing, after)

    def _start(self, call: Call) -> None:
        several = isinstance(call.args[0], type)
        for handle in self._handles(call.argument(1, "requests") if several else call.args[:1]):
            if handle not in self._plans:
                continue
            name, kind, group, peer, tag = self._plans[handle]
            if kind == COLLECTIVE:
                call.open_collective(self.ring, LIBRARY, name, group)
            else:
                counts = group.sent if kind == SEND else group.received
                counts[peer] += 1
                call.open(self.ring, LIBRARY, name, kind, group.id, counts[peer], peer, tag)
            call.post(handle)

    def _free(self, call: Call) -> None:
        if call.args and isinstance(call.args[0], self.mpi.Request):
            handle = self.handle_of(call.args[0])
            self._plans.pop(handle, None)
            slot = self.ring.posted.pop(handle, 0)
            if slot:
                self.ring.forget(slot)


def _completed(result: Any, count: int) -> Any:
    """The indexes that a wait or test completed. Its result begins with a flag, one or a list."""
    first = result[0] if isinstance(result, tuple) else result
    if first is True:
        return range(count)
    if first is False or first is None:
        return ()
    if isinstance(first, int):
        return (first,) if first >= 0 else ()
    return set(first)


def _nothing(call: Call) -> None:
    pass


conceal(globals())
