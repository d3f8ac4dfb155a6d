"""Works out an expression of the job's source from its objects, without running any of its code.

It follows names, attributes and constant keys, and knows arithmetic, comparisons and a few
functions such as `len`. Nothing is read under the name of a secret.
"""

from __future__ import annotations

import ast
import math
import operator
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any

from hvd_debug_proto.report_pb2 import Value
from hvd_debug_proto.secrecy import Secrecy, secrecy_of

from . import arrays, source
from .memory import Invalid
from .python_objects import Object
from .syntax import name_of

_SHORT_TEXT = 48
_MAX_DEPTH, _MAX_OBJECTS = 3, 12  # of a search through an object's attributes
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
# By their last name, whether they are called as `torch.isnan(loss)` or as `loss.isnan()`.
_OF_NUMBERS: dict[str, Callable[..., Any]] = {
    **{each.__name__: each for each in (math.isnan, math.isinf, math.isfinite)},
    **{each.__name__: each for each in (abs, bool, int, float, min, max, range)},
    "item": lambda number: number,
    "any": bool,
    "all": bool,
}
_WRAPPERS = ("enumerate", "reversed", "sorted", "tqdm")  # these keep a length
_LITERALS = (ast.List, ast.Tuple)
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")  # where torch.nn.Module keeps attributes


class Unknown(Exception):
    """The expression's value cannot be had by reading."""


_FAILURES = (Unknown, Invalid, ArithmeticError, LookupError, TypeError, ValueError, RecursionError)


def is_secret_name(name: str) -> bool:
    return secrecy_of(name) is not Secrecy.ORDINARY


