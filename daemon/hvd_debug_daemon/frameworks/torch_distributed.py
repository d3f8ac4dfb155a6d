"""torch.distributed calls that block."""

from __future__ import annotations

import re

from hvd_debug_proto.frames import file_and_function, function_name
from hvd_debug_proto.report_pb2 import COLLECTIVE, RECEIVE, SEND, STARTUP, StackCall

from . import Site

LIBRARY = re.compile(r"/libtorch_(cpu|python)\.so$")
_COLLECTIVE = re.compile(
    r"all_\w+|broadcast\w*|reduce\w*|gather\w*|scatter\w*|(monitored_)?barrier|(new|split)_group"
)
_KINDS = {"init_process_group": STARTUP, "send": SEND, "recv": RECEIVE}
# These waits are native, so all that shows is a thread asleep in an innermost `file:function`.
_NATIVE_WAITS = {
    "DDP backward": r"/torch/autograd/\w+\.py:(backward|_engine_run_backward)$",
    "DDP broadcast": r"/torch/nn/parallel/distributed\.py:"
    r"(_distributed_broadcast_coalesced|_pre_forward|forward)$"
    r"|/torch/distributed/utils\.py:(_verify_param_shape_across_processes|_sync_\w+)$",
}
# DTensor and compiled code use functional collectives, which wait in this operator.
_WAIT_TENSOR = re.compile(r"\bwait_tensor\b")
_WAITS_ON_WORK = re.compile(r"\.wait\(\)")


def recognise(site: Site) -> StackCall | None:
    if site.polls == "is_completed":
        return StackCall(library="torch.distributed", name=site.polls, kind=COLLECTIVE)
    for frame in site.frames:
        name = function_name(frame)
        if frame.file.endswith("/distributed_c10d.py") and (
            name in _KINDS or _COLLECTIVE.fullmatch(name)
        ):
            kind = _KINDS.get(name, COLLECTIVE)
            return StackCall(library="torch.distributed", name=name, kind=kind)
    name = _native_wait(site) if site.system_call == "futex" else ""
    return StackCall(library="torch.distributed", name=name, kind=COLLECTIVE) if name else None


def _native_wait(site: Site) -> str:
    if any(map(_WAIT_TENSOR.search, [site.inner_source, *(f.function for f in site.frames)])):
        return "wait_tensor"
    place = file_and_function(site.frames[-1]) if site.frames else ""
    if "/torch/distributed/" in place and _WAITS_ON_WORK.search(site.inner_source):
        return "wait"  # as in FSDP2 and in pipelines
    # On a GPU every backward pass sleeps, also in a job that communicates by other means.
    if {"horovod", "mpi4py"}.intersection(site.loaded):
        return ""
    if not site.frames:
        return "wait" if _WAITS_ON_WORK.search(site.source) else ""
    return next((name for name, pattern in _NATIVE_WAITS.items() if re.search(pattern, place)), "")
