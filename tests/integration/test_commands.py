"""The commands as a user meets them, with their bad input."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

import hvd_debug as api
from tests.harness import HVD_DEBUG, PYTHON, causes, hvd_debug, mpirun, verdict_of

pytestmark = pytest.mark.usefixtures("napping_horovod")

TORCH, PLAIN = "horovod_torch.py", "plain_rank.py"
# Another user who can still read the files of a checkout in root's home.
AS_NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
AS_NOBODY += ["--inh-caps=+dac_override", "--ambient-caps=+dac_override"]
needs_root = pytest.mark.skipif(
    os.geteuid() != 0 or not shutil.which("setpriv"), reason="needs root, to be another user"
)


def assert_one_sentence(done, *words):
    assert done.returncode == 1
    assert done.stderr.startswith("Error: ") and done.stderr.count("\n") == 1, done.stderr
    assert all(word in done.stderr for word in words), done.stderr


def in_own_pid_namespace(script):
    """There no other job of this machine is in sight."""
    return ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c", script]


def test_every_command_on_one_hung_job(start, tmp_path):
    job = start(mpirun(3, TORCH, "pauses"))
    verdict = job.hang()

    (listed,) = [j for j in json.loads(hvd_debug("jobs", "--json").stdout) if j["pid"] == job.pid]
    assert (listed["local_ranks"], listed["sidecars"]) == ([0, 1, 2], False)
    assert listed["id"] in hvd_debug("jobs").stdout

    rank = next(p.pid for p in job.processes() if p.environ().get("PMI_RANK") == "2")
    text = hvd_debug("snapshot", "--pid", rank, "--stall-after", 1)
    assert (text.returncode, text.stdout[:8], text.stderr) == (3, "HUNG for", "")

    bundle = tmp_path / "saved.zip"
    assert hvd_debug("bundle", "--job", listed["id"], "-o", bundle).returncode == 3
    unwritable = hvd_debug("bundle", "--pid", job.pid, "-o", "/proc/nowhere/x.zip")
    assert (unwritable.returncode, unwritable.stdout[:8]) == (1, "HUNG for")

    found = api.take_snapshot(pid=job.pid)
    assert [finding.ranks for finding in found.verdict.findings] == [[1]]

    watch = [HVD_DEBUG, "watch", "--pid", str(job.pid), "--interval", "0.2"]
    with subprocess.Popen(watch, stdout=subprocess.PIPE, text=True) as watching:
        headline, _, culprit, others = (watching.stdout.readline().split() for _ in range(4))
        assert (headline[0], culprit[:2]) == ("HUNG:", ["1", "lagging"])
        assert (others[:2], others[4]) == (["0,2", "waiting"], "allreduce.grad")
        job.release()
        assert (job.wait(), watching.communicate() and watching.returncode) == (0, 0)

    assert causes(verdict_of("show", bundle)) == causes(verdict) == [("lagging", [1])]
    assert api.open_bundle(bundle).verdict.findings[0].location.function == "until_released"


def knowing_no_python(*arguments, **options):
    code = """
