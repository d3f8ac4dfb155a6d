"""Recognises, from a native stack, a call that waits for other ranks or for a GPU."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from .report_pb2 import COLLECTIVE, RECEIVE, SEND, STARTUP, CallKind, Frame

_LIBRARIES = {
    "MPI": re.compile(r"^P?(MPI_[A-Z][a-z]\w*)|^p?(mpi_[a-z]\w*?)(?:_f08(?:ts)?)?_+$"),
    "Gloo": re.compile(r"^(gloo::(?!transport)\w+|gloo::[\w:]+::wait(?:Recv|Send))"),
    "NCCL": re.compile(r"^p?(nccl(?:All|Broadcast|Reduce|Send|Recv|Group|CommInit)\w*)"),
    # A copy, a free and a launch wait for the GPU too, the last when its queue is full.
    "CUDA": re.compile(
        r"^((?:cu|cuda|hip)(?:(?:Stream|Event|Device|Ctx)Synchronize"
        r"|Memcpy|Free|MemFree|LaunchKernel|GraphLaunch))"
    ),
    # Gloo works on threads of its own, and the caller sleeps in one of these.
    "PyTorch": re.compile(
        r"^(c10d::[\w:]*(?:Work\w*::wait|wait_tensor|finalize_backward|Store::(?:get|wait)))"
    ),
}
# These MPI calls are local: no other rank can hold them up.
_LOCAL = re.compile(
    r"mpi_(wtime|pack|unpack|type_|group_|info_|op_|reduce_local|comm_(rank|size)"
    r"|file_i?(read|write)(_at)?$)"
)
_KINDS = {
    STARTUP: re.compile(r"mpi_init(_thread)?$"),
    RECEIVE: re.compile(r"mpi_(m?recv|sendrecv|i?m?probe|wait|test)"),
    SEND: re.compile(r"mpi_[bsr]?send"),
}


class NativeCall(NamedTuple):
    library: str
    name: str

    @property
    def kind(self) -> CallKind.ValueType:
        name = self.name.lower()
        return next((kind for kind, names in _KINDS.items() if names.match(name)), COLLECTIVE)


def native_call(frames: Sequence[Frame]) -> NativeCall | None:
    """Return the outermost such call. They nest: MPI_File_close calls MPI_Barrier."""
    for frame in frames:
        for library, pattern in _LIBRARIES.items():
            if not frame.own and (found := pattern.search(frame.function)):
                name = found[found.lastindex or 0]
                if library == "MPI":  # Fortran's are in lower case, and `_c` takes large counts
                    name = "MPI_" + name[4:].capitalize().removesuffix("_c")
                return None if _LOCAL.match(name.lower()) else NativeCall(library, name)
    return None
