"""The running jobs, one to a line."""

from __future__ import annotations

import shlex
from typing import TYPE_CHECKING, Any

from hvd_debug_daemon.rank import user_name
from hvd_debug_proto.snapshot_pb2 import Snapshot

from ..privacy import redact

if TYPE_CHECKING:
    from ..discovery import Job

_COMMAND_WIDTH = 80


def job_record(job: Job) -> dict[str, Any]:
    launch = Snapshot()
    launch.job.command.extend(job.command)
    return {
        "id": job.id,
        "pid": job.launcher,
        "user": user_name(job.uid),
        "world_size": job.world_size or None,
        "local_ranks": sorted(rank.rank for rank in job.ranks),
        "sidecars": bool(job.controller) or any(rank.folder for rank in job.ranks),
        "command": list(redact(launch).snapshot.job.command),
    }


def job_lines(jobs: list[Job]) -> list[str]:
    rows = [["JOB", "PID", "USER", "RANKS HERE", "SIDECARS", "COMMAND"]]
    for job in map(job_record, jobs):
        here = f"{len(job['local_ranks'])} of {job['world_size'] or '?'}"
        command = shlex.join(job["command"])
        command = command if len(command) <= _COMMAND_WIDTH else "…" + command[-_COMMAND_WIDTH:]
        sidecars = "yes" if job["sidecars"] else "no"
        rows.append([job["id"], str(job["pid"]), job["user"], here, sidecars, command])
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
