"""Makes a wrapper look like the function that it wraps, in signatures, types and tracebacks."""

from __future__ import annotations

import gc
import sys

from ..isolation import HIDDEN_FILE, PrivateImports
from .job_errors import interrupted_us

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# From Python 3.14, reading `__annotations__` evaluates them, which can fail.
_ANNOTATIONS = "__annotate__" if sys.version_info >= (3, 14) else "__annotations__"

_c_functions: dict[str, Any] = {}


def copy_identity(original: Any, wrapper: Any) -> Any:
    """`functools.wraps`, which also names the wrapper's frames after the original."""
    for name in ("__module__", "__name__", "__qualname__", "__doc__", _ANNOTATIONS):
        if hasattr(original, name):
            setattr(wrapper, name, getattr(original, name))
    wrapper.__wrapped__ = original
    # pybind11 tells a subclass's `super()` call from a fresh call by the name of the frame.
    if hasattr(wrapper.__code__, "replace"):
        wrapper.__code__ = wrapper.__code__.replace(co_name=wrapper.__name__)
    return wrapper


def leave_traceback() -> None:
    """Take our frames off the exception that is being handled, ahead of a bare `raise`."""
    kind, error, traceback = sys.exc_info()
    entries = []
    while traceback is not None:
        if traceback.tb_frame.f_code.co_filename != HIDDEN_FILE:
            entries.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(entries):
        entry.tb_next, traceback = traceback, entry
    if error is not None:
        BaseException.with_traceback(error, traceback)
        if sys.version_info < (3, 11):
            _replace_handled(kind, error, traceback)


def _replace_handled(*exception: object) -> None:
    """Before Python 3.11 a bare `raise` takes the traceback from the thread's own state."""
    try:
        keep, replace = _c_function("Py_IncRef", 1), _c_function("PyErr_SetExcInfo", 3)
    except Exception as problem:  # this Python may lack ctypes
        if interrupted_us(problem):
            raise
        return
    for part in exception:
        keep(*_addresses(part))  # PyErr_SetExcInfo steals its references
    replace(*_addresses(*exception))


def set_method(cls: type, name: str, method: object) -> None:
    """`setattr` for an extension type. A subclass would show in `type(x) is` and in pickles."""
    modified, address = _c_function("PyType_Modified", 1), _addresses(cls)
    (attributes,) = gc.get_referents(vars(cls))
    replaced = attributes.get(name)  # alive until the interpreter's caches have let go of it
    try:
        attributes[name] = method
    finally:
        modified(*address)
    del replaced


def _c_function(name: str, count: int) -> Any:
    if name in _c_functions:
        return _c_functions[name]
    with PrivateImports():
        import ctypes

    function = ctypes.pythonapi[name]  # indexing gives a copy, so the job's argtypes stay its own
    function.restype = None
    function.argtypes = [ctypes.c_void_p] * count
    return _c_functions.setdefault(name, function)


def _addresses(*objects: object) -> list[int]:
    return list(map(id, objects))
