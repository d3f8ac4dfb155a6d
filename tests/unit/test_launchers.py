"""Reading a launch command, and the rank that a launcher's variables give a process."""

import os
import re
import shlex
import socket
import subprocess
import sys

import pytest

from hvd_debug import launcher_args, network
from hvd_debug.discovery import Job, RankProcess
from hvd_debug.hosts.shares import describe
from hvd_debug.monitor.meeting_place import meeting_place
from hvd_debug.run import compiled_ranks, openmpi
from hvd_debug_daemon.inrank import launchers
from hvd_debug_daemon.probes import environment

LIST = "OMPI_MCA_mca_base_env_list"


@pytest.mark.parametrize(
    ("command", "variables", "is_one_host"),
    [
        ("horovodrun -np 4 python train.py", {}, True),
        ("env A=1 /usr/bin/mpirun.openmpi -H localhost:4 python train.py", {}, True),
        ("python3 -m torch.distributed.run --nnodes 2 train.py", {}, True),
        ("python train.py", {"SLURM_JOB_NODELIST": "n1", "SLURMD_NODENAME": "n1"}, True),
        ("horovodrun -np 4 -H localhost:2,far:2 python train.py", {}, False),
        ("horovodrun --host-discovery-script d.sh python train.py", {}, False),
        ("horovodrun --mpi-args='--hostfile h' python train.py", {}, False),
        ("mpiexec -f hosts python train.py", {}, False),
        ("mpirun --mca orte_default_hostfile h python train.py", {}, False),
        ("mpirun python train.py", {"OMPI_MCA_orte_default_hostfile": "/etc/mpi/hostfile"}, False),
        ("env HYDRA_HOST_FILE=h mpirun python train.py", {}, False),
        ("mpirun python train.py", {"SLURM_JOB_NODELIST": "n1"}, False),
        ("srun python train.py", {}, False),
        ("bash train.sh", {}, False),
    ],
)
def test_only_a_plain_launch_counts_as_one_host(command, variables, is_one_host):
    assert launcher_args.is_one_host(shlex.split(command), variables) == is_one_host


@pytest.mark.parametrize(
    "launch",
    [
        "python train.py",
        "python -X faulthandler -m train",
        "mpirun -np 2 python train.py",
        "mpirun -np 2 --oversubscribe /only/on/the/nodes/solver",
        "mpirun --a-future-flag python3.12 train.py",
        "mpirun --a-future-flag /bin/true",
        "mpirun -np 2 --mca btl self,tcp -x A --map-by node solver",
        "mpiexec -genv A 1 -env B=2 -l -n 2 solver",
        "mpiexec -n 1 reader --host y : -n 2 solver",
        "horovodrun -np 2 --gloo train",
        "horovodrun -np 2 train : -H y",
        "python -m horovod.runner.launch -np 2 -- train",
        "torchrun --nproc-per-node 2 train.py",
    ],
)
def test_the_programs_options_are_not_the_launchers(launch, tmp_path):
    (tmp_path / "vocab.txt").write_text("cat\ndog\n")
    own = f"--host x -f {tmp_path}/vocab.txt -H z --config-file c --tune --rankfile r"
    command = shlex.split(f"{launch} {own}")
    assert launcher_args.other_hosts(command) == []
    assert launcher_args.is_one_host(command, {})
    if launcher_args.starts_every_rank(command):
        assert f"{LIST}_internal" in openmpi.forwarding(command, {"HVD_DEBUG_JOB": "1"})


@pytest.mark.parametrize("launch", ["srun python train.py", "bash train.sh", "./solver"])
def test_no_host_is_read_from_any_other_command(launch):
    assert launcher_args.other_hosts([*launch.split(), "--host", "x"]) == []


