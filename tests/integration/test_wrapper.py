"""A job fares the same under `run` as without: signals, terminal, files, variables and status.

Each scenario takes the words to put before its command, and returns what a user would notice.
"""

import contextlib
import os
import shlex
import signal
import subprocess
import sys

import psutil
import pytest

from tests.cluster import need
from tests.harness import (
    HOROVOD,
    HVD_DEBUG,
    JOBS,
    PYTHON,
    ROOT,
    causes,
    children_but_relays,
    hvd_debug,
    mpirun,
    until,
)
from tests.side_by_side import (
    EVERY_FORM,
    PLAIN_AND_RUN,
    RUN,
    SIDECAR,
    UNTIL_RELEASED,
    on_a_terminal,
    read_until,
)

# A launcher with one worker. Both print each signal that they get, until SIGRTMIN.
COUNTS_SIGNALS = """
import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {signal.SIGCHLD})
worker = os.fork()
name = "launcher" if worker else "worker"
os.write(1, f"{name} ready {os.isatty(1)}\\n".encode())
while (got := signal.sigwait(signal.valid_signals() - {signal.SIGCHLD})) != signal.SIGRTMIN:
    os.write(1, f"{name} got {signal.Signals(got).name}\\n".encode())
if worker:
    os.kill(worker, signal.SIGRTMIN)
    os.wait()
"""


def started(job, prefix):
    """Waits for the wrapper's three children: the supervisor, the launcher and the witness."""
    until(lambda: not prefix or len(children_but_relays(job.pid)) == 3)
    return job


def launcher_of(job):
    return psutil.Process(int((job.folder / "pid").read_text()))


def to_the_command(job, number):
    os.kill(job.pid, number)


def to_the_group(job, number):
    os.killpg(job.pid, number)


def to_every_process(job, number):
    for process in job.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def as_pkill_would(job, number):
    for process in job.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            if COUNTS_SIGNALS in process.cmdline():
                process.send_signal(number)


@PLAIN_AND_RUN
@pytest.mark.parametrize("send", [to_the_command, to_the_group, to_every_process, as_pkill_would])
def test_each_signal_arrives_once_and_only_where_it_was_sent(start, prefix, send):
    job = start([*prefix, sys.executable, "-c", COUNTS_SIGNALS]).says("worker ready")
    started(job.says("launcher ready"), prefix)
    sent = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGPWR]
    for number in sent:
        send(job, number)
        job.says(f"launcher got {number.name}\n")
    os.kill(job.pid, signal.SIGRTMIN)  # the highest number, so it is passed on last
    assert job.wait() == 0
    receivers = ["launcher"] if send is to_the_command else ["launcher", "worker"]
    expected = [f"{name} got {number.name}" for name in receivers for number in sent]
    assert sorted(job.output.splitlines()[2:]) == sorted(expected)


@PLAIN_AND_RUN
def test_a_batch_scripts_trap_runs_and_its_command_lives_on(start, prefix):
    script = f"trap 'touch release' USR1; sh -c '{UNTIL_RELEASED}; exit 9' & wait; wait $!"
    job = started(start([*prefix, "bash", "-c", script]).says("ready"), prefix)
    os.kill(job.pid, signal.SIGUSR1)
    assert job.wait() == 9


@PLAIN_AND_RUN
def test_a_signal_that_the_job_sends_to_its_parent_reaches_that_parent(start, prefix):
    command = shlex.join([*prefix, "sh", "-c", f"kill -USR1 $PPID; {UNTIL_RELEASED}; exit 9"])
    job = start(["bash", "-c", f"trap 'touch release' USR1; {command} & wait; wait $!"])
    assert job.wait() == 9


@PLAIN_AND_RUN
def test_a_group_signal_reaches_a_launcher_that_makes_its_own_group(start, prefix):
    job = start([*prefix, "timeout", "600", "sh", "-c", UNTIL_RELEASED]).says("ready")
    children = psutil.Process(started(job, prefix).pid).children
    until(lambda: not prefix or all(os.getpgid(child.pid) != job.pid for child in children()))
    os.killpg(job.pid, signal.SIGTERM)
    assert job.wait() == -signal.SIGTERM


