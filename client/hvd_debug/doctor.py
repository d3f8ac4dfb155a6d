"""Checks that this machine lets us read a job, by starting and reading test processes."""

from __future__ import annotations

import os
import select
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from hvd_debug_daemon.collect.rank import Rank
from hvd_debug_daemon.inrank import attach, launchers, procfs, runtime_dir, variables
from hvd_debug_daemon.probes.errors import denied
from hvd_debug_proto.report_pb2 import Gap, Identity, RankReport
from hvd_debug_proto.service_pb2 import COUNTERS, STACKS, Depth, ReportRequest

from .discovery import RankProcess
from .hosts.sources import ANSWER_S, LocalRank, NoAnswer
from .user_environment import user_environment

_START_S = 90
_WAIT = "import sys; print('ready', flush=True); sys.stdin.read()"
_HOROVOD = f"""
import importlib
for framework in ("torch", "tensorflow", "mxnet"):
    try:
        importlib.import_module("horovod." + framework).init()
        break
    except (ImportError, AttributeError):
        pass
else:
    raise SystemExit
{_WAIT}
"""


@dataclass(frozen=True)
class Check:
    name: str
    result: Literal["ok", "limited", "failed", "skipped"]
    detail: str
    remedy: str = ""


def checks(python: str | None) -> Iterator[Check]:
    """Run each check. `python` is the job's interpreter; by default the one on PATH."""
    folder = _runtime_folder()
    yield folder
    sidecar = _through_a_sidecar() if folder.result == "ok" else None
    if sidecar:
        yield sidecar
    yield _without_a_sidecar(has_another_way=sidecar is not None and sidecar.result == "ok")
    yield _native_stacks()
    yield _horovod(python or shutil.which("python") or sys.executable)


def _runtime_folder() -> Check:
    name, base = "Runtime folder", runtime_dir.base(dict(os.environ))
    try:
        with tempfile.TemporaryFile(dir=base) as file:
            os.posix_fallocate(file.fileno(), 0, 1 << 20)
    except OSError as error:
        remedy = (
            f"Set {variables.RUNTIME_DIR} to a local folder; without one there are no sidecars."
        )
        return Check(name, "limited", f"cannot write in {base}: {error.strerror}", remedy)
    return Check(name, "ok", f"{base} is writable")


def _without_a_sidecar(*, has_another_way: bool) -> Check:
    name = "A job started without us"
    with _child(sys.executable, _WAIT, _outside_any_job(os.environ)) as pid:
        gap = _gap(_read(pid, STACKS), "stacks") if pid else Gap(why="a test process did not start")
        # Yama lets us read our own child. Its sibling is treated as `snapshot` is.
        by_a_sibling = ["sh", "-c", f"exec </proc/{pid}/mem"]
        if pid and subprocess.run(by_a_sibling, capture_output=True).returncode:
            gap = denied(pid).gap("stacks")
    if gap is None:
        return Check(name, "ok", "read the stack of a test process")
    return Check(name, "limited" if has_another_way else "failed", gap.why, gap.remedy)


def _native_stacks() -> Check:
    """Read a program that spins, since only a running thread needs perf_event_open."""
    name = "A compiled program"
    with subprocess.Popen(["sh", "-c", "while kill -0 $PPID; do :; done"]) as child:
        gap = _gap(_read(child.pid, STACKS), "stacks")
        child.kill()
    if gap is None:
        return Check(name, "ok", "read the native stack of a running process, without a pause")
    return Check(name, "limited", gap.why, gap.remedy)


def _through_a_sidecar() -> Check:
    name = "A job under run or sidecar"
    environment = attach.job_environment(
        {**_outside_any_job(os.environ), "PMI_RANK": "0", "PMI_SIZE": "1"}
    )
    with _child(sys.executable, _WAIT, environment) as pid:
        gap = _ask_sidecar(pid) if pid else Gap(why="a test rank did not start")
    if gap is None:
        return Check(name, "ok", "a sidecar read the stack of a test rank, and answered over gRPC")
    return Check(name, "failed", gap.why, gap.remedy)


def _ask_sidecar(pid: int) -> Gap | None:
    folder = runtime_dir.folder_of(pid, dict(os.environ))
    process = RankProcess(0, 1, pid, procfs.stat(pid).started, os.getuid(), folder, {})
    deadline = time.monotonic() + ANSWER_S
    while (rank := LocalRank(process, "")).is_direct and time.monotonic() < deadline:
        time.sleep(0.05)
    try:
        if not rank.is_direct:
            return _gap(rank.report(ReportRequest(depth=STACKS)), "stacks")
    except NoAnswer as error:
        return Gap(why=str(error))
    remedy = f"See whether `{sys.executable} -c 'import hvd_debug_daemon.sidecar.main'` works."
    return Gap(why="its sidecar did not start", remedy=remedy)


def _horovod(python: str) -> Check:
    name = "Horovod's queue"
    with _child(python, _HOROVOD, _outside_any_job(user_environment())) as pid:
        if not pid:
            remedy = "For a Horovod job, give its Python with --python."
            return Check(name, "skipped", f"{python} does not start Horovod", remedy)
        report = _read(pid, COUNTERS)
    if report.horovod.process_sets:
        return Check(name, "ok", f"read it in the Horovod of {python}")
    gap = _gap(report, "queue") or Gap(why="no Horovod extension was found in the process")
    return Check(name, "limited", gap.why, gap.remedy)


def _read(pid: int, depth: Depth.ValueType) -> RankReport:
    return Rank(pid, procfs.stat(pid).started, Identity(), None).report(depth)


def _gap(report: RankReport, what: str) -> Gap | None:
    return next((gap for gap in report.gaps if gap.what == what), None)


def _outside_any_job(environment: Mapping[str, str]) -> dict[str, str]:
    """Drops the variables that would make a test process a rank of a job that we run within."""
    theirs = ("PMI_", "PMIX_", "OMPI_COMM_", "SLURM_", *launchers.RANK_VARIABLES)
    ours = (variables.CONTROLLER, variables.JOB, variables.RANK_FOLDER)
    return {k: v for k, v in environment.items() if not k.startswith(theirs + ours)}


@contextmanager
def _child(python: str, code: str, environment: dict[str, str]) -> Iterator[int | None]:
    """Start a test process. Yields its pid once it is ready, or None if it ends or hangs first."""
    with subprocess.Popen(
        [python, "-c", code],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=environment,
        bufsize=0,
    ) as child:
        assert child.stdout
        try:
            line = b"\n"
            while (
                line not in (b"", b"ready\n") and select.select([child.stdout], [], [], _START_S)[0]
            ):
                line = child.stdout.readline()
            yield child.pid if line == b"ready\n" else None
        finally:
            child.kill()
