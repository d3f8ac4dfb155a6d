"""Our parts are killed, stopped or raced, and the job finishes as it would have without us."""

import contextlib
import os
import signal
import subprocess
import time

import psutil
import pytest

from hvd_debug_daemon.collect.rank import Rank
from hvd_debug_daemon.inrank.procfs import stat
from hvd_debug_daemon.probes import horovod, native
from hvd_debug_daemon.probes.errors import Unreadable
from hvd_debug_daemon.probes.memory import Memory, mapped_files
from hvd_debug_daemon.probes.process import open_files
from hvd_debug_proto.report_pb2 import Identity
from hvd_debug_proto.service_pb2 import ACTIVITY, STACKS
from tests.cluster import need
from tests.harness import HVD_DEBUG, Job, causes, mpirun, until

pytestmark = pytest.mark.usefixtures("napping_horovod")

TORCH, PLAIN = "horovod_torch.py", "plain_rank.py"
BLOWS = [signal.SIGKILL, signal.SIGSTOP]


def rank_pid(job, rank=0):
    ranks = [p for p in job.processes() if p.environ().get("PMI_RANK") == str(rank)]
    return min(ranks, key=psutil.Process.create_time).pid


def catch(find):
    """Polls without a pause, for a moment that may be short."""
    deadline = time.monotonic() + 120
    while not (found := find()):
        assert time.monotonic() < deadline
    return found


def training(library, *fault):
    return mpirun(2, f"{library}_training.py", *fault)


def outcome(job):
    status = job.wait()
    results = [file.read_text() for file in sorted(job.folder.glob("result*"))]
    return status, results, job.output.count("#")


def plain_outcome(library, folder):
    job = Job(training(library), folder)
    status, results, printed = found = outcome(job)
    assert (status, len(results), printed) == (0, 2, 1_000_000), job.output[-3000:]
    return found


@pytest.fixture
def plain_mpi(tmp_path):
    """How the mpi4py job ends without us."""
    return plain_outcome("mpi", tmp_path / "plain")


@pytest.fixture(scope="module")
def plain_horovod(tmp_path_factory):
    return plain_outcome("horovod", tmp_path_factory.mktemp("plain"))


def outcome_after_losing_a_sidecar(run, library, blow):
    job = run(training(library, "until_released"), stall_after=10, on_hang="report")
    culprits = until(lambda: [one for one in job.sidecars() if one.cmdline()[4] == "1"])[0]
    until(lambda: os.path.exists(culprits.cmdline()[3] + "/grpc.sock"))
    culprits.send_signal(blow)
    job.says("hvd-debug: wrote")
    assert "until_released" in job.output
    job.release()
    return outcome(job)


def test_a_killed_sidecar_loses_neither_the_job_nor_the_evidence(run, plain_horovod):
    assert outcome_after_losing_a_sidecar(run, "horovod", signal.SIGKILL) == plain_horovod


def test_a_stopped_sidecar_loses_neither_the_job_nor_the_evidence(run, plain_mpi):
    assert outcome_after_losing_a_sidecar(run, "mpi", signal.SIGSTOP) == plain_mpi


@pytest.mark.parametrize("blow", BLOWS, ids=["killed", "stopped"])
def test_a_lost_controller_costs_neither_the_job_nor_a_snapshot(run, plain_mpi, blow):
    job = run(training("mpi", "until_released"), stall_after=3600).armed()
    job.supervisor().send_signal(blow)
    assert causes(job.hang()) == [("lagging", [1])]
    job.release()
    assert outcome(job) == plain_mpi


@pytest.mark.parametrize("blow", BLOWS, ids=["killed", "stopped"])
def test_a_reader_struck_in_mid_read_leaves_the_rank_running(start, plain_mpi, blow):
    job = start(training("mpi", "until_released")).armed()
    watch = [HVD_DEBUG, "watch", "--pid", str(job.pid), "--interval", "0.2"]
    with subprocess.Popen(watch, stdout=subprocess.DEVNULL) as watching:

        def strike():
            with contextlib.suppress(OSError):
                if any(path.endswith("/mem") for path in open_files(watching.pid).values()):
                    watching.send_signal(blow)
                    return True
            return False

        catch(strike)
        job.release()
        try:
            assert outcome(job) == plain_mpi
        finally:
            watching.kill()