class Scope:
    def __init__(
        self,
        lookup: Callable[[str], Object | None],
        secrets: Collection[Object] = (),
        with_texts: bool = False,
    ) -> None:
        """`secrets` are objects that some secret's name refers to, and so are not to be read."""
        self._lookup, self._secrets, self._with_texts = lookup, secrets, with_texts

    def object(self, node: ast.expr) -> Object | None:
        with suppress(*_FAILURES):
            found = self._value(node)
            return found if isinstance(found, Object) else None
        return None

    def objects(self, nodes: Iterable[ast.expr]) -> Iterator[Object]:
        return filter(None, map(self.object, nodes))

    def path(self, node: ast.expr) -> str:
        """Empty unless the expression only joins or formats what we can read."""
        with suppress(*_FAILURES):
            return self._text(node)
        return ""

    def secrets_in(self, node: ast.expr) -> Iterator[Object]:
        """The objects that it takes from attributes and keys with secrets' names."""
        for part in ast.walk(node):
            with suppress(*_FAILURES):
                if isinstance(part, ast.Attribute) and is_secret_name(part.attr):
                    yield from filter(None, [_attribute(self._value(part.value), part.attr)])
                elif isinstance(part, ast.Subscript) and is_secret_name(ast.unparse(part.slice)):
                    owner = self.object(part.value)
                    yield from filter(None, [owner and owner.get(ast.literal_eval(part.slice))])

    def outcome(self, node: ast.expr) -> bool | None:
        with suppress(*_FAILURES):
            return self._truth(node)
        return None

    def length(self, node: ast.expr) -> int | None:
        """How many turns a loop over it makes."""
        with suppress(*_FAILURES):
            while isinstance(node, ast.Call) and name_of(node.func).endswith(_WRAPPERS):
                node = node.args[0]
            return _length(node.elts if isinstance(node, _LITERALS) else self._value(node))
        return None

    def values(self, node: ast.expr, *, search: bool = False) -> Iterator[Value]:
        """The value or length of each variable in the expression.

        With `search`, an object that has neither gives those of its attributes.
        """
        if isinstance(node, (ast.Constant, ast.Lambda, ast.JoinedStr)):
            return
        found = None
        with suppress(*_FAILURES):
            found = self._value(node)
            if isinstance(found, Object):
                read = list(self._read(ast.unparse(node), found))
                yield from read or (self._search(ast.unparse(node), found) if search else ())
                return
        parts = list(ast.iter_child_nodes(node))
        if isinstance(node, ast.Call):  # the function's name is no variable, but its owner is
            owner = [node.func.value] if isinstance(node.func, ast.Attribute) else []
            named = [each.value for each in node.keywords if not is_secret_name(each.arg or "")]
            parts = [*owner, *node.args, *named]
        elif isinstance(node, ast.Attribute) and is_secret_name(node.attr):
            return
        for part in parts:
            if isinstance(part, ast.expr):
                yield from self.values(part, search=search)
        if isinstance(found, range) and _is_computed(node):
            with suppress(OverflowError):
                yield Value(source=f"len({ast.unparse(node)})", number=str(len(found)))

    def _read(self, path: str, found: Object) -> Iterator[Value]:
        length, number = _length(found), _number(found)
        if self._with_texts and (length or 0) <= _SHORT_TEXT and (text := found.text()):
            yield Value(source=path, text=text)
        elif number is not None or found.is_none:
            shown = float(f"{number:.6g}") if isinstance(number, float) else number
            yield Value(source=path, number=repr(shown))
        elif length is not None:
            yield Value(source=f"len({path})", number=str(length))

    def _search(self, start: str, found: Object) -> Iterator[Value]:
        """Nearest first. This finds a loader's `len(loader.dataset.samples)`."""
        objects = [(start, found, 1)]
        for index, (path, owner, depth) in enumerate(objects):
            if index == _MAX_OBJECTS:
                return
            if owner.is_a("module", "type", "function", "method", *arrays.TENSOR):
                continue
            for name, value in owner.attributes().items():
                if name[:1] == "_" or not name.isidentifier() or self._is_secret(name, value):
                    continue
                if not value.is_a("str"):
                    yield from self._read(f"{path}.{name}", value)
                if value.is_a("tuple") and (first := value.items(1)) and arrays.length(first[0]):
                    yield from self._read(f"{path}.{name}[0]", first[0])  # as in a TensorDataset
                is_new = all(value != other for _, other, _ in objects)
                if depth < _MAX_DEPTH and is_new and value.attributes() and not _number(value):
                    objects.append((f"{path}.{name}", value, depth + 1))

    def _is_secret(self, name: str, value: Object) -> bool:
        return is_secret_name(name) or value in self._secrets

    def _value(self, node: ast.expr) -> Any:
        """An `Object`, or a value that we have worked out. A `range` stands for any sequence."""
        if isinstance(node, ast.Constant):
            return node.value
        if isinstance(node, ast.Name):
            return self._named(node.id, self._lookup(node.id))
        if isinstance(node, ast.Attribute):
            return self._named(node.attr, _attribute(self._value(node.value), node.attr))
        if isinstance(node, ast.Subscript):
            return self._item(self._value(node.value), node.slice)
        if isinstance(node, ast.BinOp):
            return _OPERATORS[type(node.op)](self._number(node.left), self._number(node.right))
        if isinstance(node, ast.UnaryOp) and not isinstance(node.op, ast.Not):
            return _OPERATORS[type(node.op)](self._number(node.operand))
        if isinstance(node, ast.Compare) and len(node.ops) == 1:
            return self._compare(node.left, node.ops[0], node.comparators[0])
        if isinstance(node, ast.Call) and not node.keywords:
            return self._call(node)
        raise Unknown

    def _text(self, node: ast.expr) -> str:
        with suppress(*_FAILURES):
            return str(operator.index(self._number(node)))  # before `+` is taken to join texts
        if isinstance(node, ast.JoinedStr):
            return "".join(map(self._text, node.values))
        if isinstance(node, ast.FormattedValue) and node.format_spec is None:
            return self._text(node.value)
        if isinstance(node, ast.BinOp) and isinstance(node.op, (ast.Add, ast.Div)):
            join = operator.concat if isinstance(node.op, ast.Add) else os.path.join
            return str(join(self._text(node.left), self._text(node.right)))
        if isinstance(node, ast.Call) and name_of(node.func) in ("join", "Path", "str"):
            return os.path.join(*map(self._text, node.args))
        found = self._value(node)
        text = path_in(found) if isinstance(found, Object) else found
        if not isinstance(text, str):
            raise Unknown
        return text

    def _named(self, name: str, found: Object | None) -> Object:
        if found is None or self._is_secret(name, found):
            raise Unknown
        return found

    def _item(self, owner: Any, index: ast.expr) -> Any:
        if isinstance(index, ast.Slice):
            ends = (index.lower, index.upper, index.step)
            bounds = [self._number(each) if each else None for each in ends]
            return range(_known(_length(owner)))[slice(*bounds)]
        if not isinstance(owner, Object):
            raise Unknown
        key = index.value if isinstance(index, ast.Constant) else self._number(index)
        if isinstance(key, (str, int)) and owner.is_a("dict"):
            return self._named(str(key), owner.get(key))
        if isinstance(key, int) and owner.is_a("list", "tuple"):
            position = range(_known(owner.length()))[key]
            return self._named("", owner.items(min(position + 1, 1024))[position])
        raise Unknown

    def _call(self, node: ast.Call) -> Any:
        name = name_of(node.func)
        if name == "len" and len(node.args) == 1:
            return _known(_length(self._value(node.args[0])))
        arguments = node.args or ([node.func.value] if isinstance(node.func, ast.Attribute) else [])
        return _OF_NUMBERS[name](*map(self._number, arguments))

    def _compare(self, left: ast.expr, how: ast.cmpop, right: ast.expr) -> Any:
        if isinstance(how, (ast.Is, ast.IsNot)) and ast.unparse(right) == "None":
            found = self._value(left)
            return (isinstance(found, Object) and found.is_none) == isinstance(how, ast.Is)
        return _OPERATORS[type(how)](self._number(left), self._number(right))

    def _number(self, node: ast.expr) -> Any:
        found = self._value(node)
        found = _number(found) if isinstance(found, Object) else found
        if not isinstance(found, (int, float)):
            raise Unknown
        return found

    def _truth(self, node: ast.expr) -> bool:
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return not self._truth(node.operand)
        if isinstance(node, ast.BoolOp):
            outcomes = [self.outcome(each) for each in node.values]
            decisive = isinstance(node.op, ast.Or)
            if decisive not in outcomes and None in outcomes:
                raise Unknown
            return decisive if decisive in outcomes else not decisive
        found = self._value(node)
        if not isinstance(found, Object):
            return bool(found)
        number = _number(found)
        return not found.is_none and bool(_known(found.length()) if number is None else number)


