"""Reads what decides a thread's way: its branches, their values, and the error that it handles.

A rank knows only its own line, so it reads every branch near that line. The diagnosis then picks
those that lead to any side's.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import islice

from hvd_debug_proto.report_pb2 import Ending, ThreadValues
from hvd_debug_proto.service_pb2 import BRANCHES, NUMBERS, TEXTS, Depth

from ..probes import cpython, process, python_frames, source, syntax, threads
from ..probes.branches import Activation
from ..probes.expressions import Scope, is_secret_name
from ..probes.memory import Invalid
from ..probes.python_objects import Object
from .children import Child

DEPTHS = (BRANCHES, NUMBERS, TEXTS)

_MAX_CHILDREN = 8
_MAX_THREADS = 4  # of a process
_MAX_FRAMES = 16  # of a thread
_MAX_CALLEES, _MAX_CALLS = 12, 40  # of a thread, and those of a function that are tried
_MAX_MESSAGE = 400
_SHARED_NUMBERS = range(-5, 257)  # CPython has one object for each of these
_PLAIN = ("str", "bytes", "int", "float")


def read(
    pid: int, samples: Sequence[threads.Sample], children: Sequence[Child], depth: Depth.ValueType
) -> list[ThreadValues]:
    """For the threads that run the user's code. What cannot be read is left out."""
    busy = [child for child in children if child.runs_own_code]
    found = []
    for owner, its in [(pid, samples), *((c.process.pid, c.threads) for c in busy[:_MAX_CHILDREN])]:
        for sample in [one for one in its if any(f.own for f in one.frames)][:_MAX_THREADS]:
            with suppress(Invalid, OSError), python_frames.attach(owner) as python:
                for thread in (one for one in python.threads() if one.pthread == sample.pthread):
                    found.append(_Reader(owner, depth).read(thread, sample.tid))
    return found


class _Reader:
    def __init__(self, pid: int, depth: Depth.ValueType) -> None:
        self._pid, self._depth, self._folder = pid, depth, process.link(pid, "cwd")
        self._text = cache(partial(source.text, pid))
        self._secrets: set[Object] = set()

    def read(self, thread: python_frames.Thread, tid: int) -> ThreadValues:
        live = thread.frames()
        stack = source.frames([each.place for each in live], self._folder, is_main=tid == self._pid)
        # Keras and other trainers hold the training loop, so their frames count too.
        wanted = [
            (frame, its)
            for frame, its in zip(reversed(stack), reversed(live))
            if frame.own or "/keras/" in frame.file or not source.is_of_a_framework(frame.file)
        ]
        running = []
        for frame, its in sorted(wanted, key=lambda pair: not pair[0].own)[:_MAX_FRAMES]:
            named = [*its.locals().items(), *its.globals().items()]
            self._note_secrets(value for name, value in named if is_secret_name(name))
            function = syntax.function_at(self._text(frame.file), its.start.line, frame.function)
            # A comprehension or a lambda has no statements, and its line is in its caller too.
            if function.nodes and not isinstance(function.node, ast.expr):
                running.append(Activation(frame, function, self._scope(cache(its.lookup))))
        for one in running:
            self._note_secrets(found for call in one.calls for found in one.scope.secrets_in(call))
        own = [one for one in running if one.frame.own]
        branches = [one.current_line(with_parameters=one is own[0]) for one in own]
        for one in [*running, *islice(self._callees(own), _MAX_CALLEES)]:
            branches += one.branches()
        return ThreadValues(tid=tid, handled=self._handled(thread), branches=branches)

    def _note_secrets(self, values: Iterable[Object]) -> None:
        """Remembers what secrets' names refer to, since a call passes it on under another name."""
        for value in values:
            with suppress(Invalid):
                if value.is_a(*_PLAIN) and value.number() not in _SHARED_NUMBERS:
                    self._secrets.add(value)

    def _scope(self, lookup: Callable[[str], Object | None]) -> Scope:
        if self._depth == BRANCHES:
            return Scope(lambda _: None)
        return Scope(lookup, self._secrets, with_texts=self._depth == TEXTS)

    def _callees(self, running: list[Activation]) -> Iterator[Activation]:
        """The user's functions that these call. The rank may have just left one of them."""
        callers = list(running)
        for caller in callers:  # which grows
            calls = sorted(caller.function.calls, key=lambda c: abs(c.lineno - caller.frame.line))
            for call in calls[:_MAX_CALLS]:
                with suppress(Invalid):
                    callee = self._callee(caller.scope, call)
                    if callee and all(callee.function is not one.function for one in callers):
                        callers.append(callee)
                        yield callee

    def _callee(self, scope: Scope, call: ast.Call) -> Activation | None:
        """Its locals are gone, but its arguments, its `self` and its globals are still there."""
        target = scope.object(call.func)
        target = target and (target.attributes().get("__wrapped__") or target)
        if not target or not (start := python_frames.start_of(target)):
            return None
        (frame,) = source.frames([start], self._folder, is_main=False)
        if not frame.own or any(isinstance(each, ast.Starred) for each in call.args):
            return None
        function = syntax.function_at(self._text(frame.file), start.line, start.function)
        given = call.args
        if isinstance(call.func, ast.Attribute) and function.parameters[:1] == ["self"]:
            given = [call.func.value, *given]
        arguments = dict(zip(function.parameters, given))
        arguments.update({each.arg: each.value for each in call.keywords if each.arg})
        assigned, module = syntax.stored(function.nodes), target.attribute("__globals__")

        def lookup(name: str) -> Object | None:
            if name in assigned:
                return None
            if name in arguments:
                return scope.object(arguments[name])
            return None if name in function.parameters else module and module.get(name)

        return Activation(frame, function, self._scope(lookup))

    def _handled(self, thread: python_frames.Thread) -> Ending | None:
        """Leaves out an error that never touched the user's code: libraries handle many."""
        with suppress(Invalid):
            if error := thread.exception():
                places = [place for _, place in python_frames.traceback_of(error)]
                frames = source.frames(places, self._folder, is_main=False)
                if own := [frame for frame in frames if frame.own][-_MAX_FRAMES:]:
                    threads.add_source(self._pid, own)
                    message = "" if self._depth == BRANCHES else _message(error)
                    return Ending(exception=error.type_name, message=message, frames=own)
        return None


def _message(error: Object) -> str:
    """Its arguments, as far as they are strings. We cannot call its `__str__`."""
    arguments = error.field(cpython.EXCEPTION_ARGS)
    texts = [each.text(_MAX_MESSAGE) for each in arguments.items(3)] if arguments else []
    return " ".join(filter(None, texts))[:_MAX_MESSAGE]
