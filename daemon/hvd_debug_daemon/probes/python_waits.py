"""Finds the thread that can end a wait for a Python lock, import, future, queue or thread.

Where the object does not name that thread, the other threads' frames do: one is inside a `with`
of the same lock, runs the same future's work, or calls a method of the same queue.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping

from hvd_debug_proto.report_pb2 import Step

from .awaited import Awaited
from .python_objects import Object
from .source_frames import SourceFrame

Stacks = Mapping[int, list[SourceFrame]]  # by pthread

_LOCKS = ("_thread.lock", "_thread.RLock")
_PRIMITIVES = ("/threading.py", "/queue.py")
# These only look at a queue or event, so a thread that calls them ends nobody's wait.
_LOOKS = {"wait", "wait_for", "is_set", "empty", "full", "qsize", "locked", "join"}
_RLOCK_WORDS = "16x3Q"  # the owner is among these in every version


def awaited(pthread: int, stacks: Stacks) -> Awaited | None:
    """What this thread waits for. It must be asleep, and not in a call on a file or socket."""
    stack = stacks[pthread]
    others = {other: its for other, its in stacks.items() if other != pthread}
    depth = len(stack)
    while depth and (up := stack[depth - 1]).is_in(*_PRIMITIVES) and up.place.function != "run":
        depth -= 1
    caller = stack[depth - 1] if depth else None
    if caller and caller.is_in("importlib._bootstrap") and (lock := caller.receiver):
        name, owner = lock.attribute("name"), _number(lock, "owner")
        return Awaited(Step.IMPORT, name.text() or "", pthread=owner) if name and owner else None
    if caller and caller.is_in("/concurrent/futures/_base.py"):
        return _future(caller, others)
    if depth == len(stack) or stack[-1].place.function == "__enter__":
        return _lock(stack[-1], pthread, stacks)
    entry = stack[depth]
    if entry.place.function == "_shutdown":
        return _last_thread(entry, others)
    if (primitive := entry.receiver) is None:
        return None
    if primitive.is_a("Thread"):
        return Awaited(Step.THREAD, pthread=_number(primitive, "_ident"))
    user = _user(primitive, entry.place.function, others)
    return Awaited(Step.SIGNAL, describe(primitive, caller), pthread=user)


def describe(thing: Object, scope: SourceFrame | None) -> str:
    """Its type, and what the line calls it: "Queue self.jobs"."""
    nodes = scope.function.operands(scope.place.line) if scope and scope.is_own else []
    names = [ast.unparse(node) for node in nodes if scope and scope.object(node) == thing]
    kind = thing.type_name.rpartition(".")[2]
    return " ".join([kind, *(name for name in names[:1] if "[" not in name)])


def holds(stack: list[SourceFrame], lock: Object) -> bool:
    """Whether a frame has taken the lock, or an object that wraps it, such as a condition."""
    # A condition gives up its lock while it waits.
    given_up = [s.receiver for s in stack if s.place.function == "wait" and not s.is_own]
    if any(one and lock in one.attributes().values() for one in given_up):
        return False
    held = (value for scope in stack for value in scope.objects(_taken(scope)))
    return any(value == lock or _wrapped_locks(value) == [lock] for value in held)


def _taken(scope: SourceFrame) -> Iterator[ast.expr]:
    """What an enclosing `with` has entered, or an earlier line acquired and not released."""
    line = scope.place.line
    for node in scope.function.statements_around(line)[:-1]:
        if isinstance(node, (ast.With, ast.AsyncWith)) and node.lineno < line:
            yield from (item.context_expr for item in node.items)
    methods = [m for m in _methods(scope) if m.lineno < line and m.attr in ("acquire", "release")]
    last = {ast.dump(method.value): method for method in sorted(methods, key=lambda m: m.lineno)}
    yield from (method.value for method in last.values() if method.attr == "acquire")


def _methods(scope: SourceFrame) -> list[ast.Attribute]:
    """The `x.method` of each call in its function."""
    return [call.func for call in scope.function.calls if isinstance(call.func, ast.Attribute)]


def _wrapped_locks(value: Object) -> list[Object]:
    return [inner for inner in value.attributes().values() if inner.type_name in _LOCKS]


def _lock(scope: SourceFrame, pthread: int, stacks: Stacks) -> Awaited | None:
    """The lock, or the queue that is written in C, that the innermost line names."""
    found = None
    for value in scope.objects(scope.function.operands(scope.place.line)):
        if value.type_name == "_queue.SimpleQueue":
            others = {other: its for other, its in stacks.items() if other != pthread}
            user = _user(value, "get", others)
            return Awaited(Step.SIGNAL, describe(value, scope), pthread=user)
        if value.type_name in _LOCKS:
            holders = list(_holders(value, stacks))
            if holders == [pthread] and value.type_name == "_thread.RLock":
                continue
            holder = holders[0] if len(holders) == 1 else 0
            if not (found and found.pthread):
                found = Awaited(Step.LOCK, describe(value, scope), pthread=holder)
    return found


def _holders(lock: Object, stacks: Stacks) -> Iterator[int]:
    if lock.type_name == "_thread.RLock":
        return filter(stacks.__contains__, lock.heap.memory.unpack(_RLOCK_WORDS, lock.address))
    return (pthread for pthread, stack in stacks.items() if holds(stack, lock))


def _future(waiter: SourceFrame, others: Stacks) -> Awaited:
    """The thread that runs one of the futures or, if none has begun, one that is in the way."""
    several = waiter.locals.get("fs")
    futures = several.items() if several else [waiter.receiver]
    running = running_futures(others)
    exact = [pthread for pthread, future in running.items() if future in futures]
    states = {state.text() for one in futures if one and (state := one.attribute("_state"))}
    # `run_coroutine_threadsafe` gives a future that is pending until the loop has finished it.
    loops = [p for p, stack in others.items() if any(s.is_in("/asyncio/base_") for s in stack)]
    in_the_way = [] if "RUNNING" in states else [*running, *loops]
    return Awaited(Step.FUTURE, pthread=next(iter(exact or in_the_way), 0))


def running_futures(stacks: Stacks) -> dict[int, Object]:
    """The future on which each busy thread of a ThreadPoolExecutor works."""
    return {
        pthread: future
        for pthread, stack in stacks.items()
        for scope in stack
        if scope.is_in("/concurrent/futures/thread.py") and scope.receiver
        if (future := scope.receiver.attribute("future"))
    }


def _last_thread(shutdown: SourceFrame, others: Stacks) -> Awaited | None:
    """A thread that is no daemon, and so keeps Python from exiting."""
    active = shutdown.frame.lookup("_active")
    for _, thread in active.pairs() if active else []:
        if (pthread := _number(thread, "_ident")) in others and not _number(thread, "_daemonic"):
            return Awaited(Step.THREAD, pthread=pthread)
    return None


def _user(primitive: Object, method: str, others: Stacks) -> int:
    return next((one for one, stack in others.items() if can_signal(stack, primitive, method)), 0)


def can_signal(stack: list[SourceFrame], primitive: Object, method: str) -> bool:
    """Whether its code can end a wait in this method of a queue, event or the like."""
    for scope in stack:
        if scope.is_own:
            calls = (one for one in _methods(scope) if one.attr not in {method, *_LOOKS})
            if primitive in scope.objects(call.value for call in calls):
                return True
        elif not scope.is_in(*_PRIMITIVES, "/asyncio/") and primitive in scope.locals.values():
            return True
    return False


def _number(owner: Object, name: str) -> int:
    value = owner.attribute(name)
    return int(value.number() or 0) if value else 0
