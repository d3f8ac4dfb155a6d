"""Wraps a library's function so that our steps around it can never harm the job.

`intercept` is the one wrapper. `wrap` adds a more convenient interface, for the calls that are
not in a job's inner loops.
"""

from __future__ import annotations

from sys import _getframe, is_finalizing

from ..isolation import HIDDEN_FILE
from . import layout, native, session
from .job_errors import interrupted_us, leave_traceback
from .stand_in import stand_in

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

    from .groups import Group
    from .ring import Ring

    Step = Callable[["Call"], object]

_UNSET = object()


def ignore(*_: object) -> None:
    pass


def intercept(
    original: Any,
    begin: Callable[[tuple[Any, ...], dict[str, Any]], Any],
    end: Callable[[Any, Any], object],
    fail: Callable[[Any, BaseException], object] = ignore,
    refusals: tuple[type[Exception], ...] = (),
) -> Any:
    """A wrapper that runs `state = begin(args, kwargs)`, `original`, and `end(state, result)`.

    If `original` raises, `fail(state, error)` replaces `end`. Neither runs if the state is None.
    `refusals` are the errors that `begin` meets with arguments that the library will refuse too.
    Any other error in our steps switches the recorder off, and is raised only if it is the job's.
    """
    # A `__del__` may call the wrapper after Python's shutdown has set our globals to None.
    is_too_late = is_finalizing

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_too_late():
            return original(*args, **kwargs)
        state = result = _UNSET
        is_refusal = False
        try:
            try:
                state = begin(args, kwargs)
            except Exception as problem:
                is_refusal = isinstance(problem, refusals) and not interrupted_us(problem)
                if not is_refusal and session.switch_off(problem):
                    raise
                state = None
            result = original(*args, **kwargs) if kwargs else original(*args)
            if is_refusal:  # without this call, our counts would accuse the rank
                session.switch_off(ValueError(f"cannot read a call of {original.__name__}"))
            if state is not None:
                try:
                    end(state, result)
                except Exception as problem:
                    if session.switch_off(problem):
                        raise
            return result
        except BaseException as error:
            if state is _UNSET or result is not _UNSET:
                session.switch_off(error)
            elif state is not None:
                session.guarded(fail, state, error)
            leave_traceback()
            raise

    return stand_in(original, wrapper)


def was_refused(error: BaseException) -> bool:
    """The library rejected the call's arguments, before it communicated."""
    return isinstance(error, (TypeError, ValueError, OverflowError)) and not interrupted_us(error)


class Call:
    """One call of a wrapped function, as the steps before and after it see it."""

    __slots__ = ("args", "group", "kwargs", "library", "name", "result", "ring", "slots")
    result: Any
    ring: Ring  # which has the `slots`

    def __init__(
        self, library: str, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.library, self.name = library, name
        self.args, self.kwargs = args, kwargs
        self.group: Any = None  # of a collective
        self.slots: list[int] = []

    @property
    def caller(self) -> FrameType:
        """The nearest frame that is not ours. An exit handler has none, and gets the wrapper's."""
        frame = _getframe(3)  # the wrapper's, or another of ours
        while frame.f_code.co_filename == HIDDEN_FILE and frame.f_back is not None:
            frame = frame.f_back
        return frame

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def open(self, ring: Ring, kind: int, *details: int) -> int:
        """Record it. `details` are the arguments of `Ring.begin` from `group` on."""
        slot = ring.begin(ring.operation(self.library, self.name, kind), self.caller, *details)
        self.ring = ring
        self.slots.append(slot)
        return slot

    def open_collective(self, group: Group, *details: int) -> int:
        self.group = group
        return self.open(group.ring, layout.COLLECTIVE, group.id, group.count(), *details)

    def forget(self) -> None:
        """Take back the record of a call that turned out not to communicate."""
        while self.slots:
            self.ring.forget(self.slots.pop())
            if self.group is not None:
                self.group.count(-1)

    def fail(self, error: BaseException) -> None:
        if self.slots and was_refused(error):
            self.forget()
        for slot in self.slots:
            self.ring.fail(slot, error)


def wrap(
    original: Any, before: Step, after: Step = ignore, library: str = "", name: str = ""
) -> Any:
    """`original`, with a step before it, and another once it has returned.

    The record that `before` opens ends with the call, unless `after` takes it from `call.slots`.
    """

    def begin(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        call = Call(library, name, args, kwargs)
        before(call)
        return call

    def end(call: Call, result: Any) -> None:
        call.result = result
        after(call)
        for slot in call.slots:
            call.ring.end_on_host(slot)

    return intercept(original, begin, end, Call.fail)


def replace(owner: Any, name: str, make: Callable[..., Any], *details: Any) -> None:
    """Replace a module's function or a class's method, if it has one, by `make(it, *details)`."""
    original: Any = vars(owner).get(name)
    if original is None:
        return
    if isinstance(owner, type) and hasattr(original, "__func__"):
        # A classmethod, or pybind11's instancemethod.
        wrapper = type(original)(make(original.__func__, *details))
    else:
        wrapper = make(original, *details)
    # Only an assignment makes a new special method take effect.
    is_plain_method = isinstance(owner, type) and not name.startswith("__")
    (native.set_method if is_plain_method else setattr)(owner, name, wrapper)
