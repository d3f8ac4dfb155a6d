"""What launchers, schedulers and dying processes say when a rank or a job ends.

Most of it follows one grammar: who, perhaps where, ended, and how.

rank 53 died from signal 11                 task 5: Segmentation fault
Process 1 exit with status code 137         rank 3 with PID 7 on node n1 exited on signal 9
"""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from hvd_debug_daemon.probes.xids import Xid
from hvd_debug_proto.output_pb2 import Error, LoggedFailure

from .lines import as_rank
from .messages import LogMatch, failure, message
from .tracebacks import LIBRARY_FILE

# By Linux's numbers, whatever machine reads the log.
_SIGNALS = (
    (1, "HUP", "Hangup"),
    (2, "INT", "Interrupt"),
    (4, "ILL", "Illegal instruction"),
    (6, "ABRT", "Aborted"),
    (7, "BUS", "Bus error"),
    (8, "FPE", "Floating point exception"),
    (9, "KILL", "Killed"),
    (11, "SEGV", "Segmentation fault"),
    (15, "TERM", "Terminated"),
)
SIGNALS = {name: number for number, *names in _SIGNALS for name in names}
MAX_RANKS_IN_LINE = 4096

# Except in horovodrun's words, a process's number is its pid.
_WHO = (
    r"(?<![\w-])(?<![Ll]ocal )(?<![Nn]ode )(?:(?P<unit>[Rr]anks?|[Tt]asks?|Process(?= \d+ exit w))"
    r" (?P<ranks>\d[\d,-]{0,2000})|task\(s\)|command(?= terminated with exit))"
)
_WHERE = r"(?: +(?:on|with|in|at) +(?:(?:host|node|PID|job) +)?\S{1,200}| ?\([^)]{1,80}\)){0,4}"
_ENDED = (
    r"(?:has |was )?(?i:died|exit(?:ed|s|ing)?|killed|terminated|crashed|aborted|failed"
    r"|received(?= signal SIG(?:SEGV|BUS|FPE|ILL)))\b"
)
_NAME = "|".join(name for *_, name in _SIGNALS)
_HOW = (
    r"signal:? *(?:(?P<signal>\d{1,2})\b|(?:SIG)?(?P<short>[A-Z]{3,4})\b)"
    r"|(?:code|status)[ =:]*(?P<status>-?\d{1,3})\b|improperly|without calling"
)
_EXIT = re.compile(
    rf"(?:{_WHO}(?P<where>{_WHERE}):? +|(?=exits with return))(?:(?P<name>{_NAME})(?! by| with)"
    rf"|(?P<ended>{_ENDED})(?P<how>(?: +[a-z-]{{1,12}}){{0,4}}? *(?:{_HOW}))?)"
)


def signal_of(status: int) -> int:
    """The signal in a shell's status (137), or in Python's (-9), even as a byte (247)."""
    if status < 0:
        return -status
    if 128 < status < 160:
        return status - 128
    return 256 - status if 256 - status in (9, 11, 15) else 0


def _record(match: LogMatch, signal: int = 0, **details: Any) -> None:
    """Records the fields `rank` and `status`, unless a signal and ranks are given.

    SIGABRT is a plain exit, since a victim's C++ exception ends in it.
    """
    signal = signal or signal_of(int(match.fields["status"] or 0))
    kind = LoggedFailure.TERMINATED if signal in (1, 2, 15) else LoggedFailure.EXITED
    kind = LoggedFailure.KILLED if signal in (4, 7, 8, 9, 11) else kind
    details.setdefault("ranks", [as_rank(match.fields["rank"])])
    match.fail(kind, signal=signal, **details)


