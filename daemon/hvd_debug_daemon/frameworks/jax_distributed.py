"""jax.distributed."""

from __future__ import annotations

import re
from collections.abc import Mapping

from hvd_debug_proto.frames import function_name
from hvd_debug_proto.report_pb2 import COLLECTIVE, STARTUP, StackCall

from . import Membership, Site

LIBRARY = re.compile(r"/jaxlib/.*\.so$")
PACKAGE = "-packages/jax/"
HOW_TO_NUMBER = "Export each one's JAX_PROCESS_ID and JAX_NUM_PROCESSES"
_OWN_LOCK = re.compile(r"^with\b|\.(acquire|get|wait)\(")


def membership(variables: Mapping[str, str]) -> Membership | None:
    """Reads the variables that scripts pass to JAX, which itself reads only the address."""
    numbers = variables.get("JAX_PROCESS_ID", ""), variables.get("JAX_NUM_PROCESSES", "")
    if not all(number.isdecimal() and len(number) < 7 for number in numbers):
        return None
    rank, size = map(int, numbers)
    address = variables.get("JAX_COORDINATOR_ADDRESS")
    return Membership(rank, size, (address,) if address else ()) if rank < size else None


def recognise(site: Site) -> StackCall | None:
    if "horovod" in site.loaded:
        return None
    for frame in site.frames:
        if frame.file.endswith("/jax/_src/distributed.py"):
            name = function_name(frame)
            kind = STARTUP if name == "initialize" else COLLECTIVE
            return StackCall(library="jax", name=f"jax.distributed.{name}", kind=kind)
    if _awaits_a_program(site):
        return StackCall(library="jax", name="a JAX step", kind=COLLECTIVE, step=StackCall.IDLE)
    return None


def _awaits_a_program(site: Site) -> bool:
    """True if the thread may wait for a result. JAX runs ahead, so any use of one can wait."""
    if site.frames:
        return PACKAGE in site.frames[-1].file
    # A jitted function that has run before is called without a frame, as are an array's methods.
    is_asleep = site.system_call == "futex" and not _OWN_LOCK.search(site.source)
    return is_asleep or ".block_until_ready(" in site.source