@pytest.mark.parametrize(
    "command",
    [
        "horovodrun --verbose -np 4 -H a:2,b:2 python train.py --host x",
        "horovodrun --start-timeout 300 --timeline-filename /t.json --hosts=a:2,b:2 train",
        "horovodrun -Ha:2,b:2 train",
        "python -u /opt/bin/horovodrun -H a,localhost,b train",
        "env A=1 mpirun --bind-to none --mca pml ob1 --tag-output --host a,b solver",
        "mpiexec -launcher-exec /bin/true -hosts a,b solver",
        "mpiexec -n 1 -host a reader --host x : -n 2 -host b solver -H y",
    ],
)
def test_the_launchers_own_hosts_are_found(command):
    assert launcher_args.other_hosts(command.split()) == ["a", "b"]
    assert not launcher_args.is_one_host(command.split(), {})


@pytest.mark.parametrize(
    "command", ["env", "env A=1", "mpirun", "mpirun -H", "mpirun a :", "python"]
)
def test_an_incomplete_command_names_no_host(command):
    assert launcher_args.other_hosts(command.split()) == []


@pytest.mark.parametrize(("start", "end"), [("", "\n"), ("\ufeff", "\r\n")])
def test_hosts_are_read_from_a_host_file(start, end, tmp_path):
    lines = ["far1 slots=2", "# rack 2", "far2:4", "", "localhost", "far1"]
    (tmp_path / "hosts").write_bytes((start + end.join(lines)).encode())
    command = ["mpirun", "--hostfile", str(tmp_path / "hosts")]
    assert launcher_args.other_hosts(command) == ["far1", "far2"]


def test_open_mpis_variables_never_clash_with_the_users(tmp_path):
    ours = {"HVD_DEBUG_JOB": "1"}
    (tmp_path / "job.sh").write_text("mpirun --mca mca_base_env_list A python train.py\n")
    for command in (
        ["sh", str(tmp_path / "job.sh")],
        ["mpirun", "--tune", "file"],
        ["mpirun", "--mca", "mca_base_env_list", "A", "solver"],
        ["env", f"{LIST}=A", "mpirun", "-np", "2", "solver"],
        ["horovodrun", "--mpi-args=--tune file", "train"],
    ):
        assert not any(name.startswith(LIST) for name in openmpi.forwarding(command, ours))
    added = openmpi.forwarding(["mpirun"], {**ours, LIST: "PYTHONPATH=/theirs;A"})
    assert added[LIST] == "PYTHONPATH=/theirs;A;HVD_DEBUG_JOB"
    assert f"{LIST}_internal" not in added
    assert f"{LIST}_internal" in openmpi.forwarding([sys.executable, "fine-tune.py"], ours)


