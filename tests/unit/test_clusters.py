"""What `run` works out about a launch on several hosts, short of starting one."""

import json
import socket
from concurrent.futures import wait
from dataclasses import replace

import pytest

from hvd_debug.controller import elastic
from hvd_debug.controller.server import admission, service, trust
from hvd_debug.controller.server.leader_discovery import LeaderEndpoint, leader_endpoint
from hvd_debug.controller.server.missing import MissingRanks
from hvd_debug.controller.server.registry import RankRegistry
from hvd_debug.controller.server.tls import reserve
from hvd_debug.errors import HvdDebugError
from hvd_debug.run import openmpi
from hvd_debug_daemon.background import in_background
from hvd_debug_daemon.inrank import rendezvous
from hvd_debug_daemon.rpc import channels
from hvd_debug_proto import parts
from hvd_debug_proto.report_pb2 import Horovod, Identity, RankReport
from hvd_debug_proto.service_pb2 import Hello, ReportRequest, SidecarMessage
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


def test_runs_meet_only_with_the_same_key(monkeypatch):
    listener = socket.create_server(("127.0.0.1", 0))
    monkeypatch.setattr(LeaderEndpoint, "port", listener.getsockname()[1])
    endpoint = LeaderEndpoint("127.0.0.1", 29500, 8, b"k" * 16)
    in_background(lambda: endpoint.serve(listener, 4000, "certificate", lambda: False))
    assert endpoint.join().args == (["127.0.0.1:4000"], "certificate")
    for other in ({"key": b""}, {"key": b"x" * 16}, {"job_port": 29501}, {"world_size": 4}):
        assert replace(endpoint, **other).join() is None
    listener.shutdown(socket.SHUT_RDWR)


def test_a_key_that_others_can_read_is_refused(tmp_path, monkeypatch):
    (tmp_path / "key").write_bytes(bytes(32))
    (tmp_path / "key").chmod(0o644)
    monkeypatch.setenv("HVD_DEBUG_KEY_FILE", str(tmp_path / "key"))
    with pytest.raises(HvdDebugError, match="open to others"):
        leader_endpoint("far:7", 2)


def calls(registry, rank, size, address="", idle_s=100):
    """A sidecar connects and answers one look."""
    number = len(registry.connections())
    identity = Identity(rank=rank, world_size=size, host=address or "here")
    connection = registry.admit(
        Hello(identity=identity, root_pid=number, sender=b"%d" % number), address
    )
    connection.connect(lambda _: None)
    connection.ask(ReportRequest())
    connection.receive(SidecarMessage(report=RankReport(progress={"idle_s": idle_s}), answers=1))
    connection.joined_at -= 100
    return connection


@pytest.mark.parametrize(
    ("callers", "doubt"),
    [
        ([(0, 2), (1, 2, "a")], None),
        ([(0, 2, "a"), (1, 2, "b")], None),
        ([(0, 2), (1, 2, "a"), (5, 9, "b")], None),
        ([(0, 2), (1, 2, "a"), (1, 2, "b")], "both claim rank 1"),
        ([(0, 2, "a"), (1, 2, "a"), *((rank, 9, "b") for rank in range(9))], "and others 9"),
        ([(0, 2, "", 0.1), (1, 2, "a")], "completing on this host"),
    ],
)
def test_claims_alone_abort_a_job_only_if_nothing_contradicts_them(callers, doubt):
    registry = RankRegistry("job")
    for caller in callers:
        calls(registry, *caller)
    found = trust.doubt_about_abort(registry.connections(), 10, True)
    assert doubt in found if doubt else found is None


def test_a_claimant_gains_nothing_by_calling_itself_elastic():
    registry = RankRegistry("job")
    own = calls(registry, 0, 2)
    hello = Hello(identity=Identity(rank=0, world_size=2), sender=b"stranger", elastic=True)
    registry.admit(hello, "a").connect(lambda _: None)
    assert registry.ranks() == [own]
    assert "both claim rank 0" in trust.doubt_about_abort(registry.connections(), 10, True)


def test_a_restarted_rank_replaces_one_whose_connection_is_gone():
    registry = RankRegistry("job")
    calls(registry, 0, 1, "a").disconnect()
    restarted = calls(registry, 0, 1, "a")
    assert registry.ranks() == [restarted]


def test_one_address_is_held_to_a_number_of_streams_and_a_rate(monkeypatch):
    monkeypatch.setattr(admission, "MAX_STREAMS_PER_ADDRESS", 1)
    monkeypatch.setattr(admission, "_BYTES_PER_S", 4000)
    monkeypatch.setattr(admission, "_BURST_BYTES", 64_000)
    port, shown = (
        admission.Admission("certificate", 1, "", print, needs_key=False),
        {channels.PASS: channels.pass_for("certificate")},
    )
    with port.admit("ipv6:%5B2001:db8::1%5D:5", shown) as (address, has_key):
        assert (address, has_key) == ("2001:db8::1", False)
        with pytest.raises(admission.Refused), port.admit("ipv6:[2001:db8::1]:6", shown):
            pass
    large = SidecarMessage(report=RankReport(environment="x" * 4000))
    delays = [port.charge(address, large) for _ in range(200)]
    assert delays[0] == 1 / admission.MESSAGES_PER_S
    assert delays[-1] > 60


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
    missing = MissingRanks(command.split(), None)
    missing.investigate([calls(RankRegistry("job"), 0, 2)])
    wait(missing._is_missing.values())
    assert (tmp_path / "asked").read_text().split() == asked


def test_a_server_that_cannot_start_says_so(tmp_path, capfd):
    service.serve(RankRegistry("job"), lambda *_: Snapshot(), str(tmp_path / "gone")).result(60)
    assert "cannot listen for sidecars" in capfd.readouterr().err
