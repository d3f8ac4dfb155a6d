"""Runs our code just after a module is imported, without importing that module ourselves."""

from __future__ import annotations

import sys

from . import session
from .hide_frames import conceal, leave_traceback

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from typing import Any


class Watcher:
    """An entry of `sys.meta_path` that leaves the finding and loading to the others."""

    def __init__(self) -> None:
        self.after: dict[str, Callable[[Any], None]] = {}
        self._asking: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.after or name in self._asking:
            return None
        self._asking.add(name)  # another tool's finder may ask all the others too
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._asking.discard(name)
        if spec is not None:
            session.guarded(self._follow, name, spec.loader)
        return spec

    def _follow(self, name: str, loader: Any) -> None:
        """Shadow the loader's methods for one import, so that its type stays what it was."""
        if isinstance(loader, type) or not hasattr(loader, "exec_module"):
            return
        if "exec_module" in vars(loader):
            return
        for step in ("create_module", "exec_module"):
            setattr(loader, step, self._shadow(name, loader, step))

    def _shadow(self, name: str, loader: Any, step: str) -> Callable[[Any], Any]:
        original = getattr(loader, step)

        def load(subject: Any) -> Any:
            if getattr(subject, "__spec__", subject).name != name:
                return original(subject)  # a zip file's loader serves all of its modules
            vars(loader).pop(step, None)
            recorded = session.guarded(_recorded, name, original)
            try:
                result = (recorded or original)(subject)
            except BaseException:
                leave_traceback()
                raise
            if step == "exec_module" and name in self.after:
                session.guarded(self.after.pop(name), subject)
            return result

        return load


def _recorded(name: str, load: Callable[[Any], Any]) -> Any:
    """Importing mpi4py.MPI calls MPI_Init, which waits for every rank."""
    if name != "mpi4py.MPI":
        return None
    from .mpi4py import recorded_import

    return recorded_import(load)


_watcher = Watcher()


def when_imported(name: str, action: Callable[[Any], None]) -> None:
    if name in sys.modules:
        session.guarded(action, sys.modules[name])
        return
    _watcher.after[name] = action
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)


def watch(libraries: dict[str, str]) -> None:
    for name, ours in libraries.items():
        when_imported(name, _attacher(ours))


def _attacher(ours: str) -> Callable[[Any], None]:
    def attach(module: Any) -> None:
        __import__(ours, globals(), level=1).attach(module)

    return attach


conceal(globals())
