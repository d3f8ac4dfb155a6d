"""Identifies torch.distributed's process groups. Shared by the wrappers of its calls and of DDP."""

from __future__ import annotations

from . import session
from .stand_in import stand_in
from .wrapping import ignore, replace, wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .groups import Group
    from .ring import Ring
    from .wrapping import Call, Step

LIBRARY = "torch.distributed"


class ProcessGroups:
    ring: Ring

    def __init__(self, c10d: Any) -> None:
        self.c10d = c10d
        self._groups: dict[str, Group] = {}  # by torch's own name for the group
        self._worlds: dict[int, int] = {}  # how many of each size there have been

    def begin_world(self, ring: Ring) -> None:
        """Forget the groups so far: torch numbers them from 0 again after each start-up."""
        for group in self._groups.values():
            group.ring.groups.drop(group)
        self.ring, self._groups = ring, {}
        size = self.c10d.get_world_size()
        self._worlds[size] = self._worlds.get(size, 0) + 1
        self.group_of(self.c10d._get_default_group())

    def hook(
        self, owner: Any, name: str, before: Step, after: Step = ignore, as_: str = ""
    ) -> None:
        """Wraps a function or method. Its calls are recorded under its name, or `as_`."""

        def if_recording(call: Call) -> None:
            # Not in a forked child, nor while a new world is starting.
            if self.ring is session.current() and self.c10d.is_initialized():
                before(call)

        def make(original: Any) -> Any:
            is_pybind11s = isinstance(owner, type) and type(original) is type(len)
            target = _named_method(original) if is_pybind11s else original
            return stand_in(
                original, wrap(target, if_recording, after, LIBRARY, as_ or name).__call__
            )

        replace(owner, name, make)

    def group_of(self, process_group: Any) -> Group:
        name = self.c10d._pg_names.get(process_group)
        if name in self._groups:
            return self._groups[name]
        numbering = self.c10d._pg_group_ranks.get(process_group)
        if name is None or not numbering:
            return self.ring.groups.unknown
        return self.add(name, sorted(numbering, key=numbering.get))

    def add(self, name: str, members: Any) -> Group:
        origin = LIBRARY, self._worlds.get(self.c10d.get_world_size()), str(name)
        group = self.ring.groups.add(origin, list(map(int, members)), self.c10d.get_rank())
        self._groups[name] = group
        return group

    def describe_first_tensor(self, value: Any) -> tuple[str, str, str]:
        """Its dtype, device type and shape, or empty strings. Runs no `__torch_function__`."""
        torch = self.c10d.torch
        while type(value) in (list, tuple) and value:
            value = value[0]
        with torch._C.DisableTorchFunction():
            if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.is_nested:
                return "", "", ""
            return str(value.dtype)[len("torch.") :], value.device.type, str(list(value.shape))


def _named_method(original: Any) -> Any:
    """pybind11 knows a `super()` call by its frame's name and first argument."""

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return original(self, *args, **kwargs)

    if hasattr(method.__code__, "replace"):  # from Python 3.8
        method.__code__ = method.__code__.replace(co_name=original.__name__)
    return method
