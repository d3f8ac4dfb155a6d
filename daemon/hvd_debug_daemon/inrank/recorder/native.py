"""What the recorder needs of CPython's C API and of libc. Only ranks load this module.

It uses the core of `ctypes` alone. The package itself would double what we add to a rank's start.
"""

from __future__ import annotations

import gc
import sys
from posix import register_at_fork

from ..isolation import PrivateImports

with PrivateImports():
    import _ctypes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_METH_VARARGS_KEYWORDS = 3
_PROT_READ_WRITE, _MAP_SHARED, _MAP_FAILED = 3, 1, -1
_PR_SET_PTRACER = 0x59616D61

_C_TYPES: list[Any] = [type("c", (_ctypes._SimpleCData,), {"_type_": code}) for code in "cilzPO"]
c_char, c_int, c_long, c_char_p, c_void_p, py_object = _C_TYPES
_PROGRAM = _ctypes.dlopen(None)  # type: ignore[arg-type]


def _function(name: str, result: Any, *arguments: Any) -> Any:
    """Raises OSError if no loaded library has it."""
    fields = {"_flags_": _ctypes.FUNCFLAG_PYTHONAPI, "_restype_": result, "_argtypes_": arguments}
    return type(name, (_ctypes.CFuncPtr,), fields)(_ctypes.dlsym(_PROGRAM, name))


_keep = _function("Py_IncRef", None, c_void_p)
_set_handled = _function("PyErr_SetExcInfo", None, c_void_p, c_void_p, c_void_p)
_type_modified = _function("PyType_Modified", None, c_void_p)
_new_function = _function("PyCFunction_NewEx", py_object, c_void_p, py_object, py_object)
_mmap = _function("mmap", c_long, c_void_p, c_long, c_int, c_int, c_int, c_long)
try:  # the library of `--record-mpi`, which is preloaded if it is there at all
    is_mpi_recorded = _function("hvd_debug_records_mpi", c_int)
    _leave_to_horovod = _function("hvd_debug_leave_to_horovod", None)
except OSError:
    is_mpi_recorded = _leave_to_horovod = lambda: False


def map_file(descriptor: int, size: int) -> memoryview:
    """Maps a file for good. Python's `mmap` would keep a descriptor, which a job may reuse."""
    address = _mmap(None, size, _PROT_READ_WRITE, _MAP_SHARED, descriptor, 0)
    if address == _MAP_FAILED:
        raise OSError("cannot map the ring")
    return memoryview((c_char * size).from_address(address)).cast("B")


def allow_reads_by(reader: int) -> None:
    """Lets that process and its descendants read this one, which Yama would forbid.

    The grant survives exec but not fork, so each forked worker makes its own.
    """
    prctl = _function("prctl", c_int, c_int, *[c_long] * 4)
    prctl(_PR_SET_PTRACER, reader, 0, 0, 0)
    register_at_fork(after_in_child=lambda: prctl(_PR_SET_PTRACER, reader, 0, 0, 0))


def leave_mpi_to_horovod(_module: object) -> None:
    """Stops the library of `--record-mpi`. pmpi/session.h says why."""
    _leave_to_horovod()


def set_handled_exception(*kind_error_traceback: object) -> None:
    """Sets what `sys.exc_info()` returns."""
    for part in kind_error_traceback:
        _keep(id(part))  # PyErr_SetExcInfo steals its references
    _set_handled(*map(id, kind_error_traceback))


def set_method(cls: type, name: str, method: object) -> None:
    """`setattr` for an extension type. A subclass would show in `type(x) is` and in pickles."""
    (attributes,) = gc.get_referents(vars(cls))
    replaced = attributes.get(name)  # alive until the interpreter's caches have let go of it
    try:
        attributes[name] = method
    finally:
        _type_modified(id(cls))
    del replaced


def as_built_in(wrapper: Any) -> Any:
    """A real built-in function that calls `wrapper`, and has its name, module and signature.

    Its C code is `PyObject_Call`, which calls the function's `__self__`. That is a kind of module,
    since Python would otherwise print and pickle the function as a method.
    """
    name, signature, doc = wrapper.__name__, wrapper.__text_signature__, wrapper.__doc__ or ""
    doc = f"{name}{signature}\n--\n\n{doc}" if signature else doc
    code = _ctypes.dlsym(_PROGRAM, "PyObject_Call")
    definition = (c_char_p * 4)(name.encode(), code, _METH_VARARGS_KEYWORDS, doc.encode())
    _keep(id(definition))  # a PyMethodDef, which Python reads until the very end of its shutdown
    owner = type("module", (type(sys),), {"__call__": staticmethod(wrapper)})(wrapper.__module__)
    return _new_function(definition, owner, wrapper.__module__)
