"""What the job gets in place of a wrapped function.

Calling a stand-in runs our wrapper. Every other question goes to the original, so signatures,
docstrings, `isinstance`, pickles and copies are those of a plain run. Only `type()` differs.

A `__del__` may use one after Python's shutdown has cleared our globals and the built-in names.
That is why the methods on the way to a call get what they need as default arguments.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# As in the module `types`, which a job may shadow.
FunctionType, MethodType = type(lambda: 0), type((lambda: 0).__get__(0))
_DOC: Any = property(lambda self: self._original.__doc__)  # `help` bypasses __getattribute__


def stand_in(original: Any, wrapper: Any, module: str = "") -> Any:
    """`module` is where pickle finds the stand-in, if the original's module keeps the original."""
    if hasattr(original, "__code__"):  # Python's or Cython's
        return _Function(original, wrapper, module)
    kind = _Descriptor if hasattr(type(original), "__get__") else _StandIn
    return kind(original, wrapper)


class _StandIn:
    __doc__ = _DOC
    __slots__ = ("__call__", "__weakref__", "_module", "_original")

    def __init__(
        self, original: Any, wrapper: Any, module: str = "", put: Any = object.__setattr__
    ) -> None:
        put(self, "_original", original)
        put(self, "__call__", wrapper)
        put(self, "_module", module)

    def __getattribute__(self, name: str) -> Any:
        if name in ("_original", "_module", "__call__", "__get__", "__reduce_ex__", "__deepcopy__"):
            return object.__getattribute__(self, name)
        if name == "__module__" and self._module:
            return self._module
        return getattr(self._original, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._original, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._original, name)

    def __dir__(self) -> list[str]:
        return dir(self._original)

    def __repr__(self) -> str:
        return repr(self._original)

    def __eq__(self, other: object) -> Any:
        return self._original == other

    def __hash__(self) -> int:
        return hash(self._original)

    def __reduce_ex__(self, protocol: Any, function: type = FunctionType) -> Any:
        if isinstance(self._original, function):  # pickle stores these by name
            return self.__qualname__
        return self._original.__reduce_ex__(protocol)

    def __deepcopy__(self, _memo: object = None) -> Any:
        return self

    __copy__ = __deepcopy__


# For a function, which becomes a bound method when it is looked up on an instance.
class _Function(_StandIn):
    __doc__ = _DOC
    __slots__ = ()

    def __get__(self, instance: object, _owner: object = None, bind: Any = MethodType) -> Any:
        return self if instance is None else bind(self, instance)


# For a method or class method of an extension type, as in mpi4py 3.
class _Descriptor(_StandIn):
    __doc__ = _DOC
    __slots__ = ()

    def __get__(
        self,
        instance: object,
        owner: object = None,
        tools: Any = (object.__getattribute__, MethodType, _StandIn),
    ) -> Any:
        get, bind, make = tools
        original = get(self, "_original")
        bound = original.__get__(instance, owner)
        if bound is original:
            return self
        return make(bound, bind(get(self, "__call__"), bound.__self__))
