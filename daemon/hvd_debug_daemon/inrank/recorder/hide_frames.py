"""Keeps the recorder out of the job's sight: its tracebacks, warnings, signatures and types."""

from __future__ import annotations

import _imp
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# `warnings`, `logging` and torch.compile all pass over frames whose file is named like importlib's.
FILE = "<frozen importlib._bootstrap: hvd-debug recorder>"


def conceal(namespace: dict[str, Any]) -> None:
    """Give FILE as the file of the functions and classes that a module defines."""
    for value in list(namespace.values()):
        if getattr(value, "__module__", None) == namespace["__name__"]:
            for member in vars(value).values() if isinstance(value, type) else [value]:
                if hasattr(member, "__code__"):
                    _imp._fix_co_filename(member.__code__, FILE)  # type: ignore[attr-defined]


def dress_as(original: Any, wrapper: Any) -> Any:
    """`functools.wraps`, which also names the wrapper's frames after the original."""
    for name in ("__module__", "__name__", "__qualname__", "__doc__", "__annotations__"):
        if hasattr(original, name):
            setattr(wrapper, name, getattr(original, name))
    wrapper.__wrapped__ = original
    # pybind11 tells a subclass's `super()` call from a fresh call by the name of the frame.
    if hasattr(wrapper.__code__, "replace"):
        wrapper.__code__ = wrapper.__code__.replace(co_name=wrapper.__name__)
    return wrapper


def leave_traceback() -> None:
    """Take the caller's frame off the exception that it handles, ahead of a bare `raise`."""
    kind, error, traceback = sys.exc_info()
    if error is None or traceback is None:
        return
    rest = traceback.tb_next
    BaseException.with_traceback(error, rest)
    if sys.version_info < (3, 11):
        _replace_handled(kind, error, rest)


def _replace_handled(*exception: object) -> None:
    """Before Python 3.11 a bare `raise` takes the traceback from the thread's own state."""
    try:
        keep, replace = _c_function("Py_IncRef", 1), _c_function("PyErr_SetExcInfo", 3)
    except (ImportError, AttributeError):
        return
    for part in exception:
        keep(part)  # PyErr_SetExcInfo steals its references
    replace(*exception)


def set_method(cls: type, name: str, method: object) -> None:
    """`setattr` for an extension type. A subclass would show in `type(x) is` and in pickles."""
    import gc

    modified = _c_function("PyType_Modified", 1)
    (attributes,) = gc.get_referents(vars(cls))
    replaced = attributes.get(name)  # alive until the interpreter's caches have let go of it
    attributes[name] = method
    modified(cls)
    del replaced


def _c_function(name: str, count: int) -> Any:
    import ctypes

    function = ctypes.pythonapi[name]  # indexing gives a copy, so the job's argtypes stay its own
    function.restype = None
    function.argtypes = [ctypes.c_void_p] * count
    return lambda *objects: function(*map(id, objects))


conceal(globals())
