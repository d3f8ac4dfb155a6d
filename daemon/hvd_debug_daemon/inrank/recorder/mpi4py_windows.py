"""mpi4py's windows and files. Each is a group of its own, in which its collectives are counted."""

from __future__ import annotations

from .layout import LOCK, NOTHING, TAG
from .mpi4py_groups import LIBRARY, Handles
from .wrapping import Call, wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

    Method = tuple[str, Callable[[Any], Any]]  # its name, and the function that makes its wrapper

# The class methods that make one, and the position of their `comm`.
CONSTRUCTORS = {
    "Win": {"Create": 4, "Allocate": 4, "Allocate_shared": 4, "Create_dynamic": 2},
    "File": {"Open": 1},
}
COLLECTIVES = {
    "Win": ("Fence",),
    "File": (
        *("Read_all", "Write_all", "Read_at_all", "Write_at_all", "Read_ordered", "Write_ordered"),
        *("Set_view", "Set_size", "Preallocate", "Sync", "Set_atomicity", "Seek_shared"),
    ),
}
DESTRUCTORS = {"Win": "Free", "File": "Close"}
LOCKS = ("Lock", "Unlock", "Flush", "Lock_all", "Unlock_all", "Flush_all")


class WindowsOrFiles(Handles):
    def __init__(self, communicators: Handles, class_name: str) -> None:
        mpi = communicators.mpi
        super().__init__(mpi, communicators.ring, getattr(mpi, class_name))
        self._communicators, self._class_name = communicators, class_name

    def methods(self) -> Iterator[Method]:
        for name in CONSTRUCTORS[self._class_name]:
            yield name, self._constructor
        for name in COLLECTIVES[self._class_name]:
            yield name, lambda original: wrap(original, self._opening(original))
        yield DESTRUCTORS[self._class_name], self._destructor
        for name in LOCKS:
            yield name, self._locking

    def _name(self, original: Any) -> str:
        return f"{self._class_name}.{original.__name__}"

    def _constructor(self, original: Any) -> Any:
        comm_at = CONSTRUCTORS[self._class_name][original.__name__]

        def before(call: Call) -> None:
            comm = call.argument(comm_at, "comm", self.mpi.COMM_SELF)
            parent = self._communicators.group_of(comm)
            call.open_collective(self.ring, LIBRARY, self._name(original), parent)

        def after(call: Call) -> None:
            parent = call.group
            self.drop(self.handle_of(call.result))
            if parent is not None and parent.id:
                self.add(call.result, (parent.id, parent.collectives), parent.members)
            call.end()

        return wrap(original, before, after)

    def _opening(self, original: Any) -> Callable[[Call], object]:
        """The step that records a collective on the window or file."""
        return lambda call: call.open_collective(
            self.ring, LIBRARY, self._name(original), self.group_of(call.argument(0, "self"))
        )

    def _destructor(self, original: Any) -> Any:
        def after(call: Call) -> None:
            for handle in [handle for handle, group in list(self.items()) if group is call.group]:
                self.drop(handle)
            call.end()

        return wrap(original, self._opening(original), after)

    def _locking(self, original: Any) -> Any:
        """A lock that is held stays posted. MPI may put off taking it until a flush or unlock."""
        verb, _, on_all = original.__name__.partition("_")

        def key_of(call: Call) -> tuple[int, int, int]:
            target = NOTHING if on_all else call.argument(1, "rank")
            target = int(target) if hasattr(target, "__index__") else NOTHING
            return LOCK, self.group_of(call.argument(0, "self")).id, target

        def before(call: Call) -> None:
            _, group, target = key = key_of(call)
            held = self.ring.posted.get(key)
            is_exclusive = self.ring.words[held + TAG] if held else False
            if verb == "Lock" and not on_all:
                exclusive = self.mpi.LOCK_EXCLUSIVE
                is_exclusive = call.argument(2, "lock_type", exclusive) == exclusive
            name = self._name(original)
            call.open(self.ring, LIBRARY, name, LOCK, group, 0, target, int(is_exclusive))

        def after(call: Call) -> None:
            if verb == "Lock":
                call.post(key_of(call))
            elif verb == "Unlock":
                self.ring.withdraw(key_of(call))
            call.end()

        return wrap(original, before, after)
