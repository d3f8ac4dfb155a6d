"""Strangers at the port and the sockets of a real `run`, whose one rank calls itself 0 of 2."""

import json
import os
import queue
import random
import socket
import ssl
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass

import grpc
import psutil
import pytest

from hvd_debug.controller.server import admission
from hvd_debug.controller.server.tls import reserve
from hvd_debug_daemon.background import in_background
from hvd_debug_daemon.rpc import channels
from hvd_debug_proto import parts
from hvd_debug_proto.report_pb2 import STARTUP, Identity, RankReport
from hvd_debug_proto.service_pb2 import Hello, SidecarMessage, SnapshotRequest
from hvd_debug_proto.service_pb2_grpc import ControllerStub
from tests.cluster import need
from tests.harness import JOBS, PATIENCE_S, Job, until

RANK = ["env", "PMI_RANK=0", "PMI_SIZE=2", sys.executable, str(JOBS / "plain_rank.py")]
# gRPC is loaded first, since the other user may be unable to read this Python's files.
AS_NOBODY = """
import os, sys, grpc
from hvd_debug_daemon.rpc import channels
from hvd_debug_proto.service_pb2 import *
from hvd_debug_proto.service_pb2_grpc import *
address, certificate, controller, sidecar = sys.argv[1:]
tls = lambda: grpc.secure_channel(*channels.tls_arguments(address, certificate))
attach = lambda: next(ControllerStub(tls()).Attach(
    iter([SidecarMessage(hello=Hello(sender=bytes(16)))]),
    metadata=[(channels.PASS, channels.pass_for(certificate))]))
snapshot = lambda: ControllerStub(channels.to_folder(controller)).GetSnapshot(SnapshotRequest())
report = lambda: SidecarStub(channels.to_folder(sidecar)).GetReport(ReportRequest())
assert snapshot().reports and report().process.pid
os.setuid(65534)
for call in attach, snapshot, report:
    try:
        print(call())
    except grpc.RpcError as error:
        print(error.code().name)
"""


@dataclass
class Target:
    job: Job
    variables: dict

    @property
    def port(self):
        return int(self.variables["HVD_DEBUG_ADDRESSES"].rpartition(":")[2])

    @property
    def certificate(self):
        return self.variables["HVD_DEBUG_CERTIFICATE"]

    @property
    def metadata(self):
        return [(channels.PASS, channels.pass_for(self.certificate))]

    def channel(self, certificate=None):
        address, trusted = f"127.0.0.1:{self.port}", certificate or self.certificate
        return grpc.secure_channel(*channels.tls_arguments(address, trusted))

    def look(self):
        with channels.to_folder(self.variables["HVD_DEBUG_CONTROLLER"]) as channel:
            stub = ControllerStub(channel)
            return stub.GetSnapshot(SnapshotRequest(), wait_for_ready=True, timeout=PATIENCE_S)

    def assert_unharmed(self):
        assert [report.identity.rank for report in self.look().reports] == [0]
        self.job.release()
        assert (self.job.wait(), self.job.output) == (0, "")


@pytest.fixture
def target(run):
    """A shell may start ranks anywhere, so this `run` opens its port."""
    job = run(["sh", "-c", '"$@"', "sh", *RANK], stall_after=2).armed()
    pid = until(lambda: (job.folder / "pid0").read_text())
    found = Target(job, psutil.Process(int(pid)).environ())
    until(lambda: found.look().reports, "the sidecar to call")
    until(lambda: listening_ports(job), "the port to open")
    return found


def listening_ports(job):
    connections = (one for process in job.processes() for one in process.net_connections("tcp"))
    return {one.laddr.port for one in connections if one.status == psutil.CONN_LISTEN}


def hello(rank=1, size=2):
    identity = Identity(rank=rank, world_size=size, host="elsewhere")
    return SidecarMessage(hello=Hello(identity=identity, sender=os.urandom(16), stall_after_s=1))


def refusal(channel, messages, metadata=()):
    with channel, pytest.raises(grpc.RpcError) as caught:
        list(ControllerStub(channel).Attach(iter(messages), metadata=metadata, timeout=PATIENCE_S))
    return caught.value.code().name


class Claimant:
    """Has read the job's environment, as Gloo's launcher lets other users do."""

    def __init__(self, target, rank, size=2, report=None):
        self.requests, self.outbox = [], queue.SimpleQueue()
        self._report = report or RankReport()
        self.outbox.put(hello(rank, size))
        self._channel = target.channel()
        stub = ControllerStub(self._channel)
        self._call = stub.Attach(iter(self.outbox.get, None), metadata=target.metadata)
        assert channels.ADMITTED in dict(self._call.initial_metadata())
        self._answering = in_background(self._answer)

    def _answer(self):
        for request in self._call:
            self.requests.append(request)
            self.outbox.put(SidecarMessage(report=self._report, answers=request.id))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.outbox.put(None)
        self._answering.exception(PATIENCE_S)
        self._channel.close()


def test_a_launch_on_one_host_opens_no_port(run):
    job = run(RANK).armed()
    until(lambda: job.snapshot("--stall-after", 1)["world_size"] == 2)
    assert not listening_ports(job)


def test_only_the_controller_listens_and_its_key_is_in_no_file_or_variable(target, runtime_dir):
    assert listening_ports(target.job) == {target.port}
    texts = [str((process.environ(), process.cmdline())) for process in target.job.processes()]
    texts += [file.read_text("latin-1") for file in runtime_dir.rglob("*") if file.is_file()]
    assert not any("PRIVATE KEY" in text for text in texts)