@message(
    [
        *("died", "xited", "exit with", "exits with", "killed", "terminated with", "terminated by"),
        *("crashed", "process rank", "srun: error", "task(s)", "task rank", "failed with exit"),
        "ed signal SIG",
    ],
    rf"{_WHO}(?={_WHERE}:? +(?:{_ENDED}|{_NAME})| with PID)|exits with return",
    more_lines=2,
    until=rf"{_HOW}|{_NAME}",
)
def rank_ended(match: LogMatch) -> None:
    # A terminal wraps a line within a word, and Open MPI between two.
    readings = (_EXIT.match(match.text.replace("\n", gap)) for gap in ("", " "))
    found = max(filter(None, readings), key=lambda one: bool(one["how"]), default=None)
    if found is None or not _is_failure(found, match.before):
        return
    signal = SIGNALS.get(found["name"] or found["short"]) or int(found["signal"] or 0)
    # kubectl's line has the tag of the rank whose pod ended.
    ranks = None if found[0].startswith("command") else _listed(found["ranks"] or "")
    lead = match.before if len(match.before) < 120 else ""
    if found[0].startswith("exits"):  # DeepSpeed prints its last rank's command, whichever failed
        lead, match.journal.tasks_are_ranks = "a rank ", False
    match.fields.update(sentence=lead + found[0], status=found["status"] or "")
    _record(match, signal, ranks=ranks, by_task=found[0].lower().startswith("task"))


def _is_failure(found: re.Match[str], before: str) -> bool:
    """Programs also say that a rank exits when all is well, or that some task of theirs failed."""
    if found["status"]:
        return int(found["status"]) != 0 and (found["ended"] != "failed" or "exit" in found[0])
    is_launchers = found["where"] and re.search(r"FATAL|[Ee]rror|exception", before)
    is_dead = found["ended"] in ("died", "crashed") and found["unit"] in ("rank", "Rank")
    return bool(found["name"] or found["how"] or is_launchers or is_dead)


def _listed(listing: str) -> list[int]:
    """The ranks of a list such as `0-3,7`; none if it cannot be one host's."""
    ranks: list[int] = []
    for low, high in re.findall(r"(\d+)(?:-(\d+))?", listing):
        first, last = as_rank(low), as_rank(high or low)
        if first is None or last is None or len(ranks) + last - first >= MAX_RANKS_IN_LINE:
            return []
        ranks += range(first, last + 1)
    return ranks


# The shell, a dying process and the GPU's driver


@message(
    ["Segmentation fault", "Bus error", "Illegal instruction", "Killed", "(core dumped)"],
    r"(?:^(?:\d{1,7}: )?|(?P<script>line \d{1,7}: +\d{1,9} )|Signal: |signal SIG\w{3,4}: "
    rf"|Caught signal \d\d? \()(?P<sentence>{_NAME})(?=$|:| \(|  | - | python)",
)
def fatal_signal(match: LogMatch) -> None:
    """A script kills its helpers once the work is done, and its shell reports each of them."""
    name, is_untagged = match.fields["sentence"], match.line.printer is None
    is_a_helper = name == "Killed" and match.fields["script"] and is_untagged
    if is_a_helper and match.journal.progress.is_done:
        match.journal.note_error_line(match.line, is_sure=True)
    else:
        _record(match, SIGNALS[name], ranks=None)


@message(
    ["Fatal Python"], f"Fatal Python error: ({_NAME})", more_lines=300, until="Extension modules: "
)
def faulthandler(match: LogMatch) -> None:
    """It lists every thread, and marks the one that crashed unless that one runs no Python."""
    crashed = match.text.rpartition("Current thread")[2]
    frames = re.findall(r'File "([^"]{1,500})", line (\d{1,9}) in (\S{1,200})', crashed)
    own = (frame for frame in frames if not LIBRARY_FILE.search(frame[0]))
    file, number, function = next(own, ("", 0, ""))
    signal = SIGNALS[match.opening[1]]
    _record(match, signal, ranks=None, file=file, line_number=int(number), function=function)


@message(["NVRM: Xid"], r"NVRM: Xid \([^)]{1,40}\): (\d{1,4}),")
def xid(match: LogMatch) -> None:
    if Xid(int(match.opening[1]), match.text).is_fault or "caused by previous Xid" in match.text:
        match.fail(LoggedFailure.KILLED, match.text, ranks=[], error_kind=Error.GPU_FAULT)