@pytest.mark.parametrize(
    "command",
    [
        "mpirun -H a,b -np 2 * ./solver --host x",
        "mpirun -H a,b --oversubscribe -- * ./solver",
        "mpiexec -hosts a,b -n 1 * cat -n : -n 1 python train.py : -n 2 * ./solver",
        "srun -n4 --exclusive * ./solver",
        "mpirun -np 2 ./solver",  # it is read directly
        "mpirun -H a,b python train.py",
        "mpirun -H a,b nice python train.py",
        "mpirun -H a,b hvd-debug sidecar -- ./solver",
        "mpirun -H a,b ./script",
        "mpirun -H a,b ./missing",
        "mpirun -H a,b solver",  # only mpirun looks in the current folder
        "mpirun -H a,b --a-future-option ./solver",
        "mpirun -H a,b --a-future-flag nice ./solver",
        "mpirun -H a,b --preload-binary ./solver",
        "mpirun -H a,b -wdir /data ./solver",
        "mpirun -H a,b -x LD_PRELOAD=tool.so ./solver",
        "srun --bcast=/tmp/solver ./solver",
        "srun --prolog ./solver cat",
        "horovodrun -H a,b ./solver",
        "sh -c ./solver",
    ],
)
def test_a_sidecar_goes_only_before_what_is_surely_a_compiled_rank(command, tmp_path, monkeypatch):
    """`*` marks where."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(compiled_ranks, "_YAMA", "none")
    (tmp_path / "solver").symlink_to("/bin/cat")
    (tmp_path / "script").write_text("#!/bin/sh\n")
    (tmp_path / "script").chmod(0o755)
    changed = compiled_ranks.with_sidecars(command.replace("* ", "").split(), {"PATH": "/usr/bin"})
    assert re.sub(r"/bin/bash .*?/hvd-debug", "*", " ".join(changed)) == command


def test_a_compiled_rank_runs_as_before_on_a_host_without_us(monkeypatch):
    monkeypatch.setattr("sys.argv", ["/not/installed/hvd-debug"])
    changed = compiled_ranks.with_sidecars(["srun", "/bin/echo", "a  b", "$0"], {})
    assert changed[1] == "/bin/bash"
    assert subprocess.check_output(changed[1:]) == b"a  b $0\n"


def test_this_host_is_known_by_each_of_its_names():
    own = ["localhost", "127.0.1.1", "::1", "::ffff:127.0.0.1", socket.gethostname()]
    assert all(map(network.is_this_host, own + network.own_addresses()))
    assert not any(map(network.is_this_host, ["far", "me@localhost", "2001:db8::1", ""]))


def pals(rank, job):
    return {"PALS_RANKID": rank, "PALS_APID": job, "PMIX_RANK": rank, "PALS_LOCAL_SIZE": "2"}


def pals_with_cray_pmi(rank, job):
    return {"PALS_RANKID": rank, "PALS_APID": job, "PMI_RANK": rank, "PMI_SIZE": "4"}


def jsrun(rank, job):
    return {"JSM_NAMESPACE_RANK": rank, "JSM_NAMESPACE_SIZE": "4", "PMIX_NAMESPACE": job}


def intel_mpi(rank, job):
    return {"PMI_RANK": rank, "PMI_SIZE": "4", "I_MPI_HYDRA_UUID": job, "I_MPI_PIN_INFO": rank}


def pmix(rank, job):
    return {"PMIX_RANK": rank, "PMIX_NAMESPACE": job}


@pytest.mark.parametrize(
    ("launcher", "size"),
    [(pals, 0), (pals_with_cray_pmi, 4), (jsrun, 4), (intel_mpi, 4), (pmix, 0)],
)
def test_a_launchers_variables_give_the_rank_and_the_job(launcher, size):
    def keys(rank, job):
        variables = launcher(str(rank), job)
        with subprocess.Popen(["/bin/cat"], env=variables, stdin=-1, stdout=-1) as child:
            os.write(child.stdin.fileno(), b"up\n")
            child.stdout.readline()
            assert vars(launchers.place_of(child.pid)) == vars(
                launchers.Place(rank, size, child.pid)
            )
            assert environment.read(child.pid) == ({}, variables)
        process = RankProcess(rank, size, 1, 0, 0, None, variables)
        return list(describe(Job("id", 1, [], 0, [process])).keys)

    assert keys(0, "7") == keys(2, "7") != keys(2, "8")


OPEN_MPI_4 = "138543104.0;tcp://192.0.2.2,10.0.0.2:59025;tcp6://[fd00::2]:36585"


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        (f"OMPI_COMM_WORLD_SIZE=2 OMPI_MCA_orte_hnp_uri={OPEN_MPI_4}", "192.0.2.2:59025"),
        ("OMPI_COMM_WORLD_SIZE=2 PMIX_NAMESPACE=prterun-gpu-7-25809@1", "gpu-7:25809"),
        ("HOROVOD_SIZE=2 HOROVOD_GLOO_RENDEZVOUS_ADDR=n1 HOROVOD_GLOO_RENDEZVOUS_PORT=20", "n1:20"),
        ("WORLD_SIZE=2 MASTER_ADDR=n1 MASTER_PORT=29500", "n1:29500"),
        ("SLURM_STEP_NUM_TASKS=2 SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NODELIST=n[3]", "n3:70"),
        ("JSM_NAMESPACE_SIZE=2 LSB_JOBID=41 PMIX_NAMESPACE=3", ""),
    ],
)
def test_a_jobs_meeting_place_follows_from_its_launcher(variables, place):
    environment = dict(word.split("=") for word in variables.split())
    assert meeting_place(RankProcess(0, 2, 1, 0, 0, None, environment)) == place
