"""Turns the symbols of C++ and Fortran into the names that their source has."""

from __future__ import annotations

import ctypes
import re
from functools import cache
from typing import Any

# gfortran's, Intel's and flang's names for a procedure in a module.
_IN_A_MODULE = re.compile(r"__(\w+)_MOD_(\w+)|(\w+)_mp_(\w+)_|_QM([a-z\d_]+)P([a-z\d_]+)")
_FORTRAN_FILE = re.compile(r"\.f(or|\d\d)?$", re.I)
_INNERMOST_BRACKETS = re.compile(r"<[^<>()]*>|\([^<>()]*\)|\[[^][]*\]")


def demangle(symbol: str, source_file: str = "") -> str:
    """Without parameters, template arguments and the compiler's suffixes."""
    symbol = re.split(r"[@.]", symbol)[0]  # as in `read@GLIBC_2.2.5` and `solve.constprop.0`
    name = _cxx(symbol) if symbol.startswith("_Z") else symbol
    if "(" in name or "<" in name:
        count = 1
        while count:
            name, count = _INNERMOST_BRACKETS.subn("", name)
        words = [word for word in name.split() if word not in ("const", "&", "&&")]
        return words[-1].strip(":") if words else symbol  # a template's begins with its result
    if found := _IN_A_MODULE.fullmatch(symbol):
        return "::".join(filter(None, found.groups()))
    return symbol.rstrip("_") if _FORTRAN_FILE.search(source_file) else symbol


def _cxx(symbol: str) -> str:
    function = _cxa_demangle()
    return (function(symbol.encode(), None, None, None) or b"").decode() if function else ""


@cache
def _cxa_demangle() -> Any:
    """What it returns is never freed, so only a short-lived process may call it."""
    try:
        function = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    except OSError:
        return None
    function.restype = ctypes.c_char_p
    return function
