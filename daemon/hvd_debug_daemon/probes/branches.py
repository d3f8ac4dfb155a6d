"""Reads the statements that decide which of a function's lines run, with the values they use."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from hvd_debug_proto.report_pb2 import Branch, Frame, Value

from . import source, syntax
from .expressions import Scope
from .memory import Invalid
from .syntax import LOOPS, Function, Loop, last_line

_MAX_BRANCHES = 48  # of a function
_MAX_VALUES = 32  # of an expression
_EXITS = {ast.Continue: "continue", ast.Break: "break", ast.Return: "return"}
_COUNTS = re.compile(r"([\w.]+\()*(t?range|enumerate|(\w+\.)?(count|steps))\(")


class Activation(NamedTuple):
    """A function with its variables: on the stack, or with only the arguments of a call."""

    frame: Frame
    function: Function
    scope: Scope

    @property
    def calls(self) -> list[ast.Call]:
        """Those on its current line."""
        return [call for call in self.function.calls if syntax.covers(call, self.frame.line)]

    def current_line(self, *, with_parameters: bool) -> Branch:
        line, names = self.frame.line, self.function.parameters if with_parameters else []
        branch = Branch(kind=Branch.CALL, site=self._site(line), first_line=line, last_line=line)
        self._add(branch, Value.OPERAND, [*map(ast.Name, names), *self.calls])
        return branch

    def branches(self) -> Iterator[Branch]:
        """Nearest to its line first."""

        def distance(branch: Branch) -> int:
            first = min(branch.site.line, branch.first_line)
            return max(first - self.frame.line, self.frame.line - branch.last_line, 0)

        nearest = sorted(self._decisions(), key=lambda pair: distance(pair[0]))
        for branch, node in nearest[:_MAX_BRANCHES]:
            # A library has hundreds, of which only those around its line are worth their bytes.
            if self.frame.own or not distance(branch):
                self._read(branch, node)
                yield branch

    def _decisions(self) -> Iterator[tuple[Branch, ast.AST]]:
        for node in self.function.nodes:
            if isinstance(node, LOOPS):
                branch = self._branch(Branch.LOOP, node, node.lineno, [])
                branch.last_line = last_line(node.body[-1])
                yield branch, node
            elif isinstance(node, ast.If):
                branch = self._branch(Branch.IF, node, node.body[0].lineno, node.body + node.orelse)
                branch.else_line = node.orelse[0].lineno if node.orelse else 0
                yield branch, node
            elif isinstance(node, ast.Try):
                # An error that is swallowed skips the rest of the `try` block.
                for handler in (h for h in node.handlers if not isinstance(h.body[-1], ast.Raise)):
                    branch = self._branch(Branch.EXCEPT, handler, node.lineno, handler.body)
                    branch.else_line = handler.lineno
                    yield branch, handler

    def _branch(
        self,
        kind: Branch.Kind.ValueType,
        node: ast.stmt | ast.ExceptHandler,
        first: int,
        block: list[ast.stmt],
    ) -> Branch:
        """If the block leaves its loop or function, the lines include those that this skips."""
        last = last_line(node)
        if exit := next((_EXITS[type(each)] for each in block if type(each) in _EXITS), ""):
            loop = self._loop_of(node.lineno)
            # Leaving a loop skips its later turns, and so the lines above too.
            first = loop.lineno + 1 if loop and exit != "continue" else first
            last = last_line(loop if loop and exit != "return" else self.function.node)
        site = self._site(node.lineno)
        return Branch(kind=kind, site=site, first_line=first, last_line=last, exit=exit)

    def _read(self, branch: Branch, node: ast.AST) -> None:
        if isinstance(node, LOOPS):
            self._add(branch, Value.COUNTER, _counters(node))
        if isinstance(node, (ast.For, ast.AsyncFor)):
            self._add(branch, Value.ITEM, _targets(node))
            tested, is_known = node.iter, self.scope.length(node.iter) is not None
        elif isinstance(node, (ast.If, ast.While)):
            branch.MergeFrom(Branch(outcome=self.scope.outcome(node.test)))
            tested, is_known = node.test, branch.HasField("outcome")
        else:
            branch.is_open = True
            return
        branch.is_open = not is_known or (isinstance(node, ast.If) and self._varies(node))
        self._add(branch, Value.OPERAND, [tested], search=self.frame.own and not is_known)

    def _add(
        self,
        branch: Branch,
        role: Value.Role.ValueType,
        nodes: Iterable[ast.expr],
        search: bool = False,
    ) -> None:
        """An expression that the branch has already keeps its first role."""
        values = (value for node in nodes for value in self.scope.values(node, search=search))
        with suppress(Invalid):
            for value in islice(values, _MAX_VALUES):
                if all(value.source != other.source for other in branch.values):
                    value.role = role
                    branch.values.append(value)

    def _varies(self, node: ast.If) -> bool:
        """Whether it tests what its loop or, outside one, its function sets."""
        used = (n for n in ast.walk(node.test) if isinstance(n, (ast.Name, ast.Attribute)))
        block = self._loop_of(node.lineno) or self.function.node
        return not _set_in(block).isdisjoint(map(ast.unparse, used))

    def _loop_of(self, line: int) -> Loop | None:
        return next(reversed(self.function.loops_around(line)), None)

    def _site(self, line: int) -> Frame:
        text = "".join(self.function.lines[line - 1 : line])[: source.MAX_LINE]
        site = Frame(line=line, context_start=line, context=[text])
        site.file, site.function, site.own = self.frame.file, self.frame.function, self.frame.own
        return site


def _targets(loop: ast.For | ast.AsyncFor) -> list[ast.expr]:
    return [each for each in ast.walk(loop.target) if isinstance(each, ast.Name)]


def _counters(loop: Loop) -> list[ast.expr]:
    """The variables that count its turns."""
    added = (each for each in loop.body if isinstance(each, ast.AugAssign))
    counters: list[ast.expr] = [n.target for n in added if ast.unparse(n).endswith(" += 1")]
    if isinstance(loop, ast.While) or not _COUNTS.match(ast.unparse(loop.iter)):
        return counters
    return _targets(loop)[:1] + counters


@lru_cache(maxsize=8)
def _set_in(block: ast.AST) -> set[str]:
    """What each turn or call sets anew, other than a counter. A module runs only once."""
    if isinstance(block, ast.Module):
        return set()
    counters = _counters(block) if isinstance(block, LOOPS) else []
    return syntax.stored(syntax.own_nodes(block)) - syntax.stored(counters)
