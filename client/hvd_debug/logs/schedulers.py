"""What Slurm, PBS and LSF say when they end a job, or see a task end."""

from __future__ import annotations

import re

from hvd_debug_proto.output_pb2 import Error, LoggedFailure

from .journal import Journal
from .launchers import SIGNALS, ending, signal_of
from .lines import as_rank
from .messages import LogMatch, message

MAX_TASKS_IN_LINE = 4096


@message(
    "CANCELLED AT",
    opening=r"(?:JOB|STEP) \S{1,40} (?:ON \S{1,80} )?CANCELLED AT \S{1,40}"
    r"(?: DUE (?:TO|to) (SIGNAL \w{1,40}|[A-Z ]{1,40}[A-Z]))?",
)
def slurm_cancelled(match: LogMatch, journal: Journal) -> None:
    reason = match.opening[1] or ""
    kind = LoggedFailure.EVICTED
    if reason.startswith("NODE FAILURE"):
        kind = LoggedFailure.LOST
    elif not reason or reason.startswith(("SIGNAL", "TASK FAILURE")):
        kind = LoggedFailure.CANCELLED
    journal.fail(kind, match.line, match.opening[0], ranks=[])


@message("srun: error", opening=r"srun: error: Node failure on \S{1,200}")
def slurm_node_failure(match: LogMatch, journal: Journal) -> None:
    journal.fail(LoggedFailure.LOST, match.line, match.opening[0], ranks=[])


@message(
    "srun: error",
    opening=r"srun: error: \S{1,200}: tasks? ([\d,-]{1,2000}): "
    rf"(?:Exited with exit code (\d{{1,3}})|(Out Of Memory|{'|'.join(SIGNALS)}))",
)
def slurm_task_ended(match: LogMatch, journal: Journal) -> None:
    listing, status, cause = match.opening.groups()
    if cause == "Out Of Memory":
        # The limit is on all of a host's tasks together, and Slurm may name any one of them.
        out_of_memory.record(match, journal)
        return
    signal = SIGNALS[cause] if cause else signal_of(int(status))
    tasks = _tasks(listing)
    journal.fail(ending(signal), match.line, match.opening[0], tasks, by_task=True, signal=signal)


@message(
    "oom-kill",
    "oom_kill",
    "Killed",
    opening=r"Detected \d{1,9} oom[-_]kill events?|OOMKilled|Out of memory: Killed process \d{1,9}",
)
def out_of_memory(match: LogMatch, journal: Journal) -> None:
    line, text = match.line, match.opening[0]
    journal.fail(LoggedFailure.KILLED, line, text, [], signal=9, error_kind=Error.HOST_MEMORY)


@message(
    "job killed",
    "TERM_",
    opening=r"PBS: job killed: .{1,100}|TERM_(?:RUNLIMIT|MEMLIMIT|PREEMPT|(OWNER|ADMIN)): .{1,100}",
)
def batch_job_killed(match: LogMatch, journal: Journal) -> None:
    kind = LoggedFailure.CANCELLED if match.opening[1] else LoggedFailure.EVICTED
    journal.fail(kind, match.line, match.opening[0], ranks=[])


def _tasks(listing: str) -> list[int]:
    """The tasks of a list such as `0-3,7`; none if it cannot be one host's."""
    tasks: list[int] = []
    for low, high in re.findall(r"(\d+)(?:-(\d+))?", listing):
        first, last = as_rank(low), as_rank(high or low)
        if first is None or last is None or len(tasks) + last - first >= MAX_TASKS_IN_LINE:
            return []
        tasks += range(first, last + 1)
    return tasks