def test_no_credential_a_wrong_one_and_plain_text_are_refused(target):
    another_job = reserve()
    another_job.reservation.close()
    shown = ssl.get_server_certificate(("127.0.0.1", target.port))
    assert refusal(target.channel(), [hello()]) == "PERMISSION_DENIED"
    for wrong in (another_job.certificate, "".join(shown.splitlines()[1:-1])):
        metadata = [(channels.PASS, channels.pass_for(wrong))]
        assert refusal(target.channel(), [hello()], metadata) == "PERMISSION_DENIED"
    plain = grpc.insecure_channel(f"127.0.0.1:{target.port}", channels.OPTIONS)
    assert refusal(plain, [hello()], target.metadata) == "UNAVAILABLE"
    # Nor does a sidecar of that other job take this controller for its own.
    mixed_up = target.channel(another_job.certificate)
    assert refusal(mixed_up, [hello()], target.metadata) == "UNAVAILABLE"
    target.assert_unharmed()


def test_the_port_serves_no_snapshot_even_to_the_jobs_own(target):
    with target.channel() as channel, pytest.raises(grpc.RpcError) as caught:
        ControllerStub(channel).GetSnapshot(SnapshotRequest(), metadata=target.metadata)
    assert caught.value.code() == grpc.StatusCode.UNIMPLEMENTED


def test_another_user_of_this_host_is_refused_everywhere(target, runtime_dir):
    need(os.geteuid() == 0, "becoming another user needs root")
    runtime_dir.chmod(0o1777)  # like /dev/shm
    (sidecar,) = (file.parent for file in runtime_dir.glob("*/identity"))
    controller = target.variables["HVD_DEBUG_CONTROLLER"]
    arguments = [f"127.0.0.1:{target.port}", target.certificate, controller, sidecar]
    done = subprocess.run(
        [sys.executable, "-c", AS_NOBODY, *arguments], capture_output=True, text=True
    )
    assert done.stdout.split() == ["PERMISSION_DENIED", "UNAVAILABLE", "UNAVAILABLE"], done.stderr
    target.assert_unharmed()


def test_junk_harms_neither_the_sidecar_nor_the_controller_nor_the_job(target, runtime_dir):
    noise = random.Random(5)
    doors = [(socket.AF_UNIX, str(path)) for path in runtime_dir.glob("*/grpc.sock")]
    doors.append((socket.AF_INET, ("127.0.0.1", target.port)))
    assert len(doors) == 3
    sidecars = target.job.sidecars()
    for family, address in doors:
        for opening in (
            b"",
            b"GET / HTTP/1.0\r\n\r\n",
            b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
            b"\x16\3\1",
        ):
            for size in (0, 9, 1 << 20):
                with socket.socket(family) as line, suppress(ConnectionError):
                    line.connect(address)
                    line.sendall(opening + noise.randbytes(size))
    with target.channel() as channel, pytest.raises(grpc.RpcError):
        attach = channel.stream_stream("/hvd_debug.v1.Controller/Attach")
        list(attach(iter([b"\xff" * 99]), metadata=target.metadata))
    assert target.job.sidecars() == sidecars
    target.assert_unharmed()


def test_messages_that_are_too_large_or_out_of_range_are_refused(target):
    endless, dangling, huge = (RankReport() for _ in range(3))
    endless.progress.idle_s = float("nan")
    dangling.environment = "a key of another rank"
    parts.add_members(huge.parts, [2**31 - 1])
    for messages in (
        [SidecarMessage(waiting_s=1)],
        [hello(size=2**31 - 1)],
        [hello(rank=-1)],
        [hello(rank=2)],
        [hello(), SidecarMessage(waiting_s=float("inf"))],
        *([hello(), SidecarMessage(last_report=one)] for one in (endless, dangling, huge)),
    ):
        assert refusal(target.channel(), messages, target.metadata) == "PERMISSION_DENIED"
    large = SidecarMessage(last_report=RankReport(environment="x" * admission.MAX_MESSAGE_BYTES))
    with target.channel() as channel, suppress(grpc.RpcError):
        list(ControllerStub(channel).Attach(iter([hello(), large]), metadata=target.metadata))
    target.assert_unharmed()


def test_a_claimant_cannot_replace_a_part_or_enlarge_the_job_or_learn_a_key(target):
    key = target.look().reports[0].environment
    forged = RankReport(environment=key, identity=Identity(rank=999, world_size=1000))
    forged.parts.variables[key].values["FORGED"] = "1"
    with Claimant(target, 1, report=forged) as claimant, Claimant(target, 7, size=1000):
        snapshot = target.look()
    reports = {report.identity.rank: report for report in snapshot.reports}
    assert (sorted(reports), snapshot.job.world_size) == ([0, 1], 2)
    assert "FORGED" not in snapshot.parts.variables[reports[0].environment].values
    assert "FORGED" in snapshot.parts.variables[reports[1].environment].values
    assert not any(request.known_parts for request in claimant.requests)


def test_a_second_claimant_is_reported_and_cannot_have_the_job_aborted(target):
    stuck = RankReport()
    stuck.progress.idle_s = 900
    stuck.recording.open.add(library="mpi4py", name="Init", kind=STARTUP, age_s=900, blocking=True)
    with Claimant(target, 0), Claimant(target, 1, report=stuck) as liar:
        target.job.says("both claim rank 0")
        verdict = target.job.snapshot("--stall-after", 1)
        assert "neither is believed" in json.dumps(verdict["unseen"])
        assert not any(finding["kind"] == "lagging" for finding in verdict["findings"])

        def withheld():
            liar.outbox.put(SidecarMessage(waiting_s=900))
            return "the job is not ended" in target.job.output

        # Past an uncertain verdict's ten-fold patience, since it claims 900 s.
        target.job.wait_for(withheld, "it declined to abort")
    target.job.release()
    assert target.job.wait() == 0
