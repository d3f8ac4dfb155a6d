"""Host names, the agent's line format, and matching a job's shares across hosts."""

import json
import shutil
import subprocess

import pytest

from hvd_debug.controller.remote import RemoteJob
from hvd_debug.discovery import Job, RankProcess
from hvd_debug.errors import HvdDebugError
from hvd_debug.hosts.agent import MARK, REACHED, agent_command, decode, encode
from hvd_debug.hosts.agent_link import agents_on
from hvd_debug.hosts.schedulers import allocation
from hvd_debug.hosts.shares import MultiHostJob, describe, match
from hvd_debug.hosts.shell import MAX_HOSTS, Host, host_names
from hvd_debug_proto.agent_pb2 import AgentRequest, JobShare
from hvd_debug_proto.service_pb2 import STACKS
from hvd_debug_proto.snapshot_pb2 import Absence
from tests.harness import hvd_debug


def test_hosts_are_read_as_horovodrun_and_ssh_write_them():
    entries = ["node1:2", " node1", "me@gpu-7.example.org:8", "[fd00::2]:4", "10.0.0.3"]
    assert host_names(entries) == ["node1", "me@gpu-7.example.org", "fd00::2", "10.0.0.3"]


@pytest.mark.parametrize(
    "entry",
    ["", "-v", "me@-v", "-l@a", "a b", "a;b", "$(a)", "`a`", "a\nb", "a:b", "%h", "é", "a" * 300],
)
def test_what_could_be_an_option_or_shell_code_is_no_host(entry):
    with pytest.raises(HvdDebugError, match="not a host name"):
        host_names([entry])


def test_a_bad_host_is_wrong_usage():
    done = hvd_debug("snapshot", "-H", "two words")
    assert done.returncode == 2 and "node1:2,node2:2" in done.stderr


def test_too_many_hosts_are_refused():
    with pytest.raises(HvdDebugError, match="hvd-debug run"):
        host_names([f"n{number}" for number in range(MAX_HOSTS + 1)])


