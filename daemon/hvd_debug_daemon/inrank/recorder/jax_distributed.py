"""jax.distributed: makes each process a rank, and records its start-up.

Its collectives run inside compiled programs, where no wrapper can see them.
"""

from __future__ import annotations

from .. import rendezvous
from ..isolation import PrivateImports
from .wrapping import Call, record_startup

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def attach(module: Any) -> None:
    # The public function is bound under several names; all of them end in this method.
    state = getattr(module, "State", None)
    if state is not None and hasattr(state, "initialize"):
        state.initialize = record_startup(
            state.initialize, "jax", "jax.distributed.initialize", _numbers
        )


def _numbers(call: Call) -> tuple[object, object]:
    """The rank and world size. If they are left out, a launcher has numbered the rank."""
    with PrivateImports():
        rendezvous.note(call.argument(1, "coordinator_address"))
    return call.argument(3, "process_id"), call.argument(2, "num_processes")