from hvd_debug import entry
from hvd_debug_daemon.probes import cpython
cpython._LAYOUTS = ()
entry.main()"""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def test_an_unknown_python_leaves_the_evidence_of_the_queue(start):
    job = start(mpirun(2, TORCH, "pauses"))
    job.hang()
    verdict = json.loads(knowing_no_python("snapshot", "--json", "--pid", job.pid).stdout)
    assert causes(verdict) == [("lagging", [1])]
    (finding,) = verdict["findings"]
    # Its native stack shows that rank 1 waits in no other library, but gives no line.
    assert (finding["location"], finding["confidence"]) == (None, "likely")
    assert finding["operations"] == ["allreduce.grad"]
    assert [(gap["what"], gap["ranks"]) for gap in verdict["unseen"]] == [("stacks", [0, 1])]


def test_a_job_that_ends_while_it_is_watched_gives_no_traceback(start):
    job = start(
        mpirun(1, PLAIN, "os.mkfifo('end'); open('armed', 'w'); open('end'); os._exit(0)")
    ).armed()
    look = [HVD_DEBUG, "snapshot", "--pid", str(job.pid), "--stall-after", "600"]
    with subprocess.Popen(
        look, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as looking:
        assert looking.stderr.readline().startswith("Watching")
        (job.folder / "end").write_text("")
        out, err = looking.communicate()
    assert (looking.returncode, err) == (0, "")
    assert out.startswith("UNKNOWN: the job has ended")


def test_a_wrong_pid():
    assert_one_sentence(hvd_debug("snapshot", "--pid", 2**22 + 1), "no process", "hvd-debug jobs")
    with subprocess.Popen(["true"]) as ended:
        os.waitid(os.P_PID, ended.pid, os.WEXITED | os.WNOWAIT)
        assert_one_sentence(hvd_debug("snapshot", "--pid", ended.pid), "has ended", "jobs")


def test_several_jobs_get_a_list_to_choose_from(start):
    jobs = [start(mpirun(1, PLAIN)).armed() for _ in range(2)]
    done = hvd_debug("snapshot")
    assert done.returncode == 1
    assert "jobs are running. Choose one with --job or --pid." in done.stderr
    assert all(f" {job.pid} " in done.stderr for job in jobs)


@needs_root
def test_no_job():
    done = subprocess.run(
        in_own_pid_namespace(f"{HVD_DEBUG} snapshot"), capture_output=True, text=True
    )
    assert_one_sentence(done, "No distributed job", "-H")


@needs_root
def test_another_users_job_is_refused_with_the_remedy(start):
    job = start(mpirun(1, PLAIN)).armed()
    command = [*AS_NOBODY, HVD_DEBUG, "snapshot", "--pid", str(job.pid)]
    assert_one_sentence(subprocess.run(command, capture_output=True, text=True), "Use sudo")


@needs_root
def test_root_finds_another_users_job_and_its_sidecars(start):
    job = start(
        [*AS_NOBODY, *mpirun(2, "late_rank.py", "mpi4py", 1, wrap=[HVD_DEBUG, "sidecar", "--"])]
    )
    assert causes(job.hang()) == [("lagging", [1])]
    (listed,) = [j for j in json.loads(hvd_debug("jobs", "--json").stdout) if j["pid"] == job.pid]
    assert (listed["user"], listed["sidecars"]) == ("nobody", True)


@pytest.mark.parametrize(
    "arguments",
    [
        ["snapshot", "--stall-after", "nan"],
        ["snapshot", "--pid", "1", "--job", "a"],
        ["run"],
        ["x"],
    ],
)
def test_wrong_usage(arguments):
    assert hvd_debug(*arguments).returncode == 2


def test_doctor_reads_a_child_and_a_real_horovod():
    done = hvd_debug("doctor", "--python", PYTHON)
    assert done.returncode == 0
    assert "ok       A job under run or sidecar" in done.stdout
    assert "ok       Horovod's queue" in done.stdout


def test_doctor_fails_when_it_cannot_read():
    done = knowing_no_python("doctor", env={**os.environ, "HVD_DEBUG_RUNTIME_DIR": "/proc"})
    assert done.returncode == 1
    assert "failed   A job started without us: its Python is not a CPython from" in done.stdout


def test_shell_completion():
    words = {
        "_HVD_DEBUG_COMPLETE": "bash_complete",
        "COMP_WORDS": "hvd-debug sn",
        "COMP_CWORD": "1",
    }
    assert hvd_debug(env={**os.environ, **words}).stdout == "plain,snapshot\n"


def test_a_thin_snapshot_prints_what_the_full_one_does_and_only_for_the_job_that_is_meant(
    run, start
):
    job = run(mpirun(2, "late_rank.py", "mpi4py", 1), stall_after=3600)
    job.hang()
    main = [sys.executable, "-X", "importtime", f"{HVD_DEBUG}-main", "snapshot", "--stall-after=2"]

    def look(pid, *more):
        command = [*main, "--pid", str(pid), *more]
        done = subprocess.run(command, env=job.env, capture_output=True, text=True)
        return (
            done.returncode,
            # A second's sample sees a nap of half a second end once or twice.
            re.sub(r", waking \d+ times a second|[\d.]+ s|\d+%", "", done.stdout),
            "grpc" in done.stderr,
        )

    thin, full = look(job.pid), look(job.pid, "--verbose")
    assert (thin, full) == ((3, full[1], False), (3, thin[1], True))
    other = start(mpirun(2, "late_rank.py", "mpi4py", 0))
    other.hang()
    assert look(other.pid)[1].startswith("HUNG for : rank 0")
    job.supervisor().suspend()
    assert look(job.pid)[::2] == (3, True)
