"""Records, inside a rank, what cannot be read from outside. docs/recorder.md describes it.

This package runs in the job's own Python and starts no thread. Every Python of the job loads it,
so the code for a library is loaded only just after the job has imported that library.
"""

from __future__ import annotations

import sys

from .. import isolation
from . import session
from .job_errors import leave_traceback

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# The library's module, and the function here that is given that module once it is imported.
LIBRARIES = {
    "mpi4py.MPI": "mpi4py.attach",
    "torch.distributed.distributed_c10d": "torch_distributed.attach",
    "horovod.common.basics": "native.leave_mpi_to_horovod",
    "horovod.torch": "horovod_torch.attach",
    "tensorflow.python.distribute.collective_all_reduce_strategy": "startup.attach_tensorflow",
    "jax._src.distributed": "startup.attach_jax",
}
# The modules whose very import waits for the other ranks, and what wraps their loading.
_WAIT_AT_IMPORT = {"mpi4py.MPI": "mpi4py.record_import"}

_awaited: dict[str, str] = {}
_being_found: set[str] = set()


def install(claim: Callable[..., str | None]) -> None:
    """Begin to watch for the libraries.

    `claim()` gives the rank's private folder, or None in a process that belongs to no rank.
    `claim(rank, world_size)` is called when a library's start-up reveals those numbers.
    """
    session.begin(claim, on_claimed=lambda folder: _call("ending.watch", folder))
    sys.meta_path.insert(0, _Watcher)
    for name, function in LIBRARIES.items():
        when_imported(name, function)


def when_imported(name: str, function: str) -> None:
    if name in sys.modules:
        session.guarded(_call, function, sys.modules[name])
    else:
        _awaited[name] = function


def _call(function: str, argument: object) -> Any:
    module, _, name = function.partition(".")
    return getattr(__import__(module, globals(), level=1), name)(argument)


class _Watcher:
    """An entry of `sys.meta_path` that leaves the finding and loading to the others."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _awaited or name in _being_found or isolation.is_importing():
            return None
        try:
            _being_found.add(name)  # another tool's finder may ask all the others too
            for finder in [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]:
                spec = finder.find_spec(name, path, target)
                if spec is not None:
                    session.guarded(_follow, name, spec.loader)
                    return spec
        finally:
            _being_found.discard(name)
        return None


def _follow(name: str, loader: Any) -> None:
    """Shadow the loader's methods for one import, so that its type stays what it was."""
    if isinstance(loader, type) or not hasattr(loader, "exec_module"):
        return
    if "exec_module" not in vars(loader):
        for step in ("create_module", "exec_module"):
            setattr(loader, step, _shadow(name, loader, step))


def _shadow(name: str, loader: Any, step: str) -> Callable[[Any], Any]:
    original = getattr(loader, step)

    def load(subject: Any) -> Any:
        try:
            if getattr(subject, "__spec__", subject).name != name:
                return original(subject)  # a zip file's loader serves all of its modules
            vars(loader).pop(step, None)
            wrap = _WAIT_AT_IMPORT.get(name)
            result = ((wrap and session.guarded(_call, wrap, original)) or original)(subject)
            if step == "exec_module" and name in _awaited:
                session.guarded(_call, _awaited.pop(name), subject)
            return result
        except BaseException:
            leave_traceback()
            raise

    return load
