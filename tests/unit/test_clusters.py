"""What `run` works out about a launch on several hosts, short of starting one."""

import json
from concurrent.futures import wait

import pytest

from hvd_debug.controller import elastic
from hvd_debug.hosts.tls import reserve
from hvd_debug.run import openmpi
from hvd_debug.run.launched_job import LaunchedJob
from hvd_debug.run.launcher_state import LauncherState
from hvd_debug.run.output import Output
from hvd_debug.run.settings import Settings
from hvd_debug_daemon.inrank import rendezvous
from hvd_debug_proto import parts
from hvd_debug_proto.report_pb2 import Horovod
from hvd_debug_proto.service_pb2 import STACKS
from hvd_debug_proto.snapshot_pb2 import Snapshot

LIST = "OMPI_MCA_mca_base_env_list"


def test_no_value_that_open_mpi_garbles_is_handed_to_it():
    for _ in range(20):  # a signature's length, and so the padding, varies
        port = reserve()
        port.reservation.close()
        assert "=" not in port.certificate
    added = openmpi.forwarding(["mpirun"], {"PYTHONPATH": "/runs/lr=0.1", "HVD_DEBUG_JOB": "1"})
    assert added[f"{LIST}_internal"] == "HVD_DEBUG_JOB"


def test_the_rendezvous_is_where_the_ranks_were_told_to_meet():
    cluster = {"chief": ["far:7"], "worker": ["near:8"]}
    config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": 0}})
    assert rendezvous.of({"MASTER_ADDR": "far", "MASTER_PORT": "7"}, []) == "far:7"
    assert rendezvous.of({"TF_CONFIG": config}, []) == "far:7"
    assert rendezvous.of({}, ["train.py", "--dist-url", "tcp://far:7"]) == "far:7"
    assert rendezvous.of({}, ["train.py", "--coordinator_address=far:7"]) == "far:7"
    assert rendezvous.of({"TF_CONFIG": "{"}, ["train.py", "--cache", "far:7"]) == ""


def settled(*workers):
    """Each is (rank, size, state). Returns the places that count, and the snapshot."""
    snapshot = Snapshot()
    key = parts.add_variables(snapshot.parts, {"HOROVOD_ELASTIC": "1"})
    for rank, size, state in workers:
        report = snapshot.reports.add(identity={"rank": rank, "world_size": size}, environment=key)
        report.horovod.phase = Horovod.STARTING if state in ("new", "resets") else Horovod.RUNNING
        report.progress.seen = state != "new"
        if state == "ended":
            report.ending.gone = True
        elif state == "stuck":
            report.horovod.phase = Horovod.SHUT_DOWN
    elastic.settle(snapshot)
    return sorted((r.identity.rank, r.identity.world_size) for r in snapshot.reports), snapshot


def test_new_and_removed_workers_are_not_part_of_an_elastic_job():
    running = [(0, 2, "runs"), (1, 2, "runs")]
    places, snapshot = settled((2, 3, "new"), (1, 2, "new"), (0, 4, "ended"), *running)
    assert (places, snapshot.job.world_size) == ([(0, 2), (1, 2)], 2)
    assert all(report.horovod.phase == Horovod.RUNNING for report in snapshot.reports)


def test_a_reset_shows_no_wait_unless_a_worker_stays_out_of_it():
    places, snapshot = settled((0, 3, "ended"), (1, 3, "resets"), (2, 3, "resets"))
    assert not places
    assert "resetting" in snapshot.absences[0].gap.why
    assert not settled((0, 2, "new"), (1, 2, "new"))[0]  # their training was too short to be seen
    assert settled((0, 2, "resets"), (1, 2, "stuck"))[0] == [(0, 2), (1, 2)]


@pytest.mark.parametrize(
    ("command", "asked"),
    [
        ("python train.py -f vocab.txt --host x", []),
        ("mpirun -np 2 python train.py -f vocab.txt --host x", []),
        ("mpirun -np 2 --host far python train.py -f vocab.txt --host x", ["far"]),
    ],
)
def test_ssh_is_called_only_on_the_launchers_own_hosts(command, asked, tmp_path, monkeypatch):
    (tmp_path / "vocab.txt").write_text("cat\ndog\n")
    (tmp_path / "asked").touch()
    (tmp_path / "ssh").write_text('#!/bin/sh\nuntil [ "$1" = -- ]; do shift; done; echo $2 >>asked')
    (tmp_path / "ssh").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    job = LaunchedJob(Settings(command.split()), "job", None, Output([]), LauncherState())
    job._registry.joined_at -= 100
    job.refresh()
    wait(job.hosts._lacks_us.values())
    assert (tmp_path / "asked").read_text().split() == asked


def test_a_server_that_cannot_start_says_so(tmp_path, capfd):
    (tmp_path / "grpc.sock").mkdir()
    LaunchedJob(Settings(["train"]), "job", None, Output([]), LauncherState()).serve(
        str(tmp_path), print
    )
    assert "cannot listen for sidecars" in capfd.readouterr().err


def test_a_folder_that_the_job_has_removed_is_done_without(tmp_path, capfd):
    job = LaunchedJob(Settings(["train"]), "job", None, Output([]), LauncherState())
    job.serve(str(tmp_path / "gone"), print)
    assert not job.look(STACKS).reports and not capfd.readouterr().err
