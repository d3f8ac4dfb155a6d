"""Keeps this package's code and imports apart from the job's.

Its code gets HIDDEN_FILE as its file. That keeps it out of the job's warnings, logs and coverage,
and lets us drop its frames from stacks.

A job may have its own `json.py` or `signal.py`. A plain import could load that file in place of
the standard module, or leave the standard module in `sys.modules` for the job's import to find.
So this package imports only `os` and what is built into Python, which is also the quickest. The
few other modules that it needs are imported under `PrivateImports`.
"""

from __future__ import annotations

import _imp
import os
import sys
from _frozen_importlib import BuiltinImporter, FrozenImporter
from _frozen_importlib_external import PathFinder, SourceFileLoader
from _thread import get_ident

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# `warnings`, `logging` and torch.compile all skip frames whose file is named like importlib's.
HIDDEN_FILE = "<frozen importlib._bootstrap: hvd-debug recorder>"

_LIBRARY = os.path.dirname(os.__file__)
_FOLDERS = [_LIBRARY, *(entry for entry in sys.path if entry.endswith("lib-dynload"))]
_MODULE_CODE = sys._getframe().f_code

_standard_names: set[str] = set()  # empty outside a job
# For each thread under PrivateImports, the top-level modules to take out of `sys.modules` again.
_borrowed: dict[int, set[str]] = {}


def install() -> None:
    _hide(_MODULE_CODE)
    for folder in _FOLDERS:
        if os.access(folder, os.R_OK):
            _standard_names.update(file.partition(".")[0] for file in os.listdir(folder))
    sys.meta_path.insert(0, _Importer)


def is_importing() -> bool:
    """Whether this thread is under PrivateImports."""
    return get_ident() in _borrowed


class PrivateImports:
    """Within this context a standard name gives the standard module, and leaves no trace."""

    def __enter__(self) -> None:
        shadowed = set(filter(_is_shadowed, _standard_names.intersection(sys.modules)))
        self._shadowing = _take_out(shadowed)
        _borrowed[get_ident()] = set()

    def __exit__(self, *_: object) -> None:
        _take_out(_borrowed.pop(get_ident()))
        sys.modules.update(self._shadowing)


def _is_shadowed(name: str) -> bool:
    """The job has imported a file of its own under this standard name."""
    module = sys.modules.get(name)
    file = vars(module).get("__file__") if type(module) is type(sys) else None
    return isinstance(file, str) and not file.startswith(tuple(f"{at}/{name}" for at in _FOLDERS))


def _take_out(packages: set[str]) -> dict[str, Any]:
    names = [name for name in list(sys.modules) if name.partition(".")[0] in packages]
    return {name: sys.modules.pop(name) for name in names}


def _hide(code: Any) -> Any:
    _imp._fix_co_filename(code, HIDDEN_FILE)  # type: ignore[attr-defined]
    return code


class _Importer(SourceFileLoader):
    """Loads this package's modules, and finds the standard ones that they import."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> Any:
        if name.startswith(__name__.rpartition(".")[0]):
            spec = PathFinder.find_spec(name, path)
            if spec is not None and spec.origin and spec.origin.endswith(".py"):
                spec.loader = cls(name, spec.origin)
            return spec
        if name not in _standard_names or not is_importing():
            return None
        if BuiltinImporter.find_spec(name) or FrozenImporter.find_spec(name):
            return None  # no file can shadow it
        _borrowed[get_ident()].add(name)
        return PathFinder.find_spec(name, _FOLDERS)

    def get_code(self, fullname: str) -> Any:
        return _hide(super().get_code(fullname))
