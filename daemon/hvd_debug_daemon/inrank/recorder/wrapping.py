"""Wrappers for the calls whose cost does not matter, start-up calls among them."""

from __future__ import annotations

import sys

from . import layout, session
from .hide_frames import conceal, dress_as, leave_traceback

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

    from .ring import Group, Ring


class Call:
    """One call of a wrapped function, as the steps before and after it see it."""

    __slots__ = ("args", "caller", "group", "kwargs", "result", "slots")

    def __init__(self, caller: FrameType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.caller = caller
        self.args = args
        self.kwargs = kwargs
        self.result: Any = None
        self.group: Group | None = None
        self.slots: list[tuple[Ring, int]] = []

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def open(self, ring: Ring, library: str, name: str, kind: int, *details: int) -> int:
        """Record it. `details` are the arguments of `Ring.begin` from `group` on."""
        slot = ring.begin(ring.operation(library, name, kind), self.caller, *details)
        self.slots.append((ring, slot))
        return slot

    def open_collective(
        self, ring: Ring, library: str, name: str, group: Group, *details: int
    ) -> int:
        self.group = group
        sequence = ring.count_collective(group)
        return self.open(ring, library, name, layout.COLLECTIVE, group.id, sequence, *details)

    def end(self) -> None:
        while self.slots:
            ring, slot = self.slots.pop()
            ring.end_on_host(slot)

    def forget(self) -> None:
        """It turned out not to communicate."""
        while self.slots:
            ring, slot = self.slots.pop()
            ring.forget(slot)
            if self.group is not None:
                ring.count_collective(self.group, -1)

    def post(self, key: object) -> None:
        """It returned a request, and stays open."""
        if self.slots:
            ring, slot = self.slots.pop()
            ring.post(key, slot)

    def fail(self, error: BaseException) -> None:
        if isinstance(error, (TypeError, ValueError)):  # refused before anything was sent
            self.forget()
        while self.slots:
            ring, slot = self.slots.pop()
            ring.fail(slot, error)


def wrap(
    original: Any, before: Callable[[Call], object], after: Callable[[Call], object] = Call.end
) -> Any:
    """`original`, with a guarded step before it, and another once it has returned."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        call = Call(sys._getframe().f_back or _NO_CALLER, args, kwargs)
        try:
            session.guarded(before, call)
            call.result = original(*args, **kwargs)
            session.guarded(after, call)
        except BaseException as error:
            session.guarded(call.fail, error)
            leave_traceback()
            raise
        return call.result

    return dress_as(original, wrapper)


def wrap_method(
    original: Any, before: Callable[[Call], object], after: Callable[[Call], object] = Call.end
) -> Any:
    """`wrap` for pybind11, which knows a `super()` call by the frame's first argument."""

    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = Call(sys._getframe().f_back or _NO_CALLER, (self, *args), kwargs)
        try:
            session.guarded(before, call)
            call.result = original(self, *args, **kwargs)
            session.guarded(after, call)
        except BaseException as error:
            session.guarded(call.fail, error)
            leave_traceback()
            raise
        return call.result

    return dress_as(original, wrapper)


def record_startup(
    original: Any,
    library: str,
    name: str,
    numbers: Callable[[Call], tuple[object, object]] | None = None,
) -> Any:
    """Wrap a function that every rank of the job must reach.

    `numbers` picks the rank and the world size out of the call's arguments. With them, a process
    that no launcher marked as a rank becomes one.
    """

    def before(call: Call) -> None:
        rank, size = numbers(call) if numbers else (None, None)
        known = isinstance(rank, int) and isinstance(size, int) and 0 <= rank < size and size > 1
        ring = session.ring(rank, size) if known else session.ring()  # type: ignore[arg-type]
        if ring is not None:
            ring.set_started(library, False)
            call.open(ring, library, name, layout.STARTUP)

    def after(call: Call) -> None:
        for ring, _ in call.slots:
            ring.set_started(library)
        call.end()

    return wrap(original, before, after)


def _idle_frame() -> FrameType:
    def from_native_code() -> Any:
        yield

    frame: FrameType = from_native_code().gi_frame
    return frame


conceal(globals())

# Stands in for the caller of a function that the interpreter itself calls, as it does at exit.
_NO_CALLER = _idle_frame()
