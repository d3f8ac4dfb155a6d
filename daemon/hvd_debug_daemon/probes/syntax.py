"""The syntax tree of one of the job's functions, and what it says around a line."""

from __future__ import annotations

import ast
import inspect
import tokenize
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Union

Loop = Union[ast.For, ast.AsyncFor, ast.While]
LOOPS = (ast.For, ast.AsyncFor, ast.While)

_NAMED = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_UNNAMED = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_UNPARSED = (SyntaxError, tokenize.TokenError, ValueError, RecursionError, MemoryError)


class Function:
    """Whatever runs in a frame of its own, so also a module, a lambda or a comprehension."""

    def __init__(self, node: ast.AST, lines: list[str]) -> None:
        self.node, self.lines = node, lines  # `lines` begin with the file's first
        self.nodes = list(own_nodes(node))
        self.calls = [each for each in self.nodes if isinstance(each, ast.Call)]
        self.loops = [each for each in self.nodes if isinstance(each, LOOPS)]

    @property
    def parameters(self) -> list[str]:
        """Those that can be given by position."""
        given = getattr(self.node, "args", None)
        return [each.arg for each in given.posonlyargs + given.args] if given else []

    def statements_around(self, line: int) -> list[ast.stmt]:
        """Outermost first."""
        return [each for each in self.nodes if isinstance(each, ast.stmt) and covers(each, line)]

    def loops_around(self, line: int) -> list[Loop]:
        return [each for each in self.loops if covers(each, line)]

    def operands(self, line: int) -> list[ast.expr]:
        """The expressions of the statement on this line, without those of its body."""
        around = [self.node, *self.statements_around(line)]
        statement = next((s for s in around[1:] if getattr(s, "lineno", 0) == line), around[-1])
        return expressions(
            p for p in ast.iter_child_nodes(statement) if not isinstance(p, ast.stmt)
        )


@lru_cache(maxsize=64)
def function_at(text: str, first_line: int, name: str) -> Function:
    """It is empty if the file no longer has it there, or is too new for our Python."""
    lines = text.split("\n")
    with suppress(*_UNPARSED), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the parser's, as for "\d"
        if name == "<module>":
            return Function(ast.parse(text), lines)
        if name.startswith("<"):
            unnamed = (each for each in ast.walk(ast.parse(text)) if isinstance(each, _UNNAMED))
            for node in (each for each in unnamed if each.lineno == first_line):
                return Function(node, lines)
        elif lines := _only_the_block(lines, first_line):
            named = (n for n in ast.walk(ast.parse("\n".join(lines))) if isinstance(n, _NAMED))
            if (definition := next(named, None)) and definition.name == name:
                return Function(definition, lines)
    return Function(ast.Module([], []), [])


def _only_the_block(lines: list[str], first_line: int) -> list[str]:
    """Blanks all but one definition, since parsing a library's whole file can take 0.1 s."""
    block = inspect.getblock([f"{line}\n" for line in lines[first_line - 1 :]])
    opening = ["if True:"] if block and block[0][0].isspace() else []
    return [""] * (first_line - 1 - len(opening)) + opening + [line[:-1] for line in block]


def own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """All below a node, but for the functions and classes that it defines."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, _NAMED):
            yield child
            yield from own_nodes(child)


def expressions(nodes: Iterable[ast.AST]) -> list[ast.expr]:
    return [inner for node in nodes for inner in ast.walk(node) if isinstance(inner, ast.expr)]


def stored(nodes: Iterable[ast.AST]) -> set[str]:
    """The variables, attributes and items among these nodes that are assigned to."""
    return {ast.unparse(n) for n in nodes if isinstance(getattr(n, "ctx", None), ast.Store)}


def name_of(node: ast.AST) -> str:
    """The last name of `a` or `a.b`; "" for anything else."""
    return node.id if isinstance(node, ast.Name) else str(getattr(node, "attr", ""))


def last_line(node: ast.AST) -> int:
    if isinstance(node, ast.Module):
        return last_line(node.body[-1])
    return int(getattr(node, "end_lineno", 0))


def covers(node: ast.stmt | ast.expr, line: int) -> bool:
    return node.lineno <= line <= last_line(node)