@pytest.mark.parametrize(
    "job", ["slurm:", "slurm:-1", "slurm:1,2", "mpijob:-A", "mpijob:a,b", "x:1"]
)
def test_a_malformed_job_name_reaches_no_scheduler(job, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(HvdDebugError, match="does not name a job"):
        allocation(job)


@pytest.mark.parametrize(("job", "program"), [("slurm:7", "squeue"), ("mpijob:a/b", "kubectl")])
def test_a_missing_scheduler_is_named(job, program, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert allocation(job.partition(":")[2]) is None
    with pytest.raises(HvdDebugError, match=f"Cannot start {program}"):
        allocation(job)


@pytest.mark.parametrize(
    "label", ["training.kubeflow.org/job-name", "jobset.sigs.k8s.io/jobset-name"]
)
def test_a_kubernetes_jobs_pods_are_found_by_either_label(label, tmp_path, monkeypatch):
    answer = f'case "$*" in *"={label}=train "*) echo pod/a; echo pod/b;; esac'
    (tmp_path / "kubectl").write_text(f"#!/bin/sh\n{answer}\n")
    (tmp_path / "kubectl").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert [host.name for host in allocation("mpijob:train").hosts] == ["a", "b"]
    with pytest.raises(HvdDebugError, match="has no running pod"):
        allocation("mpijob:another")


def test_messages_survive_noise_and_noise_is_no_message():
    request = AgentRequest(id=3, jobs=["a"])
    line = encode(request)
    assert decode(b"\x1b[0m\xff$ " + line.replace(b"\n", b"\r\n"), AgentRequest) == request
    for noise in (
        b"",
        b"Welcome\n",
        REACHED.encode(),
        line[:-3],
        MARK.encode() + b"////",
    ):
        assert decode(noise, AgentRequest) is None


def opened(name, shell):
    """An agent that was started as ssh does, by giving `shell` a line."""
    with agents_on([Host(name, shell, "true", takes_a_line=True)]) as (agent,):
        return agent


@pytest.mark.parametrize(
    "shell", [s for s in ("sh", "bash", "zsh", "tcsh", "fish") if shutil.which(s)]
)
def test_a_login_shell_starts_the_agent_from_an_awkward_path(shell, tmp_path, monkeypatch):
    ours = tmp_path / "it's $HOME; x" / "hvd-debug"
    ours.parent.mkdir()
    ours.symlink_to(agent_command()[-1])
    monkeypatch.setattr("sys.argv", [str(ours)])
    bare = ["env", "PATH=/usr/bin:/bin", f"HOME={tmp_path}", shutil.which(shell), "-c"]
    assert opened("node2", bare).shares is not None


def test_the_agent_ignores_junk_and_ends_with_its_input():
    junk = b"\xff\n" + MARK.encode() + b"!\n" + encode(AgentRequest(id=1, jobs=["none"]))
    done = subprocess.run(agent_command(), input=junk, capture_output=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, b"")
    assert done.stdout.count(MARK.encode()) >= 3  # reached, the shares, an acknowledgement


def share(host, ranks, keys=("k",), size=4, **more):
    job = {"id": f"{host}{ranks}{more}{keys}", "world_size": size}
    return JobShare(job=job, host=host, ranks=ranks, keys=keys, **more)


def hosts_and_ranks(shares):
    return sorted(sorted((s.host, *s.ranks) for s in job.shares) for job in match(shares))


def test_shares_without_a_key_stay_apart_and_a_host_with_two_names_counts_once():
    shares = [share("a", [0], ()), share("a", [0], ()), share("b", [1], ())]
    assert hosts_and_ranks(shares) == [[("a", 0)], [("b", 1)]]


def test_masters_with_a_docker_address_in_common_stay_apart():
    masters = [
        share("a", [0], ["a", "docker", "ip-a"]),
        share("b", [0], ["b", "docker", "ip-b"]),
    ]
    others = [share("c", [1], ["ip-a"]), share("d", [1], ["ip-b"])]
    assert hosts_and_ranks(masters + others) == [[("a", 0), ("c", 1)], [("b", 0), ("d", 1)]]


def test_ranks_left_by_an_earlier_run_at_the_same_address_are_another_job():
    ages = [("a", 0, 60), ("b", 1, 9000), ("b", 1, 55)]
    shares = [share(host, [rank], age_s=age, key_is_reusable=True) for host, rank, age in ages]
    assert sorted([s.age_s for s in job.shares] for job in match(shares)) == [[55, 60], [9000]]


def keys_of(rank, variables):
    process = RankProcess(rank, 4, 1, 0, 0, None, variables)
    return list(describe(Job("id", 1, [], 0, [process])).keys)


def tf_config(rank, port):
    cluster = {"worker": [f"w{n}:{port}" for n in range(4)]}
    return {
        "TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": "worker", "index": rank}})
    }


def slurm_step(_, step):
    return {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": str(step), "SLURM_STEP_NUM_TASKS": "4"}


def torchrun_in_a_step_of_its_own(rank, port):
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": str(rank), "SLURM_STEP_NUM_TASKS": "1"}
    return {**step, "MASTER_ADDR": "192.0.2.1", "MASTER_PORT": str(port)}


def jax(_, port):
    return {"JAX_COORDINATOR_ADDRESS": f"192.0.2.1:{port}"}


@pytest.mark.parametrize("variables", [tf_config, slurm_step, torchrun_in_a_step_of_its_own, jax])
def test_a_key_is_the_same_within_a_job_and_differs_between_jobs(variables):
    assert keys_of(0, variables(0, 1)) == keys_of(3, variables(3, 1)) != keys_of(3, variables(3, 2))


@pytest.mark.parametrize(
    ("started", "commands", "cause", "host"),
    [
        (4, {"b": "false"}, Absence.GONE, ""),
        (2, {}, Absence.ELSEWHERE, ""),
        (2, {"b": "false"}, Absence.SILENT, "b"),
        (2, {"b": "false", "c": "false"}, Absence.SILENT, ""),
        (3, {"b": "false"}, Absence.ELSEWHERE, ""),  # one of them died on `a`, and which is unknown
        (2, {"b": "/no/such/program"}, Absence.ELSEWHERE, "b"),
    ],
)
def test_missing_ranks_are_placed_only_where_they_must_be(started, commands, cause, host):
    job = MultiHostJob([share("a", [0, 1], started_ranks=started)])
    snapshot = RemoteJob(job, [opened(name, [word]) for name, word in commands.items()])(STACKS)
    assert [(a.cause, a.host) for a in snapshot.absences if a.rank == 3] == [(cause, host)]