def path_in(value: Object) -> str | None:
    """The text of a str or of a `pathlib` path, which has `_parts` up to Python 3.11."""
    if not value.is_a("PurePath"):
        return value.text()
    parts = value.attribute("_raw_paths") or value.attribute("_parts")
    return os.path.join("", *(part.text() or "" for part in parts.items())) if parts else None


def _is_computed(node: ast.expr) -> bool:
    """False for `range(steps)`, of which `steps` says it better."""
    arguments = node.args if isinstance(node, ast.Call) else []
    return len(arguments) != 1 or isinstance(arguments[0], (ast.BinOp, ast.UnaryOp, ast.Subscript))


def _attribute(owner: Any, name: str) -> Object | None:
    if not isinstance(owner, Object):
        raise Unknown
    # A framework's module has thousands of names, which are slow to read, and none is the user's.
    module = owner.field(owner.heap.fields.module_name) if owner.is_a("module") else None
    if module and (module.text() or "").partition(".")[0] in source.LIBRARIES:
        raise Unknown
    tables = filter(None, map(owner.attribute, _MODULE_TABLES))
    return owner.attribute(name) or next(filter(None, (table.get(name) for table in tables)), None)


def _number(found: Object) -> int | float | None:
    number = found.number()
    return arrays.number(found) if number is None else number


def _length(found: Any) -> int | None:
    if not isinstance(found, Object):
        return len(found)
    length = found.length()
    return arrays.length(found) if length is None else length


def _known(value: int | None) -> int:
    if value is None:
        raise Unknown
    return value
