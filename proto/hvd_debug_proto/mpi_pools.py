"""Recognises the threads of a pool of mpi4py.futures, for the sidecar and the diagnosis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from .frames import function_name
from .report_pb2 import Frame

_FILES = ("/mpi4py/futures/_core.py", "/mpi4py/futures/_lib.py")  # of mpi4py 4, and of 3


def pool_role(frames: Sequence[Frame]) -> Literal["master", "idle", "busy", ""]:
    """The master's thread that hands out tasks, or a worker between tasks or in one."""
    functions = {function_name(frame) for frame in frames if frame.file.endswith(_FILES)}
    if "client_exec" in functions:
        return "master"
    if "server_exec" in functions:
        return "busy" if "call" in functions else "idle"
    return ""
