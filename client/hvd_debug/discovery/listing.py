"""Lists jobs, one to a line or as JSON records, with secrets taken out of their commands."""

from __future__ import annotations

import shlex
from collections.abc import Iterable
from typing import Any

from hvd_debug_daemon.collect.naming import user_name

from .jobs import Job

_COMMAND_WIDTH = 80


def job_record(job: Job) -> dict[str, Any]:
    return {
        "id": job.id,
        "pid": job.launcher,
        "user": user_name(job.uid),
        "world_size": job.world_size or None,
        "local_ranks": sorted(rank.rank for rank in job.ranks),
        "sidecars": bool(job.controller) or any(rank.folder for rank in job.ranks),
        "command": redacted(job.command),
    }


def job_lines(jobs: list[Job]) -> list[str]:
    rows = [["JOB", "PID", "USER", "RANKS HERE", "SIDECARS", "COMMAND"]]
    for job in map(job_record, jobs):
        here = f"{len(job['local_ranks'])} of {job['world_size'] or '?'}"
        command = shortened(job["command"])
        sidecars = "yes" if job["sidecars"] else "no"
        rows.append([job["id"], str(job["pid"]), job["user"], here, sidecars, command])
    return table(rows)


def redacted(command: Iterable[str]) -> list[str]:
    from ..privacy import redact_command  # slow to load

    return redact_command(command)


def shortened(words: list[str]) -> str:
    command = shlex.join(words)
    return command if len(command) <= _COMMAND_WIDTH else "…" + command[-_COMMAND_WIDTH:]


def table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
