"""Finds, in the user's source, the loops that do nothing but poll for a message.

A rank in `while not comm.Iprobe(): sleep(0.1)` waits. One that tests a stop flag between its steps
makes the same calls, and works. Only the code that runs between two failed polls tells them apart.
"""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Iterator, Mapping
from functools import lru_cache

_POLL = re.compile(r"(?:[Tt]est(?:all|any|some)?|[Ii]m?probe|[Gg]et_status|is_completed)")
HOROVOD_POLL = "poll"  # a process, a pipe and a socket have one too, so its import must tell
_MENTIONS_A_POLL = re.compile(rf"\.{_POLL.pattern}\b|\b{HOROVOD_POLL}\b")
# What a poll's result is compared with, and whether a failed poll gives that.
_RESULTS = {"None": True, "False": True, "MPI.UNDEFINED": True, "True": False}
_CLOCKS = {"time", "monotonic", "perf_counter", "Wtime", "now"}
_IDLE_CALLS = _CLOCKS | {"sleep", "sched_yield", "Status", "min", "max", "len", "all", "any"}
_IDLE_CALLS |= {"print", "debug", "info", "warning", "flush", "list", "sum"}


@lru_cache(maxsize=16)
def idle_lines(source: str) -> Mapping[int, str]:
    """The lines on which a thread is only polling, each with the name of the loop's poll."""
    if not _MENTIONS_A_POLL.search(source):
        return {}
    nodes = _nodes(source)
    try:
        helpers = _horovod_polls(nodes)
        helpers |= _polling_functions(nodes, helpers)
        paths = [_IdlePath(helpers).of_loop(node) for node in nodes if isinstance(node, ast.While)]
    except (ValueError, RecursionError):
        return {}
    return {line: path.poll for path in paths if path.is_idle and path.poll for line in path.lines}


@lru_cache(maxsize=16)
def loops(source: str) -> list[tuple[range, bool]]:
    """Each loop's lines, and whether it counts its turns. Inner loops come first."""
    return [
        (
            range(node.lineno, (node.end_lineno or node.lineno) + 1),
            any(isinstance(one, (ast.For, ast.AsyncFor, ast.AugAssign)) for one in ast.walk(node)),
        )
        for node in reversed(_nodes(source))
        if isinstance(node, (ast.While, ast.For, ast.AsyncFor))
    ]


def _nodes(source: str) -> list[ast.AST]:
    warnings.filterwarnings("ignore", module="<the job>")  # the parser's, as for "\d"
    try:
        return list(ast.walk(ast.parse(source, "<the job>")))
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # as for a newer Python's syntax
        return []


def _horovod_polls(nodes: list[ast.AST]) -> dict[str, str]:
    """How the file spells Horovod's poll, as in `hvd.poll`."""
    imported = {}
    for node in nodes:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported.update({one.asname or one.name: package + one.name for one in node.names})
    return {
        name if path.endswith(f".{HOROVOD_POLL}") else f"{name}.{HOROVOD_POLL}": HOROVOD_POLL
        for name, path in imported.items()
        if path.startswith("horovod.")
    }


def _polling_functions(nodes: list[ast.AST], known: Mapping[str, str]) -> dict[str, str]:
    """Functions such as `def ready(): return request.Test()`, with the name of their poll."""
    helpers = {}
    for node in nodes:
        if isinstance(node, ast.FunctionDef):
            path = _IdlePath(known)
            path.follow(node.body)
            if path.is_idle and path.poll:
                helpers[node.name] = path.poll
    return helpers


