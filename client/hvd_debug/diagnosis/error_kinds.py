"""Classifies an error by its text: is it the rank's own, or the effect of another rank's?

This is the only place that does so, for a live rank's exception and for a line of output alike.
Most patterns are compiled at their first use, since most hangs have no error.
"""

from __future__ import annotations

import re
from collections.abc import Collection

from hvd_debug_proto.frames import below_own_code
from hvd_debug_proto.output_pb2 import Error
from hvd_debug_proto.report_pb2 import RankReport

VICTIMS = (Error.TIMED_OUT, Error.PEER_LOST)
DISAGREEMENTS = (Error.ARGUMENTS_DIFFER, Error.DEVICES_DIFFER, Error.OPERATIONS_DIFFER)
NETWORK = (Error.CANNOT_CONNECT, Error.FABRIC, Error.NCCL_SYSTEM)

# Wordings that leave no doubt, wherever they were raised. The first row that matches decides.
_WORDINGS = {
    Error.LAUNCHER: (
        r"ChildFailedError|Process(?:Exited|Raised)Exception|Horovod detected that"
        r"|mpirun failed with|WorkerGroupError|TrainingFailedError|EngineDeadError"
        r"|Engine core initialization failed"
        r"|CalledProcessError: Command .{0,300}(?:local_rank|mpirun|horovodrun|torchrun|deepspeed)"
    ),
    Error.INTERRUPTED: r"^[\w.]*(?:KeyboardInterrupt|SignalException)\b",
    Error.HOST_MEMORY: (
        r"^[\w.]*(?<!OutOf)MemoryError\b|std::bad_alloc|DefaultCPUAllocator|Cannot allocate memory$"
        r"|node running low on memory"
    ),
    Error.GPU_MEMORY: (
        r"[Oo]ut ?[Oo]f ?[Mm]emory|OOM when allocating|ResourceExhaustedError|RESOURCE_EXHAUSTED"
        r"|CUDA_ERROR_OUT_OF_MEMORY|Failed to CUDA (?:calloc|malloc)|STATUS_ALLOC_FAILED"
    ),
    Error.GPU_FAULT: (
        r"ECC error|ECC_UNCORRECTABLE|uncorrectable NVLink error|fallen off the bus|GPU is lost"
        r"|NVRM: Xid|peer GPU memory over nvlink"
    ),
    # A faulty kernel or a bad argument, even if a collective is the first call to report it.
    Error.OWN: (
        r"^(?:Key|Type|Attribute|Name|Index|Import|ModuleNotFound)Error\b|DataLoader (?:timed|work)"
        r"|(?:CUDA|HIP) error: |Cuda failure|Duplicate GPU detected|[Aa]ddress already in use"
    ),
    Error.OPERATIONS_DIFFER: r"Mismatched (?:operations: One rank|collective detected)",
    Error.DEVICES_DIFFER: r"Mismatched [\w /]{0,40}device[\w /]{0,20}: One rank",
    Error.ARGUMENTS_DIFFER: (
        r"Mismatched [\w /]{1,50}: One rank|mismatch between collectives|collective mismatch error"
        r"|[Mm]essage truncated|Truncation error|MPI_ERR_TRUNCATE"
        r"|op\.preamble\.length <= op\.nbytes"
        r"|Received data size doesn't match expected size|has inconsistent [1-9]\d{0,5} params"
    ),
    Error.FABRIC: (
        r"Got (?:completion|CQE) .{0,200}(?:error|status=)"
        r"|(?:[Tt]ransport|RNR|Receive-no-ready) retry count"
        r"|RETRY EXCEEDED ERROR|async fatal event|Request \S+ completed with error"
        r"|OFI [\w ]{1,40} failed|UCX  ERROR .*(?:timeout|unreachable|no active)"
    ),
    Error.CANNOT_CONNECT: (
        r"^(?:RuntimeError: )?HTTP request failed\.$|RendezvousConnectionError"
        r"|client socket has failed to connect|Connect timeout \["
    ),
    Error.TIMED_OUT: (
        r"Watchdog caught collective operation timeout|(?:pass|reached|in) monitoredBarrier"
        r"|Timed out waiting \d+ms for (?:send|recv)|Socket Timeout|[Ww]ait timeout (?:after|for)"
        r"|store.based barrier|waiting for clients|RendezvousTimeoutError|Barrier timed out"
        r"|Collective has timed out|Termination timeout for `|(?:Read|Write) timeout \["
        r"|RPC call to \w+ timed out"
        # DDP reads the other ranks' counts from a buffer that an aborted collective never filled.
        r"|has inconsistent (?:0|-\d+|\d{7,}) params"
    ),
    Error.PEER_LOST: (
        r"Horovod has been shut down|Connection closed by (?:remote )?peer|remote process exited"
        r"|communicator was aborted|Collective ops is aborted|RayActorError|ActorDiedError"
        r"|RendezvousClosedError|stopped sending heartbeats|heartbeat timeout"
        r"|\b(?:UnavailableError|UNAVAILABLE):(?!.*(?:HTTP|://))"
    ),
}
TIME_OUT = re.compile(
    r"(?i)\btime[ds] out|(?<!connect )(?<!_)time-?out(?:error|exception)?(?![=\w])"
    r"|deadline.?exceeded"
)
PEER = re.compile(r"(?i)(?<![\w./'-])(?:peer|remote)s?(?![\w/'-]|\.\w)")
# What a rank waits for on its own. A time-out there is the rank's own error.
OUTSIDE_THE_JOB = re.compile(
    r"(?i)http|\burl|requests[./]|boto|\bssl|\bs3\b|(?:down|up)load|dataloader|subprocess|wandb"
)
_NAMED_PEER = (
    r"(?i)(?:remote|peer|waiting (?:for|on)|from)[ _]?(?:rank|peer)(?:_?id)?[ :=\[]+"
    r"(?P<rank>\d{1,7})(?!\.?\d)"
    r"|(?:(?:remote|peer)(?: host| node| addr\w*| ip)?|(?:waiting (?:for|on)|from) (?:host|node))"
    r"(?:[:= ]*\[|[:= ]+(?=[\w.-]*[a-z.]-?\d))"
    r"(?:::ffff:)?(?P<host>(?!unknown)\w[\w.-]{0,80}\w)"
)
# Wordings that a download or a database has too. They count only within communication.
_IN_COMMUNICATION = (
    (Error.TIMED_OUT, TIME_OUT.pattern),
    (Error.PEER_LOST, r"(?i)connection (?:was likely )?(?:closed|reset)|broken ?pipe|unavailable"),
    (Error.PEER_LOST, r"(?i)has been shut down|socket (?:unexpectedly )?closed|process fail"),
    (Error.PEER_LOST, r"(?i)failed to recv|AbortedError|CancelledError"),
    (Error.CANNOT_CONNECT, r"(?i)failed to connect|connectFullMesh|connect timeout|no route to"),
    (Error.CANNOT_CONNECT, r"(?i)connection refused|network is unreachable|no socket interface"),
    (Error.NCCL_SYSTEM, r"unhandled (?:system|cuda) error|internal error"),
    (Error.NCCL_SYSTEM, r"nccl(?:System|Internal|UnhandledCuda)Error"),
    # The libraries' catch-all errors, which a rank most often gets when a peer has gone.
    (Error.PEER_LOST, r"HorovodInternalError|Dist(?:Network|Store)Error|MPI_\w+ failed"),
)
_NAMES_A_LIBRARY = (
    r"(?i:gloo|nccl|c10d|horovod|coordination ?service)|\bP?MPI|Dist\w+Error|/job:|TCPStore"
    r"|Collective(?:Reduce|Gather|Bcast|AllToAll)"
)
_LIBRARY_FILE = (
    r"(?:^|-packages/)(?:torch/distributed|horovod|mpi4py|tensorflow/python/distribute"
    r"|jax/_src/distributed)"
)
# A line that TensorFlow, or a process pool, puts before the real error.
_PREAMBLE = (
    r"[\w.]+(?:Error|Exception):? *$|Graph execution error|root error\(s\) found|in user code:"
    r"|^Detected at node|^Node: |^Traceback \(|^File \x22"
)
# A frame and its source line, quoted within a message.
_QUOTED_FRAME = r'(?m)^( +)File "[^\n]*\n(?:\1 +\S[^\n]*\n)?'


