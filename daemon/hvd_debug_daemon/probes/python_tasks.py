"""Follows an asyncio event loop to the task that it waits for. The thread's stack shows none."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from hvd_debug_proto.report_pb2 import Step

from . import peers, python_frames, python_waits
from .awaited import Awaited
from .memory import Invalid
from .python_code import RawStack
from .python_objects import Object
from .source_frames import SourceFrame, with_source

_MAX_TASKS = 256
_MAX_DEPTH = 64
# In a C task, the future that it awaits lies just before its coroutine, somewhere in this range.
_COROUTINE_OFFSETS = range(80, 200, 8)


class _Task(NamedTuple):
    stack: list[SourceFrame]
    future: Object | None

    @property
    def places(self) -> RawStack:
        return tuple(scope.place for scope in self.stack)


def awaited(pid: int, pthread: int, stacks: python_waits.Stacks) -> list[Awaited]:
    """The task that holds up the thread's loop, and then what that task waits for."""
    in_asyncio = [scope for scope in stacks[pthread] if scope.is_in("/asyncio/")]
    # `_run_once` is left out, as its variables still hold whatever ran last.
    starters = [scope for scope in in_asyncio if scope.place.function != "_run_once"]
    unread = [task for scope in starters for task in _tasks_among(scope.locals.values())]
    every = _registered_tasks(in_asyncio)
    unread = unread or list(every)  # the loop runs for ever, and not for one task
    tasks: dict[Object, _Task] = {}
    leaves = []
    while unread and len(tasks) < _MAX_TASKS:
        if (one := unread.pop(0)) not in tasks and (task := _read(one)):
            tasks[one] = task
            below = [other for other in _awaited_tasks(task) if other != one and _read(other)]
            unread += below
            leaves += [] if below else [task]
    leaves = [task for task in leaves if any(scope.is_own for scope in task.stack)]
    if not leaves:
        return []
    # A task that sleeps goes on by itself. Of the rest, the commonest wait is the telling one.
    counts = Counter(task.places for task in leaves)
    task = max(leaves, key=lambda one: (one.places[-1].function != "sleep", counts[one.places]))
    others = [*tasks.values(), *filter(None, (_read(one) for one in every if one not in tasks))]
    return [Awaited(Step.TASK, task=task.places), *_next(pid, task, others, stacks)]


def _registered_tasks(in_asyncio: list[SourceFrame]) -> list[Object]:
    """asyncio's own set of weak references. From Python 3.14 it is empty."""
    for module in filter(None, (scope.frame.lookup("tasks") for scope in in_asyncio)):
        if found := module.attribute("_scheduled_tasks", "data") or module.attribute(
            "_all_tasks", "data"
        ):
            return list(_tasks_among(one.referent() for one in found.items(_MAX_TASKS)))
    return []


def _next(
    pid: int, task: _Task, tasks: list[_Task], stacks: python_waits.Stacks
) -> Iterator[Awaited]:
    """What the task's innermost call of asyncio waits for."""
    own = max(index for index, scope in enumerate(task.stack) if scope.is_own)
    called = [scope for scope in task.stack[own + 1 :] if scope.is_in("/asyncio/")]
    things = [scope.receiver for scope in called if scope.receiver]
    for thing in reversed(things):
        transport = thing.attribute("_transport")
        if transport and (child := transport.attribute("_pid")):
            yield Awaited(Step.CHILD, pid=int(child.number() or 0))
            return
        fd = transport and (transport.attribute("_sock_fd") or transport.attribute("_fileno"))
        if fd and (peer := peers.behind(pid, int(fd.number() or 0))):
            yield peer
            return
    if things and any(scope.is_in("/locks.py", "/queues.py") for scope in called):
        name = python_waits.describe(things[-1], task.stack[own])
        method, elsewhere = called[-1].place.function, [t for t in tasks if t.places != task.places]
        holders = [t for t in elsewhere if python_waits.holds(t.stack, things[-1])]
        holders += (t for t in elsewhere if python_waits.can_signal(t.stack, things[-1], method))
        holder = next(iter(holders), None)
        yield Awaited(Step.SIGNAL, name, task=holder.places if holder else ())
        if holder and any(scope.is_own for scope in holder.stack):
            yield from _next(pid, holder, elsewhere, stacks)
    elif not called or called[-1].place.function == "to_thread":
        running = python_waits.running_futures(stacks)
        if len(running) == 1:
            yield Awaited(Step.FUTURE, pthread=next(iter(running)))


def _read(task: Object) -> _Task | None:
    """None unless the task is suspended on a future."""
    for offset in _COROUTINE_OFFSETS:
        with suppress(Invalid):
            if (coroutine := task.field(offset)) and coroutine.type_name == "coroutine":
                future = task.field(offset - 8)
                return _Task(with_source(_frames(coroutine)), future) if future else None
    return None


def _frames(coroutine: Object | None) -> list[python_frames.Frame]:
    frames: list[python_frames.Frame] = []
    while coroutine and len(frames) < _MAX_DEPTH and (frame := python_frames.frame_of(coroutine)):
        frames.append(frame)
        coroutine = frame.awaited()
    return frames


def _awaited_tasks(task: _Task) -> Iterator[Object]:
    """Those of a plain `await`, of `gather`, of `wait` and `wait_for`, and of a task group."""
    holders = [task.future, task.future and task.future.attribute("_children")]
    for scope in task.stack:
        if scope.is_in("/asyncio/tasks.py", "/asyncio/taskgroups.py"):
            holders += [
                *scope.locals.values(),
                scope.receiver and scope.receiver.attribute("_tasks"),
            ]
    return _tasks_among(holders)


def _tasks_among(values: Iterable[Object | None]) -> Iterator[Object]:
    for value in filter(None, values):
        yield from (one for one in (value, *value.items(_MAX_TASKS)) if one.is_a("_asyncio.Task"))
