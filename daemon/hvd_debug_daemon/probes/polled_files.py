"""Recognises a thread that polls, and the file or file lock for which it does."""

from __future__ import annotations

import ast
import os
from collections.abc import Iterator
from contextlib import suppress

from hvd_debug_proto.report_pb2 import Step

from . import file_locks, process, syntax
from .awaited import Awaited
from .expressions import is_secret_name, path_in
from .memory import Invalid
from .python_objects import Object
from .source_frames import SourceFrame
from .syntax import Loop, name_of

_MAX_PATHS = 64
_MAX_ATTRIBUTES = 32
_NO_DATA = ("module", "type", "function")
_CLOCKS = {"time", "monotonic", "perf_counter", "Wtime", "now"}
_FILE_TESTS = {"exists", "lexists", "isfile", "isdir", "is_file", "is_dir"}
_ORDERS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)
_LEAVES = (ast.Break, ast.Return)


def polling_loops(stack: list[SourceFrame]) -> Iterator[tuple[SourceFrame, Loop]]:
    """Those from the thread's innermost frame out to the user's, or that frame's caller."""
    own = [index for index, scope in enumerate(stack) if scope.is_own]
    start = own[-1] if own else 0
    if own[1:] and start == len(stack) - 1 and not _loops(stack[start]):
        start = own[-2]  # a helper that only sleeps
    for scope in reversed(stack[start:]):
        yield from ((scope, loop) for loop in _loops(scope)[-1:] if polls(loop))


def polls(loop: Loop) -> bool:
    """False for a loop that plainly ends by itself, by a count or by the clock."""
    if not isinstance(loop, ast.While):
        return any(isinstance(node, _LEAVES) for node in syntax.own_nodes(loop))
    tests = (n for n in ast.walk(loop.test) if isinstance(n, ast.Compare))
    ordered = syntax.expressions(test for test in tests if isinstance(test.ops[0], _ORDERS))
    counts = syntax.stored(syntax.expressions(loop.body))
    return not any(name_of(node) in _CLOCKS or ast.unparse(node) in counts for node in ordered)


def position(stack: list[SourceFrame]) -> Iterator[int]:
    """Changes as the loops around a wait go on to their next items. It reads no value."""
    for scope in (scope for scope in stack if scope.is_own):
        loops = _loops(scope)
        working = loops[:-1] if loops and polls(loops[-1]) else loops
        targets = syntax.expressions(loop.target for loop in working if isinstance(loop, ast.For))
        values = (scope.frame.lookup(node.id) for node in targets if isinstance(node, ast.Name))
        yield from (value.address for value in values if value)


def awaited(pid: int, stack: list[SourceFrame]) -> Awaited | None:
    """For a thread that is in a timed sleep."""
    folder = process.link(pid, "cwd")

    def absolute(path: str) -> str:
        return os.path.normpath(os.path.join(folder, path))

    for scope, loop in polling_loops(stack):
        named = _named_paths(pid, scope, loop) if _tries_a_lock(loop) else []
        for path in map(absolute, named):
            if holder := file_locks.holder(pid, path):
                return Awaited(Step.FILE_LOCK, path, holder)
        tested = [(scope.path(node), goes) for node, goes in tested_files(loop)]
        # A loop that tries to create a lock file does not test for it.
        tested += ((name, True) for name in named if name.endswith(("lock", ".lck")))
        for path, is_to_go in ((absolute(name), goes) for name, goes in tested if name):
            is_there = os.path.lexists(f"/proc/{pid}/root{path}")
            if is_there and is_to_go and path not in process.open_files(pid).values():
                return Awaited(Step.LOCK_FILE, path, file_locks.opener(pid, path))
            if not (is_there or is_to_go):
                return Awaited(Step.MISSING_FILE, path)
    return None


def tested_files(loop: Loop) -> Iterator[tuple[ast.expr, bool]]:
    """The `path` of each `os.path.exists(path)` and the like, and whether it is to go or come."""
    for node in ast.walk(loop):
        if isinstance(node, (ast.While, ast.If)):
            leaves = isinstance(node, ast.If) and isinstance(node.body[-1], _LEAVES)
            yield from _file_tests(node.test, stays_if_true=not leaves)


def _file_tests(node: ast.AST, stays_if_true: bool) -> Iterator[tuple[ast.expr, bool]]:
    if isinstance(node, ast.Call) and name_of(node.func) in _FILE_TESTS:
        owner = node.func.value if isinstance(node.func, ast.Attribute) else None
        # A bucket or a database has an `exists(key)` too.
        if node.args and (owner is None or name_of(owner) in ("path", "osp")):
            yield node.args[0], stays_if_true
        elif owner and not node.args:
            yield owner, stays_if_true
    elif isinstance(node, ast.BoolOp):
        for operand in node.values:
            yield from _file_tests(operand, stays_if_true)
    elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        yield from _file_tests(node.operand, not stays_if_true)


def _loops(scope: SourceFrame) -> list[Loop]:
    return scope.function.loops_around(scope.place.line)


def _tries_a_lock(loop: Loop) -> bool:
    names = (name_of(node.func) for node in ast.walk(loop) if isinstance(node, ast.Call))
    creates = any(name_of(node) in ("O_EXCL", "FileExistsError") for node in ast.walk(loop))
    return creates or any("lock" in name.lower() or "acquire" in name for name in names)


def _named_paths(pid: int, scope: SourceFrame, loop: Loop) -> list[str]:
    """What the loop's expressions may mean as a file: a path, a descriptor, or what holds one."""
    nodes, files = syntax.expressions([loop]), process.open_files(pid)
    paths = [scope.path(node) for node in nodes]
    for value in dict.fromkeys(scope.objects(nodes)):
        with suppress(Invalid):
            paths += (files.get(fd, "") for fd in _descriptors(value))
            paths += (path_in(inner) or "" for inner in _attributes(value, depth=2))
    return list(dict.fromkeys(filter(None, paths)))[:_MAX_PATHS]


def _descriptors(value: Object) -> Iterator[int]:
    """Of a number, or of a file object. `FileIO` keeps its descriptor as its first field."""
    file = value.attribute("buffer") or value
    file = file.attribute("raw") or file
    if file.type_name == "_io.FileIO":
        yield file.heap.memory.unpack("16xi", file.address)[0]
    elif value.type_name == "int":
        yield int(value.number() or 0)


def _attributes(value: Object, depth: int) -> Iterator[Object]:
    if depth and not value.is_a(*_NO_DATA):
        for name, inner in list(value.attributes().items())[:_MAX_ATTRIBUTES]:
            if not is_secret_name(name):
                yield inner
                yield from _attributes(inner, depth - 1)
