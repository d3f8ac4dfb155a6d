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


def recognise(site: Site) -> StackCall | None:
    for frame in site.frames:
        name = frame.function
        if frame.file.endswith("/distributed_c10d.py") and (
            name in _KINDS or _COLLECTIVE.fullmatch(name)
        ):
            kind = _KINDS.get(name, COLLECTIVE)
            return StackCall(library="torch.distributed", name=name, kind=kind)
    return None