# MPI's launchers, and horovodrun with Gloo

mpi_abort = message(
    ["MPI_ABORT", "MPI_Abort"],
    r"MPI_ABORT was invoked on rank \d{1,30} in communicator \S{1,40}"
    r"|application called MPI_Abort\(\w[^)]{0,80}\) - process \d{1,30}",
    # In another communicator, the number is not the job's rank.
    r"^MPI_ABORT was invoked on rank (?P<rank>\d+) in communicator MPI_COMM_WORLD(?!\S)",
    r"^application called MPI_Abort\(MPI_COMM_WORLD\b[^)]*\) - process (?P<rank>\d+)",
)(_record)
first_process = message(
    ["Process name:"],
    r"Process name: +(?:\[(?:\[\d{1,9},\d{1,9}\]|[\w@.-]{1,80}),(?=\d+\]))?(?P<rank>\d{1,30})\b",
    r"Exit code: +(?P<status>-?\d{1,3})",
    more_lines=2,
    until=r"Exit code: +-?\d",
    needs="status",
    says="the launcher saw rank {rank} exit first, with status {status}",
)(_record)
ompi_lost_host = failure(
    LoggedFailure.LOST,
    ["lost communication", "unexpectedly fail"],
    r"(?:ORTE|PRTE) has lost communication with (?:a remote|its) daemon"
    r"|An ORTE daemon has unexpectedly failed",
    r"Remote daemon: .{1,80}(?P<where> on node [\w.-]{1,80})",
    more_lines=6,
    until=r"Remote daemon: .{1,80} on node \S",
    says="{opening}{where}",
    ranks=[],
)


@message(
    ["BAD TERMINATION"],
    "BAD TERMINATION OF ONE OF YOUR APPLICATION PROCESSES",
    r"(?P<process>(?:RANK (?P<rank>\d{1,7}) )?PID \d{1,9} RUNNING AT [\w.-]{1,80})",
    r"(?:EXIT CODE|EXIT STATUS|BY SIGNAL): (?P<status>-?\d{1,3})",
    defaults={"process": "a process", "status": "0"},
    more_lines=3,
    until=r"(?:EXIT CODE|EXIT STATUS|BY SIGNAL): -?\d",
    says="BAD TERMINATION of {process}, with status {status}",
)
def hydra_exit(match: LogMatch) -> None:
    """MPICH gives a pid. Intel MPI gives ranks, but also those that it has killed itself."""
    status = int(match.fields["status"])
    signal = status if status in (6, 9, 11, 15) else signal_of(status)
    _record(match, signal, ranks=[] if signal == 9 else [as_rank(match.fields["rank"])])


# torchrun

_ENTRY = r"rank +: (?P<rank>\d{1,30}) \(local_rank: \d"


@message(
    ["Root Cause ("],
    r"Root Cause \(first observed failure\):",
    _ENTRY,
    r"exitcode +: (?P<status>-?\d{1,3})",
    defaults={"status": "1"},
    more_lines=8,
    until=r"exitcode +: -?\d+\D",
    needs="rank",
    says="torchrun saw rank {rank} exit with status {status}",
)
def root_cause(match: LogMatch) -> None:
    """The rank that ended first, which torchrun lists last in its summary."""
    match.journal.tasks_are_ranks = False
    _record(match, first_to_end=match.text.startswith("Root Cause"))


summary_entry = replace(root_cause, cues=["(local_rank: "], opening=_ENTRY, more_lines=2)


@message(
    ["failed (exitcode: "],
    r"failed \(exitcode: (?P<status>-?\d{1,3})\) local_rank: \d{1,7}",
    says="a worker {opening}",
)
def attempt_failed(match: LogMatch) -> None:
    """Each host's agent prints this once for each attempt, after it has ended its ranks."""
    match.journal.tasks_are_ranks = False
    _record(match)
    pid = re.search(r"E\d{4} [\d:.]{8,20} +(\d{1,20}) ", match.before)
    match.journal.end_attempt(match.line, agent=pid[1] if pid else "")