@PLAIN_AND_RUN
@pytest.mark.parametrize("send", [to_the_command, to_the_group])
def test_sigkill_ends_the_launcher_and_leaves_nothing(start, runtime_dir, prefix, send):
    job = started(start([*prefix, "sh", "-c", UNTIL_RELEASED]).says("ready"), prefix)
    send(job, signal.SIGKILL)
    assert job.wait() == -signal.SIGKILL
    until(lambda: not job.processes())
    assert not list(runtime_dir.iterdir())


@PLAIN_AND_RUN
@pytest.mark.parametrize("resume", [to_the_command, to_the_group])
def test_sigstop_to_the_group_stops_the_job(start, prefix, resume):
    program = "import os, time\nprint(os.getpid(), file=open('pid', 'w'), flush=True)\n"
    program += "print('ready', flush=True)\nwhile not os.path.exists('release'): time.sleep(0.05)"
    job = started(start([*prefix, sys.executable, "-c", program]).says("ready"), prefix)
    os.killpg(job.pid, signal.SIGSTOP)
    until(lambda: launcher_of(job).status() == psutil.STATUS_STOPPED)
    job.release()
    resume(job, signal.SIGCONT)
    assert job.wait() == 0


@PLAIN_AND_RUN
def test_ctrl_c_arrives_once_and_the_job_sees_a_terminal(prefix):
    with on_a_terminal([*prefix, sys.executable, "-c", COUNTS_SIGNALS]) as (pid, screen):
        assert all(screen.readline().endswith(b"ready True\r\n") for _ in range(2))
        until(lambda: not prefix or len(children_but_relays(pid)) == 3)
        screen.write(b"\x03")
        assert all(screen.readline().endswith(b"got SIGINT\r\n") for _ in range(2))
        os.kill(pid, signal.SIGUSR1)
        assert screen.readline() == b"launcher got SIGUSR1\r\n"
        os.kill(pid, signal.SIGRTMIN)


@PLAIN_AND_RUN
def test_ctrl_z_and_fg_in_a_shell_and_a_prompt_on_dev_tty(prefix):
    asks = "echo ready; read a; read b </dev/tty; echo got $a $b >/dev/tty"
    script = f'{shlex.join([*prefix, "sh", "-c", asks])}; echo "status $?"; fg >/dev/null'
    with on_a_terminal(["bash", "-mc", script]) as (pid, screen):
        read_until(screen, b"ready")
        until(lambda: not prefix or len(psutil.Process(pid).children(recursive=True)) == 4)
        screen.write(b"\x1a")
        read_until(screen, b"status %d" % (128 + signal.SIGTSTP))
        screen.write(b"one\ntwo\n")
        read_until(screen, b"got one two")


@EVERY_FORM
@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("sh -c 'test ! -e /dev/fd/1' >&-", 0),
        ("sh -c 'test ! -e /dev/fd/0 -a ! -e /dev/fd/2 || exit 1; exit 4' <&- 2>&-", 4),
        ("./no-shebang", 7),
        ("./not-executable", 126),
        ("/tmp", 126),
        ("no-such-program", 127),
        ("sh -c 'kill -TERM $$'; exit $?", 143),
        ("sync /dev/stdout >log", 0),
        ("sh -c 'echo x' >/dev/full", 1),
        ("bash -c 'exported'", 5),
    ],
)
def test_what_shells_do(start, tmp_path, prefix, line, status):
    (tmp_path / "job0").mkdir()
    (tmp_path / "job0" / "not-executable").write_text("exit 7\n")
    (tmp_path / "job0" / "no-shebang").write_text("[[ -n bash ]] && exit 7\n")
    (tmp_path / "job0" / "no-shebang").chmod(0o755)
    script = f"exported() {{ return 5; }}; export -f exported; {shlex.join(prefix)} {line}"
    job = start(["bash", "-c", script])
    assert job.wait() == status, job.output
    assert "Traceback" not in job.output


