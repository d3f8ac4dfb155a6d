"""The running jobs, one to a line."""

from __future__ import annotations

import shlex
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from hvd_debug_daemon.collect.naming import user_name
from hvd_debug_proto.snapshot_pb2 import Snapshot

from ..privacy import redact

if TYPE_CHECKING:
    from ..controller.remote.matching import SpreadJob
    from . import Job

_COMMAND_WIDTH = 80


def job_record(job: Job) -> dict[str, Any]:
    return {
        "id": job.id,
        "pid": job.launcher,
        "user": user_name(job.uid),
        "world_size": job.world_size or None,
        "local_ranks": sorted(rank.rank for rank in job.ranks),
        "sidecars": bool(job.controller) or any(rank.folder for rank in job.ranks),
        "command": _redacted(job.command),
    }


def job_lines(jobs: list[Job]) -> list[str]:
    rows = [["JOB", "PID", "USER", "RANKS HERE", "SIDECARS", "COMMAND"]]
    for job in map(job_record, jobs):
        here = f"{len(job['local_ranks'])} of {job['world_size'] or '?'}"
        command = _shortened(job["command"])
        sidecars = "yes" if job["sidecars"] else "no"
        rows.append([job["id"], str(job["pid"]), job["user"], here, sidecars, command])
    return _table(rows)


def spread_job_lines(jobs: list[SpreadJob], id_prefix: str) -> list[str]:
    rows = [["JOB", "USER", "RANKS FOUND", "HOSTS", "COMMAND"]]
    for spread in jobs:
        job, hosts = spread.job, sorted({share.host for share in spread.shares})
        found = f"{len(spread.ranks)} of {job.world_size}"
        where = ",".join(hosts) if len(hosts) <= 2 else f"{hosts[0]} and {len(hosts) - 1} more"
        command = _shortened(_redacted(job.command))
        rows.append([id_prefix + job.id, spread.shares[0].user, found, where, command])
    return _table(rows)


def _redacted(command: Iterable[str]) -> list[str]:
    launch = Snapshot()
    launch.job.command.extend(command)
    return list(redact(launch).snapshot.job.command)


def _shortened(words: list[str]) -> str:
    command = shlex.join(words)
    return command if len(command) <= _COMMAND_WIDTH else "…" + command[-_COMMAND_WIDTH:]


def _table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