@message(["will restart worker"], "attempts left; will restart worker group")
def restart(match: LogMatch) -> None:
    """Printed only at the log level INFO."""
    match.journal.confirm_restart(match.line)


# Ray and vLLM. Their workers' numbers count within one engine or host, so no rank is named.

ray_node_died = failure(
    LoggedFailure.LOST,
    ["been marked dead"],
    r"The node with node id: .{1,300}? has been marked dead",
    r"address: (?P<host>[\da-f.:]{1,45})",
    defaults={"host": "a node"},
    says="Ray has marked {host} dead",
    ranks=[],
)


@message(
    ["worker died or", "The actor died"],
    "A worker died or was killed while executing a task|The actor died unexpectedly",
    r"exit type: (?!INTENDED)(?P<why>[A-Z_]{1,40})",
    r"(?:IP address|\sip): (?P<host>[\da-f.:]{1,45})",
    r"(?:Worker PID|\spid):(?P<pid> \d{1,9})",
    defaults={"host": "some host"},
    more_lines=12,
    until=r"Worker exit type: \w+\W",
    needs="why",
    says="Ray lost its worker{pid} on {host} ({why})",
)
def ray_worker_died(match: LogMatch) -> None:
    error = Error.HOST_MEMORY if "OUT_OF_MEMORY" in match.fields["why"] else Error.OWN
    match.fail(LoggedFailure.KILLED, ranks=[], error_kind=error)


@message(
    ["died unexpectedly", "died, exit code"],
    r"(?:(Worker|Engine core) proc(?:ess)? \S{1,80}|RayWorkerProc rank=\[[\d, ]{1,200}\])"
    r" died unexpectedly(?: \(exit code: (-?\d{1,3})\))?"
    r"|Worker \S{1,80} pid \d{1,9} died, exit code: (-?\d{1,3})",
)
def vllm_process_died(match: LogMatch) -> None:
    """The engine also ends when one of its workers has."""
    role, *statuses = match.opening.groups()
    signal = signal_of(int(statuses[0] or statuses[1] or 0))
    is_effect = role == "Engine core" or signal in (6, 15)
    kind = LoggedFailure.EXITED if is_effect else LoggedFailure.KILLED
    match.fail(kind, ranks=[], signal=signal)


# Slurm, PBS and LSF

slurm_node_failure = failure(
    LoggedFailure.LOST, ["srun: error"], r"srun: error: Node failure on \S{1,200}", ranks=[]
)


@message(
    ["CANCELLED AT", "job killed", "TERM_"],
    r"(?:JOB|STEP) \S{1,40} (?:ON \S{1,80} )?CANCELLED AT \S{1,40}(?: DUE (?:TO|to) "
    r"(?:(?P<lost>NODE FAILURE)|SIGNAL \w{1,40}|TASK FAILURE|(?P<evicted>[A-Z ]{1,40}[A-Z])))?"
    r"|(?:(?P<limit>PBS: job killed|TERM_(?:RUNLIMIT|MEMLIMIT|PREEMPT))|TERM_OWNER|TERM_ADMIN)"
    r": .{1,100}",
)
def job_ended(match: LogMatch) -> None:
    fields = match.fields
    kind = LoggedFailure.LOST if fields["lost"] else LoggedFailure.CANCELLED
    kind = LoggedFailure.EVICTED if fields["evicted"] or fields["limit"] else kind
    match.fail(kind, ranks=[])


@message(
    ["oom-kill", "oom_kill", "Killed", "srun: error"],
    r"Detected \d{1,9} oom[-_]kill events?|OOMKilled|Out of memory: Killed process \d{1,9}"
    r"|(?<=\d: )Out Of Memory",
)
def out_of_memory(match: LogMatch) -> None:
    """Names no rank: the limit is on all of a host's tasks, and Slurm may name any one of them."""
    _record(match, SIGNALS["Killed"], error_kind=Error.HOST_MEMORY)