def test_native_stacks_show_horovods_background_thread_in_mpi(start, plain_horovod):
    job = start(training("horovod", "stopped"))
    job.hang()
    stacks = [" ".join(f.function for f in t.frames) for t in native.read(rank_pid(job))]
    assert any("BackgroundThreadLoop" in text and "MPI_" in text for text in stacks)
    os.kill(rank_pid(job, 1), signal.SIGCONT)
    assert outcome(job) == plain_horovod


def test_a_rank_in_state_d_is_diagnosed_and_never_paused(run, plain_mpi):
    job = run(training("mpi", "uninterruptible"), on_hang="report").says("hvd-debug: wrote")
    assert "blocked uninterruptibly" in job.output
    assert native.read(rank_pid(job, 1))[0].frames  # a pause would never begin, and time out
    (job.folder / "gate").write_text("")
    assert outcome(job) == plain_mpi


@pytest.mark.parametrize("options", ["ro", "size=4k", "nr_inodes=2", "nr_inodes=5", "nr_inodes=8"])
def test_a_runtime_folder_that_is_read_only_or_fills_up(start, runtime_dir, plain_mpi, options):
    """It fills at different moments: before a rank's folder, its identity, its socket or ring."""
    need(subprocess.run(["unshare", "--mount", "true"]).returncode == 0, "needs root, to mount")
    mount = ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs -o {options} tmpfs "$0" && "$@"']
    command = [HVD_DEBUG, "run", "--stall-after", 3, "--", *training("mpi", "until_released")]
    job = start([*mount, runtime_dir, *command]).armed().says("until_released")
    job.release()
    assert outcome(job) == plain_mpi
    assert "Traceback" not in job.output


def test_an_operation_that_is_left_behind_is_noticed_while_others_flow(start):
    job = start(mpirun(2, TORCH, "leaves_one_behind")).armed()
    pid = rank_pid(job)
    rank = Rank(pid, stat(pid).started, Identity(), None)
    until(lambda: rank.tick(8) < 1 and rank.is_working)
    job.release()
    until(lambda: rank.tick(8) > 3)


def test_the_inspectors_eviction_of_a_stalled_tensor_is_no_progress(start):
    job = start(mpirun(2, TORCH, "pauses"), env={"HOROVOD_STALL_CHECK_TIME_SECONDS": "4"}).armed()
    pid = rank_pid(job, 1)
    rank = Rank(pid, stat(pid).started, Identity(), None)
    rank.report(STACKS)

    def has_warned():
        rank.tick(3600)
        return "Missing ranks" in job.output

    job.wait_for(has_warned, "the inspector warned")
    assert not rank.report(STACKS).progress.seen


def test_thousands_of_reads_of_a_busy_queue_invent_no_name(start):
    job = start(mpirun(2, TORCH, "trains_until_released"), {"HOROVOD_CYCLE_TIME": "1"}).armed()
    pid = rank_pid(job)
    extensions = [at for path, at in mapped_files(pid).items() if horovod.EXTENSION.search(path)]
    seen = set()
    with Memory(pid) as memory:
        for _ in range(5000):
            try:
                world = horovod.read(memory, extensions, requests=True).sets[0]
                seen.update(world.pending, world.negotiations)
            except horovod.Busy:
                pass
            except Unreadable as error:
                assert "paused while changing" in error.why
    assert len(seen) > 10
    assert seen <= {"allreduce.released", *(f"allreduce.w{n}" for n in range(30))}
    job.release()
    assert job.wait() == 0


def test_a_rank_that_forks_execs_and_exits_under_the_reads(start):
    churn = """
open("armed", "w").close()
if not os.path.exists("release"):
    for _ in range(5):
        os.waitpid(os.fork() or os._exit(0), 0)
    os.execv(sys.executable, [sys.executable, *sys.argv])
"""
    job = start(mpirun(1, PLAIN, churn)).armed()
    pid = until(lambda: [p.pid for p in job.processes() if "python" in p.name()])
    rank = Rank(min(pid), stat(min(pid)).started, Identity(), None)
    reports = [rank.report(STACKS) for _ in range(30)]
    job.release()
    while not reports[-1].ending.gone:
        reports.append(rank.report(ACTIVITY))
    assert [gap for report in reports for gap in report.gaps if "as a bug" in gap.remedy] == []
    assert job.wait() == 0


def test_a_reused_pid_is_not_read():
    report = Rank(os.getpid(), stat(os.getpid()).started - 1, Identity(), None).report(STACKS)
    assert report.ending.gone
    assert not report.process.threads and not report.environment
