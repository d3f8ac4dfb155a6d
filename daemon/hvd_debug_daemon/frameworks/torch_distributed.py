"""torch.distributed calls that block."""

from __future__ import annotations

import re

from hvd_debug_proto.report_pb2 import COLLECTIVE, RECEIVE, SEND, STARTUP, StackCall

from . import Site

LIBRARY = re.compile(r"/libtorch_(cpu|python)\.so$")
_COLLECTIVE = re.compile(
    r"all_\w+|broadcast\w*|reduce\w*|gather\w*|scatter\w*|(monitored_)?barrier|new_group"
)
_KINDS = {"init_process_group": STARTUP, "send": SEND, "recv": RECEIVE}
# DDP's collectives are native, so all that shows is a thread asleep in one of these functions.
_DDP = re.compile(
    r"/torch/(?:autograd/\w+\.py:(?P<backward>backward|_engine_run_backward)"
    r"|nn/parallel/distributed\.py:(?:_distributed_broadcast_coalesced|_pre_forward|forward)"
    r"|distributed/utils\.py:(?:_verify_param_shape_across_processes|_sync_\w+))$"
)


def recognise(site: Site) -> StackCall | None:
    for frame in site.frames:
        name = frame.function
        if frame.file.endswith("/distributed_c10d.py") and (
            name in _KINDS or _COLLECTIVE.fullmatch(name)
        ):
            kind = _KINDS.get(name, COLLECTIVE)
            return StackCall(library="torch.distributed", name=name, kind=kind)
    # On a GPU every backward pass sleeps, also in a job that communicates by other means.
    if site.system_call != "futex" or {"horovod", "mpi4py"}.intersection(site.loaded):
        return None
    if not site.frames:
        name = "wait" if re.search(r"\.wait\(\)", site.source) else ""
    elif found := _DDP.search(f"{site.frames[-1].file}:{site.frames[-1].function}"):
        name = "DDP backward" if found["backward"] else "DDP broadcast"
    else:
        name = ""
    return StackCall(library="torch.distributed", name=name, kind=COLLECTIVE) if name else None