def classify(text: str, library_files: Collection[str] = ()) -> Error.Kind.ValueType:
    """`text` is `Type: message`; `library_files` are the frames below the user's own code."""
    text = re.sub(_QUOTED_FRAME, "", text)
    is_communication = re.search(_NAMES_A_LIBRARY, text) or any(
        re.search(_LIBRARY_FILE, file) for file in library_files
    )
    for kind, wording in (*_WORDINGS.items(), *(_IN_COMMUNICATION if is_communication else ())):
        if re.search(wording, text):
            return kind
    is_outside = any(map(OUTSIDE_THE_JOB.search, (text, *library_files)))
    if (TIME_OUT.search(text) or PEER.search(text)) and not is_outside:
        return Error.OWN if text.startswith("ValueError") else Error.MAY_HAVE_WAITED
    return Error.OWN if any(map(states_the_error, text.splitlines())) else Error.WRAPPER


def peer_in(text: str) -> str:
    """The rank or host that a message says it waited for or lost; empty if it names none."""
    found = re.search(_NAMED_PEER, text)
    return (found["host"] or f"rank {found['rank']}") if found else ""


def error_kind(report: RankReport) -> Error.Kind.ValueType:
    """Classify a live rank's exception, or its last call's error, which it may have caught."""
    if not report.HasField("ending"):
        return Error.OWN
    ending = report.ending
    files = [frame.file for frame in below_own_code(ending.frames)]
    raised = classify(f"{ending.exception}: {ending.message}", files)
    last = min(report.recording.recent, key=lambda call: call.age_s - call.took_s, default=None)
    if last and last.error and raised not in VICTIMS:
        caught = classify(last.error, [last.library.replace(".", "/")])
        if caught in (*VICTIMS, *NETWORK):
            return caught
    return raised


def is_victims_error(report: RankReport) -> bool:
    """Whether it timed out in communication, or lost its connection to a peer."""
    return error_kind(report) in (*VICTIMS, *NETWORK)


def states_the_error(line: str) -> bool:
    """Whether a line of a message says what went wrong, as opposed to where."""
    if line.lstrip().startswith("(0) "):  # the first of TensorFlow's "root errors"
        return True
    return bool(line[:1].strip()) and not re.search(_PREAMBLE, line) and line != "…"


def headline(message: str) -> str:
    """The line of an exception's message that says what went wrong."""
    lines = message.strip().splitlines() or [""]
    if re.search(_PREAMBLE, lines[0]):
        return next(filter(states_the_error, lines), lines[0]).strip()
    return lines[0]
