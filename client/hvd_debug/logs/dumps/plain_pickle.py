"""Reads a pickle that holds only plain data. No opcode that imports or calls is implemented.

`pickle.Unpickler` can be kept from running code too, but a few bytes make it allocate gigabytes.
"""

from __future__ import annotations

from pickletools import genops
from typing import Any

MAX_OPCODES = 4_000_000

_VALUES = {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE"}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_TUPLE_SIZES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


def load(data: bytes) -> Any:
    """Raises ValueError, LookupError or TypeError if it is damaged or holds anything else."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}

    def take(start: int) -> list[Any]:
        items = stack[start:]
        del stack[start:]
        return items

    for count, (opcode, argument, _) in enumerate(genops(data)):
        name = opcode.name
        if count > MAX_OPCODES:
            raise ValueError(f"it has more than {MAX_OPCODES:,} opcodes")
        if name in ("BINGET", "LONG_BINGET"):
            stack.append(memo[int(argument or 0)])
        elif name in _VALUES:
            stack.append(argument)
        elif name in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name == "MARK":
            marks.append(len(stack))
        elif name in _CONSTANTS:
            stack.append(_CONSTANTS[name])
        elif name in ("EMPTY_DICT", "EMPTY_LIST"):
            stack.append({} if name == "EMPTY_DICT" else [])
        elif name in _TUPLE_SIZES or name == "TUPLE":
            # Read as a list, so that it cannot be a key: hashing nested tuples can take forever.
            stack.append(take(marks.pop() if name == "TUPLE" else len(stack) - _TUPLE_SIZES[name]))
        elif name in ("APPEND", "APPENDS"):
            items = take(-1 if name == "APPEND" else marks.pop())
            list.extend(stack[-1], items)
        elif name in ("SETITEM", "SETITEMS"):
            items = take(-2 if name == "SETITEM" else marks.pop())
            dict.update(stack[-1], zip(items[::2], items[1::2]))
        elif name not in ("PROTO", "FRAME", "STOP"):
            raise ValueError(f"it holds more than plain data ({name})")
    return stack.pop()