class _IdlePath:
    """Follows the statements that run while every poll fails."""

    def __init__(self, helpers: Mapping[str, str]) -> None:
        self._helpers = helpers
        self._results: set[str] = set()  # variables that hold a poll's result
        self._delays: set[str] = set()  # variables that say how long to sleep
        self.poll = ""
        self.lines: set[int] = set()
        self.is_idle = True

    def of_loop(self, loop: ast.While) -> _IdlePath:
        for call in _calls(loop):
            if _name(call) == "sleep":
                self._delays.update(_variables(call))
        self._evaluate(loop.test)
        if any(_name(call) in _CLOCKS for call in _calls(loop.test)):
            self.is_idle = False  # it ends by itself
        self.follow(loop.body)
        return self

    def follow(self, statements: list[ast.stmt]) -> bool:
        """Returns False if control leaves the block before its end."""
        for statement in statements:
            if isinstance(statement, ast.If):
                if not self._follow_if(statement):
                    return False
            elif isinstance(statement, ast.For) and any(map(self._poll_of, _calls(statement))):
                self._evaluate(statement.iter)  # one poll for each request or peer
                self.follow(statement.body)
            elif isinstance(statement, (ast.Assign, ast.AugAssign)):
                self._assign(statement)
            elif isinstance(statement, (ast.Expr, ast.Pass, ast.Continue, ast.Return)):
                self._evaluate(statement)
                if isinstance(statement, (ast.Continue, ast.Return)):
                    return False
            else:
                self.is_idle = False
        return True

    def _follow_if(self, statement: ast.If) -> bool:
        self._evaluate(statement.test)
        holds = self._when_polls_fail(statement.test)
        if holds is not None:
            return self.follow(statement.body if holds else statement.orelse)
        if not isinstance(statement.body[-1], (ast.Raise, ast.Break, ast.Return)):  # a time-out
            self.follow(statement.body)
        return self.follow(statement.orelse)

    def _when_polls_fail(self, test: ast.expr) -> bool | None:
        """The value of a condition; None if it depends on something else."""
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            value = self._when_polls_fail(test.operand)
            return None if value is None else not value
        if isinstance(test, ast.BoolOp):
            values = set(map(self._when_polls_fail, test.values))
            deciding = isinstance(test.op, ast.Or)  # one true operand decides `or`, one false `and`
            if deciding in values:
                return deciding
            return None if None in values else not deciding
        if isinstance(test, ast.Compare) and self._when_polls_fail(test.left) is not None:
            other, operator = ast.unparse(test.comparators[0]), test.ops[0]
            if isinstance(operator, (ast.Is, ast.Eq, ast.IsNot, ast.NotEq)) and other in _RESULTS:
                return _RESULTS[other] == isinstance(operator, (ast.Is, ast.Eq))
        polls = any(map(self._poll_of, _calls(test)))
        return False if polls or self._results.intersection(_variables(test)) else None

    def _assign(self, statement: ast.Assign | ast.AugAssign) -> None:
        self._evaluate(statement)
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        names = {name for target in targets for name in _variables(target)}
        calls = list(_calls(statement))
        if any(map(self._poll_of, calls)):
            self._results |= names
        elif not (names <= self._delays or {*map(_name, calls)} & {*_CLOCKS, "Status"}):
            self.is_idle = False

    def _evaluate(self, node: ast.expr | ast.stmt) -> None:
        self.lines.update(range(node.lineno, (node.end_lineno or node.lineno) + 1))
        for call in _calls(node):
            self.poll = self.poll or self._poll_of(call)
            if not self._poll_of(call) and _name(call) not in _IDLE_CALLS:
                self.is_idle = False
        if any(isinstance(one, (ast.Yield, ast.YieldFrom, ast.Await)) for one in ast.walk(node)):
            self.is_idle = False  # other code runs meanwhile

    def _poll_of(self, call: ast.Call) -> str:
        function = call.args[0] if _name(call) in ("map", "filter") and call.args else call.func
        name = getattr(function, "attr", "")
        if _POLL.fullmatch(name):
            return name
        return self._helpers.get(ast.unparse(function)) or self._helpers.get(name, "")


def _calls(node: ast.AST) -> Iterator[ast.Call]:
    return (one for one in ast.walk(node) if isinstance(one, ast.Call))


def _variables(node: ast.AST) -> Iterator[str]:
    return (one.id for one in ast.walk(node) if isinstance(one, ast.Name))


def _name(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))