@PLAIN_AND_RUN
def test_a_full_disk_under_the_output_reaches_the_job(start, tmp_path, prefix):
    need(subprocess.run(["unshare", "--mount", "true"]).returncode == 0, "needs root, to mount")
    command = shlex.join([*prefix, "head", "-c", "99999", "/dev/zero"])
    script = f"mkdir small && mount -t tmpfs -o size=4k tmpfs small && {command} >small/log"
    job = start(["unshare", "--mount", "sh", "-c", script])
    assert (job.wait(), "No space left on device" in job.output) == (1, True)


@PLAIN_AND_RUN
def test_over_1024_inherited_files_reach_the_job(prefix):
    script = 'ulimit -n 2048; for n in {3..1100}; do eval "exec $n</dev/null"; done; exec "$@"'
    count = ["sh", "-c", "ls /proc/self/fd | wc -l"]  # the shell itself may still hold the pipe
    assert subprocess.check_output(["bash", "-c", script, "-", *prefix, *count]) == b"1102\n"


@PLAIN_AND_RUN
def test_a_file_that_the_job_closes_is_closed(start, prefix):
    read, write = os.pipe()
    job = start([*prefix, "bash", "-c", f"exec {write}>&-; {UNTIL_RELEASED}"], pass_fds=[write])
    os.close(write)
    with open(read) as pipe:
        assert pipe.read() == ""
    job.release()
    assert job.wait() == 0


@pytest.mark.parametrize("prefix", [RUN, SIDECAR], ids=["run", "sidecar"])
def test_the_job_gets_its_own_variables_and_ours(tmp_path, prefix):
    theirs = {"PYTHONHOME": "/nowhere", "PYTHON_GIL": "0", "PS1": "> ", "odd-name": "a\nb"}
    theirs |= {"PYTHONPATH": str(tmp_path), "PATH": os.environ["PATH"]}
    printed = subprocess.check_output([*prefix, "env", "-0"], env=theirs, text=True)
    got = dict(entry.split("=", 1) for entry in printed.split("\0")[:-1])
    got["PYTHONPATH"] = got["PYTHONPATH"].partition("bootstrap:")[2]
    # Ours are named so, or tell Open MPI to pass those on.
    assert {k: v for k, v in got.items() if "HVD_DEBUG_" not in k + v} == theirs


def test_the_jobs_pythonhome_and_protobuf_break_no_part_of_ours(run, start, tmp_path):
    (tmp_path / "google" / "protobuf").mkdir(parents=True)
    (tmp_path / "google" / "__init__.py").write_text("raise ImportError('another protobuf')")
    env = {"PYTHONHOME": str(HOROVOD), "PYTHONPATH": str(tmp_path), "PYTHONWARNINGS": "error"}
    hangs = "from mpi4py import MPI; import time\ntime.sleep(600 * MPI.COMM_WORLD.rank)\n"
    job = run(["mpirun", "-np", "2", "python", "-c", hangs + "MPI.COMM_WORLD.Barrier()"], env=env)
    verdict = job.verdict()
    assert (verdict["findings"][0]["ranks"], verdict["unseen"]) == ([1], [])
    doctor = start([HVD_DEBUG, "doctor", "--python", "true"], env=env)
    assert doctor.wait() == 0, doctor.output


def test_an_installation_on_pythonpath_keeps_it(tmp_path):
    (tmp_path / "hvd_debug").mkdir()
    (tmp_path / "hvd_debug" / "__init__.py").touch()
    (tmp_path / "hvd_debug" / "entry.py").write_text("def main(): print('from PYTHONPATH')")
    done = hvd_debug(env={**os.environ, "PYTHONPATH": f"/nowhere:{tmp_path}"})
    assert done.stdout == "from PYTHONPATH\n"


def test_a_job_that_succeeds_while_we_still_load_leaves_nothing(run, tmp_path, runtime_dir):
    (tmp_path / "hvd_debug").symlink_to(ROOT / "client" / "hvd_debug")  # so our path stays set
    (tmp_path / "grpc.py").write_text(
        f"import os, time\nopen(f'{tmp_path}/loading{{os.getpid()}}', 'w'); time.sleep(600)"
    )
    rank = ["env", "PMI_RANK=0", "PMI_SIZE=1", sys.executable, str(JOBS / "plain_rank.py")]
    job = run(rank, env={"PYTHONPATH": str(tmp_path)}).armed()
    until(lambda: len(list(tmp_path.glob("loading*"))) == 2, "the supervisor and the sidecar")
    job.release()
    assert (job.wait(), job.output, job.processes()) == (0, "", [])
    assert not list(runtime_dir.iterdir())


