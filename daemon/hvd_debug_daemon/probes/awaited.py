"""One step of a wait, as the probes find it. `collect/chains.py` takes one after another."""

from __future__ import annotations

from typing import NamedTuple

from hvd_debug_proto.report_pb2 import Step

from .python_code import RawStack


class Awaited(NamedTuple):
    """What a thread waits for, and who can end that wait. `Step` in report.proto has the kinds."""

    kind: Step.Kind.ValueType
    target: str = ""
    pid: int = 0  # the holder, if that is a process
    pthread: int = 0  # or a thread of the waiter's own process
    task: RawStack = ()  # or an asyncio task of the waiter's own thread
