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
    RECEIVE: re.compile(r"\.((?i:recv|sendrecv\w*|m?probe|wait(?:all|any|some)?))\("),
    SEND: re.compile(r"\.((?i:[sbr]?send))\("),
}
_POLL = re.compile(r"\bwhile\b.*\.((?i:test(?:all|any|some)?|im?probe))\(")
_IDLES = re.compile(r"\bsleep\(|^pass\b")
# Compiled functions that only share a name with mpi4py's methods.
_NAMESAKE = re.compile(
    r"\b(?:np|numpy|torch|functools|os)\.(?:\w+\.)?(?:reduce|gather|scatter|wait)"
)
# MPI polls, and never sleeps in these; a socket's recv() and send() do.
_NOT_MPI = {"recvfrom", "recvmsg", "sendto", "sendmsg", "read", "write", "wait4", "waitid"}


def recognise(site: Site) -> StackCall | None:
    if any("-packages/mpi4py/" not in f.file and "importlib" not in f.file for f in site.frames):
        return None  # a Python function of the same name, such as a queue's or a pipe's
    if poll := _POLL.search(site.above if _IDLES.search(site.source) else site.source):
        return StackCall(library="mpi4py", name=poll[1], kind=RECEIVE)
    source = _NAMESAKE.sub("", site.source)
    for kind, pattern in _KINDS.items():
        found = pattern.search(source)
        if found and (kind == STARTUP or site.system_call not in _NOT_MPI):
            name = "MPI_Init" if kind == STARTUP else found[1]
            return StackCall(library="mpi4py", name=name, kind=kind)
    return None
