"""Jobs that start their own ranks, or whose launcher starts them again."""

import os
import signal

import pytest

from hvd_debug import take_snapshot
from tests.harness import (
    JOBS,
    TORCH_ENV,
    causes,
    culprit_lines,
    free_port,
    hvd_debug,
    mpirun,
    on_path,
    torchrun,
    until,
)

BY_ORDER = "the order in which their processes started"


@pytest.mark.parametrize(
    ("how", "late", "when", "inferred_from"),
    [
        ("spawn", 1, "step", BY_ORDER),
        pytest.param("titled", 1, "step", BY_ORDER, marks=pytest.mark.slow),
        ("variables", 0, "step", ""),
        pytest.param("fork", 0, "step", BY_ORDER, marks=pytest.mark.slow),
        pytest.param("spawn", 0, "start", BY_ORDER, marks=pytest.mark.slow),
        pytest.param("lightning", 1, "step", "LOCAL_RANK and NODE_RANK", marks=pytest.mark.slow),
    ],
)
def test_an_unprepared_job_is_found_and_numbered(start, how, late, when, inferred_from):
    command = ["python", JOBS / "self_started.py", how, late, when, free_port()]
    job = start(command, env=on_path(TORCH_ENV)).armed()
    if when == "start":  # nothing shows that it is a job until the other rank waits
        until(lambda: hvd_debug("snapshot", "--pid", job.pid).returncode != 1, "a job")
    verdict = job.hang()
    assert causes(verdict) == [("lagging" if when == "step" else "never_joined", [late])]
    assert [verdict["findings"][0]["location"]["line"]] == culprit_lines("self_started.py")
    assert verdict["findings"][0]["differences"] == []
    reports = take_snapshot(pid=job.pid, stall_after=1).snapshot.reports
    numbers = sorted(
        (r.identity.rank, r.identity.world_size, r.identity.inferred_from) for r in reports
    )
    assert numbers == [(0, 2, inferred_from), (1, 2, inferred_from)]


@pytest.mark.slow
def test_ranks_that_each_chose_a_port_are_one_job(start):
    command = ["python", JOBS / "self_started.py", "own_ports", 0, "never"]
    job = start([*command, free_port(), free_port()], env=on_path(TORCH_ENV)).armed()

    def advice():
        return hvd_debug("snapshot", "--pid", job.pid, "--stall-after", 1).stdout

    until(lambda: "the same MASTER_ADDR, MASTER_PORT" in advice(), "both ranks waited")


def test_the_first_attempts_failure_is_told_after_a_restart(run):
    launcher, *rest = torchrun(2, "restarted.py")
    job = run([launcher, "--max-restarts", 1, *rest], env=on_path(TORCH_ENV), stall_after=60)
    job.armed("up-0-0").armed("up-0-1")
    (job.folder / "go-0").touch()
    job.says("the first attempt failed: rank 1")
    (line,) = culprit_lines("restarted.py")
    assert f"a bad shard (restarted.py:{line})" in job.output
    assert "a bad shard" in take_snapshot(pid=job.pid, stall_after=1).snapshot.job.first_failure
    (job.folder / "go-1").touch()
    assert job.wait() == 0 and not job.bundles


@pytest.mark.parametrize("prepared", [False, True])
def test_spawned_mpi_processes_are_numbered_after_their_parents(start, run, prepared):
    command = mpirun(1, "mpi_spawn.py")
    job = (run(command, stall_after=600) if prepared else start(command)).armed()

    def ranks():
        reports = take_snapshot(pid=job.pid, stall_after=1).snapshot.reports
        by_start = sorted(reports, key=lambda report: report.process.pid)
        return len(reports) == 4 and [report.identity.rank for report in by_start]

    assert until(ranks, "four ranks") == [0, 1, 2, 3]
    assert causes(job.hang()) == [("lagging", [2])]


def test_a_worker_that_a_healthy_driver_kills_is_no_failed_attempt(run):
    worker = f"PMI_RANK=0 PMI_SIZE=1 python {JOBS / 'plain_rank.py'}"
    job = run(["sh", "-c", f"{worker} & wait $! || true"]).armed()
    until(lambda: job.snapshot("--stall-after", 1)["world_size"] == 1)
    os.kill(int((job.folder / "pid0").read_text()), signal.SIGSEGV)
    assert job.wait() == 0 and "hvd-debug:" not in job.output
