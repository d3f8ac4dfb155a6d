"""mpi4py calls. They are compiled and have no frame, so the user's source line must tell."""

from __future__ import annotations

import re

from hvd_debug_proto.report_pb2 import COLLECTIVE, RECEIVE, SEND, STARTUP, StackCall

from . import Site

LIBRARY = re.compile(r"/mpi4py/MPI[^/]*\.so$")
_KINDS = {
    STARTUP: re.compile(r"\b(?:import|MPI\.)\s*(MPI|Init|Init_thread)\b"),
    COLLECTIVE: re.compile(
        r"\.((?i:(?:all)?(?:reduce|gatherv?)|barrier|bcast|scatterv?|alltoall[vw]?|(?:ex)?scan)"
        r"|Reduce_scatter\w*|Split\w*|Dup|Clone|Create\w*|Finalize)\("
    ),
    RECEIVE: re.compile(r"\.((?i:recv|sendrecv\w*|m?probe|wait(?:all|any|some))|Wait)\("),
    SEND: re.compile(r"\.((?i:[sbr]?send))\("),
}


def recognise(site: Site) -> StackCall | None:
    if any("/mpi4py/" not in f.file and "importlib" not in f.file for f in site.frames):
        return None  # a Python function of the same name, such as a queue's or a pipe's
    for kind, pattern in _KINDS.items():
        if found := pattern.search(site.source):
            name = "MPI_Init" if kind == STARTUP else found[1]
            return StackCall(library="mpi4py", name=name, kind=kind)
    return None
