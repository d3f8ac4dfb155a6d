"""Horovod for PyTorch: where each asynchronous operation was submitted.

The stack shows the site of every other call. Only the names in the `horovod.torch` package are
replaced; DistributedOptimizer imports from `mpi_ops`, so a training step pays nothing.
"""

from __future__ import annotations

from sys import _getframe

from . import session
from .layout import COLLECTIVE
from .stand_in import stand_in
from .wrapping import intercept, replace

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .ring import Ring

LIBRARY = "horovod"
OPERATIONS = (
    *("allreduce", "allgather", "broadcast", "alltoall", "reducescatter"),
    *("grouped_allreduce", "grouped_allgather", "grouped_reducescatter"),
)


def attach(hvd: Any) -> None:
    ring = session.ring()
    if ring is None:
        return
    replace(hvd, "synchronize", _completing, ring)
    for operation in OPERATIONS:
        for name in (operation + "_async", operation + "_async_"):
            replace(hvd, name, _submitting, ring, operation)


def _submitting(original: Any, ring: Ring, prefix: str) -> Any:
    operation = ring.operation(LIBRARY, prefix, COLLECTIVE)
    name_at = original.__code__.co_varnames.index("name")

    def begin(args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        return (args[name_at] if len(args) > name_at else kwargs.get("name")) or ""

    def end(name: object, handle: int) -> None:
        slot = ring.begin(operation, _getframe(2))
        ring.post((LIBRARY, handle), slot)
        ring.label(slot, f"{prefix}.{name}" if name else f"{prefix}.noname.{handle}")

    return stand_in(original, intercept(original, begin, end).__call__, "horovod.torch")


def _completing(original: Any, ring: Ring) -> Any:
    """Drops the record without counting it as progress, which is read from Horovod's queue."""
    wrapper = intercept(
        original,
        lambda args, kwargs: (LIBRARY, args[0] if args else kwargs.get("handle")),
        lambda key, _: ring.withdraw(key),
    )
    return stand_in(original, wrapper.__call__, "horovod.torch")