def test_the_job_starts_when_we_cannot_watch_it():
    script = 'ulimit -n 8; exec "$@"'  # enough for a Python, but not for our pipes
    command = ["sh", "-c", script, "-", *RUN, "sh", "-c", "echo $HVD_DEBUG_JOB.; exit 7"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (7, ".\n")
    assert done.stderr.startswith("hvd-debug: the job runs unwatched: ")
    assert done.stderr.count("\n") == 1


def test_input_output_and_status_pass_through_untouched(tmp_path):
    done = hvd_debug(
        "run", "sh", "-c", "cat; echo oops >&2; exit 7", input="a\r\n\x1b[1mb", cwd=tmp_path
    )
    assert (done.returncode, done.stdout, done.stderr) == (7, "a\n\x1b[1mb", "oops\n")
    assert not list(tmp_path.iterdir())


def test_a_death_by_signal_is_passed_on_as_one(run):
    assert run(["sh", "-c", "kill -TERM $$"]).wait() == -signal.SIGTERM


@pytest.mark.parametrize("form", ["run", "sidecar"])
def test_a_missing_launcher_gets_one_sentence(form):
    done = hvd_debug(form, "--", "horovodrn", "-np", "4")
    assert done.stderr.startswith("hvd-debug: horovodrn: not found. Activate")
    assert done.stderr.count("\n") == 1


def test_an_existing_sitecustomize_still_runs_and_ours_leaves_the_path(run, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MINE = True")
    check = "import sys, sitecustomize; print(sitecustomize.MINE, 'bootstrap' in str(sys.path))"
    job = run(["env", "PMI_RANK=0", PYTHON, "-c", check], env={"PYTHONPATH": str(tmp_path)})
    assert (job.wait(), job.output) == (0, "True False\n")


def test_our_log_goes_to_standard_error_or_to_a_file_for_each_process(start, tmp_path):
    rank = ["env", "PMI_RANK=0", "PMI_SIZE=1", sys.executable, "-c", "raise SystemExit(3)"]
    job = start([HVD_DEBUG, "run", "--verbose", "--", *rank], env={"HVD_DEBUG_LOG": "logs"})
    assert job.wait() == 3
    assert "the launcher ended with status 3" in job.output
    logs = {file.name.partition("-")[0]: file.read_text() for file in job.folder.glob("logs/*")}
    assert "the launcher ended with status 3" in logs["command"]
    assert "the job has ended with status 3" in logs["supervisor"]
    assert "the job has ended" not in logs["command"]


@pytest.mark.parametrize("prefix", [RUN, SIDECAR], ids=["run", "sidecar"])
@pytest.mark.parametrize("ignored", ["", "PIPE", "XFSZ CHLD", "HUP INT QUIT TERM TSTP USR1 PIPE"])
def test_the_job_ignores_the_signals_that_its_shell_ignored(prefix, ignored):
    def masks(*words):
        script = f"trap '' {ignored or 'EXIT'}; exec \"$@\" grep 'Sig[IB]' /proc/self/status"
        return subprocess.check_output(["bash", "-c", script, "-", *words])

    assert masks(*prefix) == masks()


def test_sigterm_reaches_a_stalled_job_while_the_supervisor_cannot_act(run):
    job = run(mpirun(2, "late_rank.py", "mpi4py", 1), stall_after=600, on_hang="report")
    job.hang(stall_after=6)
    job.supervisor().suspend()
    launcher = next(one for one in job.processes() if one.cmdline()[:1] == ["mpirun"])
    job.process.terminate()
    until(lambda: not launcher.is_running())
    job.supervisor().resume()
    assert causes(job.verdict()) == [("lagging", [1])]
