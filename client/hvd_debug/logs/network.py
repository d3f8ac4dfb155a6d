"""The errors of MPI, NCCL and Gloo, and of the network beneath them."""

from __future__ import annotations

import re

from hvd_debug_proto.output_pb2 import Error, LoggedFailure

from ..diagnosis.error_kinds import DISAGREEMENTS, NETWORK, classify, peer_in
from .lines import as_rank
from .messages import LogMatch, failure, message

_PEER_GONE = (
    r"Connection (?:closed|reset) by (?:remote )?peer|[Ss]ocket (?:unexpectedly )?closed"
    r"|remote process exited|communicator was aborted|Connection was likely closed"
)
# Only these warnings count. NCCL recovers from many others, such as a missing InfiniBand library.
_NCCL_FAILS = (*DISAGREEMENTS, Error.FABRIC, Error.GPU_MEMORY, Error.GPU_FAULT)
_NCCL_CANNOT_CONNECT = (
    r"[Cc]onnect.{0,120}(?:failed|timeout|timed out|refused)|No route to host"
    r"|Network is unreachable|no socket interface found|No usable listening"
)
_NCCL_SYSTEM = r"Error while (?:creating|attaching to) shared memory|Call to ibv_\w{1,30} failed"
_BAD_ARGUMENT = r"MPI_ERR_(?:RANK|COUNT|TYPE|TAG|COMM|ARG|BUFFER|ROOT|OP|REQUEST)\b|^Invalid \w"

mpi_not_running = failure(
    LoggedFailure.RAISED,
    ["function was called"],
    r"The MPI_\w{1,40}\(\) function was called (?:before MPI_INIT|after MPI_FINALIZE)",
    says="an MPI error: {opening}",
)
mpi_cannot_connect = failure(
    LoggedFailure.NETWORK,
    ["connect() to", "TCP connect", "unable to reach"],
    r"connect\(\) to [\w.:]{1,60} failed: [A-Z][a-z ]{1,40}"
    r"|Open MPI failed to TCP connect to a peer MPI process"
    r"|At least one pair of MPI processes are unable to reach each other",
)
mpi_wrong_interface = failure(
    LoggedFailure.NETWORK_WARNING,
    ["Match incoming", "TCP connect", "unexpected process id"],
    r"Match incoming connection from .{1,100}? known IP \S{1,60} failed"
    r"|Open MPI (?:detected an inbound MPI TCP connection request|accepted a TCP connection from)"
    r"|received unexpected process identifier",
)


@message(
    ["An error occurred in MPI", "Fatal error in"],
    r"An error occurred in MPI_\w{1,40}|Fatal error in (?:P?MPI|internal)_\w{1,40}.{0,200}",
    r"reported by process \[\d{1,20},(?P<rank>\d{1,15})\]",
    more_lines=12,
    until="MPI_ERRORS_ARE_FATAL",
)
def mpi_error(match: LogMatch) -> None:
    """Unless a line of it says otherwise, the call has lost its peer, and the rank is a victim."""
    journal, call = match.journal, match.opening[0].partition(":")[0]
    for row in match.text.split("\n"):
        reason = row.rpartition("*** ")[2].removeprefix(call).lstrip(": ")
        if classify(reason) in (*DISAGREEMENTS, *NETWORK):
            journal.error(match.line, f"{call}: {reason}")
            return
        if re.search(_BAD_ARGUMENT, reason):
            in_world = re.search(r"\(rank (\d{1,15}) in comm 0\)", match.before)
            rank = as_rank(in_world[1] if in_world else match.fields["rank"])
            ranks = None if rank is None else [rank]
            match.fail(LoggedFailure.RAISED, f"{call}: {reason}", ranks=ranks)
            return
    match.fail(LoggedFailure.NOTICED)


@message(
    ["by peer", "remote peer", "remote process", "ocket closed", "was aborted", "likely closed"],
    _PEER_GONE,
)
def peer_gone(match: LogMatch) -> None:
    """Counts only from a communication library, and not once the work is done and ranks leave."""
    journal = match.journal
    if re.search(r"(?i)gloo|nccl|c10d|btl|mpi", match.before) and not journal.progress.is_finished:
        peer = peer_in(match.before + match.text[:200])
        match.fail(LoggedFailure.NOTICED, match.opening[0] + (f", remote: {peer}" if peer else ""))


@message(["NCCL WARN"], "NCCL WARN ")
def nccl_warning(match: LogMatch) -> None:
    journal, text = match.journal, match.text[:400]
    if classify(text) in _NCCL_FAILS or "Duplicate GPU detected" in text:
        journal.error(match.line, text)
    elif re.search(_NCCL_SYSTEM, text):
        match.fail(LoggedFailure.NETWORK, text, error_kind=Error.NCCL_SYSTEM)
    elif re.search(r"Got async (?:error )?event ?: (?:port|local catastrophic) error", text):
        match.fail(LoggedFailure.NETWORK_WARNING, text)
    elif re.search(_NCCL_CANNOT_CONNECT, text) and not re.search(_PEER_GONE, text):
        kind = LoggedFailure.NETWORK_WARNING if "retrying" in text else LoggedFailure.NETWORK
        match.fail(kind, text)


@message(
    ["retry count", "RETRY EXCEEDED", "UCX  ERROR", "OFI poll", "Got completion"],
    r"(?:Transport|RNR|Receive-no-ready) retry count exceeded on|UCX  ERROR "
    r"|OFI poll failed|RETRY EXCEEDED ERROR|(?<![:N] )NET/IB ?: Got completion",
)
def fabric_error(match: LogMatch) -> None:
    """From UCX, libfabric, Open MPI's InfiniBand transport, or the end of a PyTorch exception."""
    if classify(match.text[:400]) == Error.FABRIC:
        match.journal.error(match.line, match.text[:400])


@message(
    ["unhandled ", "internal error", "connectFullMesh", "Connect timeout"],
    r"(?:nccl\w{1,30} failed: |NCCL error.{0,200}?)"
    r"(?:unhandled (?:system|cuda) error|internal error)"
    r"|Gloo connectFullMesh failed|Connect timeout \[[\w.:%]{1,60}\]",
)
def library_error(match: LogMatch) -> None:
    match.journal.error(match.line, match.text[:600])
