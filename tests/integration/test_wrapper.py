"""`run` stands in for the launcher: output, input, signals and exit status pass unchanged."""

import hashlib
import os
import pty
import signal
import subprocess
import sys

import psutil
import pytest

from tests.harness import HVD_DEBUG, PYTHON, hvd_debug, until

COUNTS_SIGNALS = """
import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
print("ready", sys.stdout.isatty(), flush=True)
while (got := signal.sigwait(signal.valid_signals())) != signal.SIGUSR2:
    print("got", int(got), flush=True)
"""


def supervisor_of(job):
    children = until(lambda: len(found := psutil.Process(job.pid).children()) == 2 and found)
    return min(children, key=lambda child: child.pid)


def test_input_output_and_status_pass_through_untouched(tmp_path):
    done = hvd_debug(
        "run", "sh", "-c", "cat; echo oops >&2; exit 7", input="a\r\n\x1b[1mb", cwd=tmp_path
    )
    assert (done.returncode, done.stdout, done.stderr) == (7, "a\n\x1b[1mb", "oops\n")
    assert not list(tmp_path.iterdir())


def test_heavy_output_of_both_streams_keeps_its_order(run):
    script = "import os\nfor n in range(100_000): os.write(1 + n % 2, b'%d\\xff\\n' % n * 20)"
    job = run([sys.executable, "-c", script])
    assert job.wait() == 0
    expected = b"".join(b"%d\xff\n" % n * 20 for n in range(100_000))
    assert (
        hashlib.sha1((job.folder / "output").read_bytes()).digest()
        == hashlib.sha1(expected).digest()
    )


def test_a_death_by_signal_is_passed_on_as_one(run):
    assert run(["sh", "-c", "kill -TERM $$"]).wait() == -signal.SIGTERM


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_each_signal_arrives_exactly_once(run, send):
    job = run([sys.executable, "-c", COUNTS_SIGNALS]).says("ready")
    sent = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1]
    for number in sent:
        send(job.pid, number)
        job.says(f"got {int(number)}\n")
    send(job.pid, signal.SIGUSR2)
    assert job.wait() == 0
    assert job.output.splitlines()[1:] == [f"got {int(number)}" for number in sent]


def test_ctrl_c_on_a_terminal_arrives_once_and_the_job_sees_a_terminal():
    pid, terminal = pty.fork()
    if pid == 0:
        os.execv(HVD_DEBUG, [HVD_DEBUG, "run", "--", sys.executable, "-c", COUNTS_SIGNALS])
    with open(terminal, "r+b", buffering=0) as screen:
        assert screen.readline() == b"ready True\r\n"
        screen.write(b"\x03")
        assert screen.readline().endswith(b"got 2\r\n")
        os.kill(pid, signal.SIGUSR1)
        assert screen.readline() == b"got 10\r\n"
        os.kill(pid, signal.SIGUSR2)
        assert os.waitpid(pid, 0)[1] == 0


def test_the_job_reads_the_terminal():
    pid, terminal = pty.fork()
    if pid == 0:
        os.execv(HVD_DEBUG, [HVD_DEBUG, "run", "--", "sh", "-c", "read word; echo got $word"])
    with open(terminal, "r+b", buffering=0) as screen:
        screen.write(b"this\n")
        assert [screen.readline(), screen.readline()] == [b"this\r\n", b"got this\r\n"]
        assert os.waitpid(pid, 0)[1] == 0


def test_ctrl_z_stops_the_job_and_fg_resumes_it(run):
    job = run(["sh", "-c", "echo $$ > pid; echo ready; until [ -e release ]; do :; done"]).says(
        "ready"
    )
    launcher = psutil.Process(int((job.folder / "pid").read_text()))
    os.kill(job.pid, signal.SIGTSTP)
    until(lambda: {launcher.status(), psutil.Process(job.pid).status()} == {psutil.STATUS_STOPPED})
    os.kill(job.pid, signal.SIGCONT)
    job.release()
    assert job.wait() == 0


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_stopped_controller_blocks_no_output(run, runtime_dir, number):
    job = run(["sh", "-c", "until [ -e release ]; do sleep 0.05; done; seq 2000000; exit 5"])
    supervisor_of(job).send_signal(number)
    job.release()
    assert job.wait() == 5
    assert len(job.output.splitlines()) == 2_000_000
    until(lambda: not job.processes())
    assert not list(runtime_dir.iterdir())


def test_what_the_launcher_leaves_running_can_still_write(run):
    job = run(["sh", "-c", "(until [ -e release ]; do sleep 0.05; done; echo late) &"])
    assert job.wait() == 0
    job.release()
    until(lambda: job.output == "late\n")


def test_a_reader_that_leaves_breaks_the_pipe_as_it_would_without_us(run):
    job = run(["yes"], stdout=subprocess.PIPE)
    job.process.stdout.read(10)
    job.process.stdout.close()
    assert job.wait() == -signal.SIGPIPE


@pytest.mark.parametrize("form", ["run", "sidecar"])
def test_a_missing_launcher_gets_one_sentence(form):
    done = hvd_debug(form, "--", "horovodrn", "-np", "4")
    assert done.returncode == 1
    assert done.stderr.startswith("Error: The command horovodrn was not found. Activate")
    assert done.stderr.count("\n") == 1


def test_an_existing_sitecustomize_still_runs_and_ours_leaves_the_path(run, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MINE = True")
    check = "import sys, sitecustomize; print(sitecustomize.MINE, 'bootstrap' in str(sys.path))"
    job = run(["env", "PMI_RANK=0", PYTHON, "-c", check], env={"PYTHONPATH": str(tmp_path)})
    assert (job.wait(), job.output) == (0, "True False\n")
