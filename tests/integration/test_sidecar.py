"""A sidecar's life, on ranks with no framework."""

import contextlib
import os
import signal
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import psutil
import pytest

from hvd_debug_daemon.rpc import channels
from hvd_debug_proto import parts
from hvd_debug_proto.service_pb2 import ReportRequest
from hvd_debug_proto.service_pb2_grpc import SidecarStub
from tests.harness import HVD_DEBUG, JOBS, PATIENCE_S, mpirun, until

SIDECAR = [HVD_DEBUG, "sidecar", "--"]
RANK = "plain_rank.py"
HELPERS = [
    "import subprocess; subprocess.run([sys.executable, '-c', 'pass'])",
    "subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(600)'])",
    "os.system(sys.executable + ' -c \"import time; time.sleep(600)\" &')",
]


def sockets(runtime_dir, count):
    """Those of the ranks, once there are that many."""

    def found():
        ranks = [path.with_name("grpc.sock") for path in runtime_dir.glob("*/identity")]
        return len(ranks) == count and all(path.exists() for path in ranks) and ranks

    return until(found, "the sidecars' sockets")


def report_from(socket, **request):
    with channels.to_folder(str(socket.parent)) as channel:
        stub = SidecarStub(channel)
        return stub.GetReport(ReportRequest(**request), timeout=PATIENCE_S, wait_for_ready=True)


def test_it_serves_its_rank_privately_and_leaves_nothing(start, runtime_dir):
    job = start(mpirun(1, RANK, wrap=SIDECAR), env={"ANSWER": "42"}).armed()
    (socket,) = sockets(runtime_dir, 1)
    assert stat.S_IMODE(socket.parent.stat().st_mode) == 0o700
    assert job.sidecars()[0].net_connections("inet") == []

    report = report_from(socket)
    assert report.process.pid == int((job.folder / "pid0").read_text())
    assert report.parts.variables[report.environment].values["ANSWER"] == "42"
    assert report.parts.variables[report.versions].values["python"] == "3.9"
    assert report.parts.stacks[report.process.threads[0].stack].frames[0].file == str(JOBS / RANK)
    assert report.surroundings.cpus and not report.surroundings.gpus
    assert list(report.gaps) == []
    again = report_from(socket, known_parts=parts.keys(report.parts))
    assert again.environment == report.environment and not again.parts.variables

    job.release()
    assert job.wait() == 0
    until(lambda: not job.processes())
    assert not list(runtime_dir.iterdir())


def test_a_rank_gets_one_sidecar_whatever_wraps_it_and_whatever_it_starts(run, runtime_dir):
    wrapper = ["sh", "-c", 'python -c pass; RANK=$PMI_RANK "$@"; true', "sh"]
    job = run(mpirun(2, RANK, *HELPERS, wrap=wrapper)).armed("pid0").armed("pid1")
    reports = [report_from(socket) for socket in sockets(runtime_dir, 2)]
    assert len(job.sidecars()) == 2
    for report in reports:
        assert report.process.pid == int((job.folder / f"pid{report.identity.rank}").read_text())
        assert [bool(child.threads[0].stack) for child in report.children] == [True]


def test_the_rank_has_no_child_and_no_thread_of_ours(run):
    job = run(mpirun(1, RANK)).armed()
    rank = psutil.Process(int((job.folder / "pid0").read_text()))
    assert (rank.children(), rank.num_threads()) == ([], 1)


def test_it_follows_its_rank_through_exec(run, runtime_dir):
    again = "os.execve(sys.executable, [sys.executable, sys.argv[0]], {**os.environ, 'NEW': '1'})"
    job = run(mpirun(1, RANK, again)).armed()
    report = report_from(*sockets(runtime_dir, 1))
    assert report.parts.variables[report.environment].values["NEW"] == "1"
    assert len(job.sidecars()) == 1


def test_it_ends_with_a_killed_rank(start, runtime_dir):
    job = start(mpirun(1, RANK, wrap=SIDECAR)).armed()
    sockets(runtime_dir, 1)
    os.kill(int((job.folder / "pid0").read_text()), signal.SIGKILL)
    until(lambda: not job.processes())
    assert not list(runtime_dir.iterdir())


def test_the_folder_of_a_killed_job_is_swept_by_the_next(start, runtime_dir):
    killed = start(mpirun(1, RANK, wrap=SIDECAR)).armed()
    (stale,) = sockets(runtime_dir, 1)
    killed.sidecars()[0].kill()
    killed.end()
    os.utime(stale.parent, (0, 0))
    start(mpirun(1, RANK, wrap=SIDECAR)).armed()
    until(lambda: not stale.parent.exists())


def test_an_oversized_request_is_refused_and_the_next_is_served(start, runtime_dir):
    start(mpirun(1, RANK, wrap=SIDECAR)).armed()
    (socket,) = sockets(runtime_dir, 1)
    with pytest.raises(grpc.RpcError) as refusal:
        report_from(socket, known_parts=["x" * (2 << 20)])
    assert refusal.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert report_from(socket).process.pid


def test_it_serves_from_a_folder_too_long_for_a_socket_and_keeps_no_thread(start, runtime_dir):
    long = runtime_dir / ("50% of a long name " * 8)
    long.mkdir()
    job = start(mpirun(1, RANK, wrap=SIDECAR), env={"HVD_DEBUG_RUNTIME_DIR": str(long)}).armed()
    (socket,) = sockets(long, 1)
    with ThreadPoolExecutor(8) as pool:
        assert all(report.process.pid for report in pool.map(report_from, [socket] * 8))
    tasks = Path(f"/proc/{job.sidecars()[0].pid}/task")

    def python_threads():
        with contextlib.suppress(OSError):
            # Since Python 3.14 the kernel knows a thread by its Python name.
            names = [name.read_text() for name in tasks.glob("*/comm")]
            return sum(name.startswith(("python", "Thread")) for name in names)

    until(lambda: python_threads() == 3, "the main thread, the event loop and gRPC's poller alone")


def test_it_leaves_when_a_limit_on_threads_comes_near_and_the_rank_goes_on(start, runtime_dir):
    job = start(mpirun(1, RANK, wrap=SIDECAR)).armed()
    (socket,) = sockets(runtime_dir, 1)
    job.sidecars()[0].rlimit(psutil.RLIMIT_NPROC, (200, 200))
    until(lambda: not job.sidecars())
    assert socket.parent.exists() and not socket.exists()
    job.release()
    assert job.wait() == 0


def test_a_recorded_wait_does_not_age_while_the_whole_job_is_suspended(start, runtime_dir):
    waits = "from mpi4py import MPI; request = MPI.COMM_WORLD.irecv(source=0)"
    job = start(mpirun(1, RANK, waits, wrap=SIDECAR)).armed()
    (socket,) = sockets(runtime_dir, 1)
    until(lambda: report_from(socket).recording.open[0].age_s > 1, "the sidecar's first ticks")
    asked_at, suspended_s = time.monotonic(), 4
    before_s = report_from(socket).recording.open[0].age_s
    everyone = job.processes()
    for process in everyone:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.suspend()
    time.sleep(suspended_s)
    for process in everyone:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()
    age_s = report_from(socket).recording.open[0].age_s
    assert age_s - before_s < time.monotonic() - asked_at - suspended_s + 0.1
