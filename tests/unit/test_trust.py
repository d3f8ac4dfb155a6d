"""The user's key, and who is believed with it, over real gRPC and TLS."""

import os
import shutil
import socket
import subprocess
import sys

import grpc
import pytest

from hvd_debug.hosts import handover, leader, trust
from hvd_debug.hosts.dial import Caller
from hvd_debug.hosts.registry import RankRegistry
from hvd_debug.hosts.server import serve_other_hosts
from hvd_debug.hosts.shell import Host
from hvd_debug.hosts.tls import certify, reserve
from hvd_debug_daemon.background import in_background
from hvd_debug_daemon.rpc import event_loop
from hvd_debug_proto import agent_pb2_grpc
from hvd_debug_proto.agent_pb2 import AgentRequest
from tests.cluster import need
from tests.harness import PATIENCE_S, free_port

OURS, THEIRS = trust.JobKey(b"ours"), trust.JobKey(b"theirs")


@pytest.fixture
def key_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("HVD_DEBUG_KEY_FILE", raising=False)
    return tmp_path / ".hvd-debug-key"


def test_the_key_is_private_made_once_and_differs_for_each_job(key_file):
    assert "cannot be read" in trust.job_key("a").problem
    key = trust.job_key("a", create=True)
    assert key == trust.job_key("a", create=True) != trust.job_key("b")
    assert [file.stat().st_mode & 0o777 for file in key_file.parent.iterdir()] == [0o600]


def test_hosts_that_make_the_key_at_once_all_get_the_same(key_file):
    code = (
        "import os, sys; from hvd_debug.hosts import trust; link = os.link\n"
        "def late_link(*paths): print(flush=True); sys.stdin.read(); link(*paths)\n"
        "os.link = late_link; trust._READ_S = 600\n"
        "print(trust.job_key('job', create=True).secret.hex())"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    hosts = [subprocess.Popen([sys.executable, "-c", code], **pipes) for _ in range(2)]
    assert [host.stdout.readline() for host in hosts] == ["\n", "\n"]  # both have found no key
    keys = {host.communicate()[0].strip() for host in hosts}
    assert keys == {trust.job_key("job").secret.hex()}
    assert list(key_file.parent.iterdir()) == [key_file]


@pytest.mark.parametrize(
    ("size", "mode", "owner", "folder_mode", "problem"),
    [
        (32, 0o440, 0, 0o1777, ""),  # a Kubernetes Secret
        (32, 0o600, 1234, 0o700, ""),  # the user's own, mounted in a container that runs as root
        (32, 0o644, 0, 0o700, "open to others"),
        (32, 0o640, 1234, 0o700, "open to others"),
        (32, 0o600, 1234, 0o1777, "another user"),
        (15, 0o600, 0, 0o700, "under 16 bytes"),
    ],
)
def test_a_key_that_others_may_know_is_not_used(key_file, size, mode, owner, folder_mode, problem):
    need(os.geteuid() == 0, "giving a file away needs root")
    key_file.write_bytes(bytes(size))
    key_file.chmod(mode)
    os.chown(key_file, owner, 1234)
    key_file.parent.chmod(folder_mode)
    first, second = trust.job_key("job"), trust.job_key("job")
    assert problem in first.problem and bool(problem) == (first.secret != second.secret)


def is_linked(key, port):
    async def call():
        stream = await Caller(lambda: key).dial([f"127.0.0.1:{port.number}"], port.certificate)
        if stream:
            await stream.channel.close(None)
        return stream is not None

    return event_loop.start(call()).result(PATIENCE_S)


def test_a_controller_admits_only_its_key():
    port = reserve()
    assert serve_other_hosts(RankRegistry("job"), port, OURS)
    assert [is_linked(key, port) for key in (THEIRS, OURS)] == [False, True]


@pytest.mark.parametrize("answer", ["nothing", "the caller's proof", "another port's proof"])
def test_a_controller_that_admits_anyone_is_told_nothing_and_not_obeyed(answer):
    class Impostor(agent_pb2_grpc.HostsServicer):
        async def Attach(self, messages, context):
            proofs = {
                "nothing": "",
                "the caller's proof": dict(context.invocation_metadata())[trust.PROOF],
                "another port's proof": OURS.proof(trust.CONTROLLER, certify(1).certificate),
            }
            await context.send_initial_metadata([(trust.PROOF, proofs[answer])])
            await context.write(AgentRequest(notice={"aborting": True}))

    async def listen():
        server = grpc.aio.server()
        agent_pb2_grpc.add_HostsServicer_to_server(Impostor(), server)
        credentials = grpc.ssl_server_credentials([port.pem_pair])
        server.add_secure_port(f"127.0.0.1:{port.number}", credentials)
        await server.start()
        return server

    port = certify(free_port())
    server = event_loop.start(listen()).result()
    assert not is_linked(OURS, port)
    event_loop.start(server.stop(None)).result()


@pytest.fixture
def endpoint(monkeypatch, key_file):
    monkeypatch.setattr(leader.LeaderEndpoint, "port", free_port())
    monkeypatch.setattr(handover, "fetch", lambda *_: None)  # as if ssh did not let us in
    return leader.LeaderEndpoint("127.0.0.1", 29500, 2)


def a_run():
    registry = RankRegistry("job")
    return leader.Peers(registry, handover.Handovers(registry, []))


def test_one_run_leads_and_is_followed_only_by_those_of_its_job_and_key(endpoint, key_file):
    assert [a_run()._lead(endpoint, "") for _ in range(2)] == [True, False]
    ours, other_job, other_user = a_run(), a_run(), a_run()
    ours._follow(endpoint, print)
    other_job._follow(endpoint._replace(job_port=29501), print)
    key_file.write_bytes(bytes(32))
    other_user._follow(endpoint, print)
    assert [one.has_leader for one in (ours, other_job, other_user)] == [True, False, False]
    assert "scp -p 127.0.0.1:~/.hvd-debug-key ~/.hvd-debug-key" in other_user.key_advice
    ours._collector.stream.close(0)


def test_a_follower_reads_the_certificate_that_the_leader_proves(monkeypatch):
    for _ in range(8):  # a signature's length, and so the padding, varies
        monkeypatch.setattr(leader.LeaderEndpoint, "port", (port := reserve()).number)
        serve_other_hosts(RankRegistry("job"), port, OURS)
        assert leader._meet(leader.LeaderEndpoint("127.0.0.1", 1, 2))[1] == port.certificate


def test_something_else_on_the_leaders_port_is_not_followed(endpoint):
    with socket.create_server(("127.0.0.1", endpoint.port)) as listener:
        in_background(lambda: [listener.accept()[0].close() for _ in range(2)])
        run = a_run()
        assert not run._lead(endpoint, "")
        run._follow(endpoint, print)
    assert not run.has_leader and "another rendezvous port" in run.key_advice


@pytest.mark.parametrize("shell", list(filter(shutil.which, ("sh", "bash", "zsh", "tcsh", "fish"))))
def test_a_key_is_handed_only_into_a_folder_of_our_own(shell, tmp_path, monkeypatch):
    need(os.geteuid() == 0, "giving a folder away needs root")
    monkeypatch.setenv("HVD_DEBUG_RUNTIME_DIR", str(base := tmp_path / "it's $HOME"))
    planted, elsewhere, ours = (base / name for name in ("hvd-debug-a", "b", "hvd-debug-c"))
    for folder in (planted, elsewhere, ours):
        folder.mkdir(parents=True)
        assert handover.handed(str(folder), "job") is None
    os.chown(planted, 1234, 1234)
    (base / "hvd-debug-b").symlink_to(elsewhere)
    host, key = Host("node2", [shell, "-c"], "", takes_a_line=True), trust.JobKey(os.urandom(32))
    assert host.run(handover._script(handover._PUT, "job"), handover._encode(key))[0] == 0
    found = [handover.handed(str(folder), "job") for folder in (planted, elsewhere, ours)]
    assert found == [None, None, key]


def test_a_host_is_entered_with_the_login_options_of_the_launchers_ssh():
    words = ["-x", "-o", "Port=2", "me@node2", "-p", "2222", "-L", "1:a:2", "orted", "-l", "x"]
    options, (host, *_) = handover._parse_ssh(words)
    assert (options, host) == (["-o", "Port=2", "-p", "2222"], "me@node2")


def test_a_caller_cannot_have_the_key_sent_to_a_host_that_the_launcher_has_not_named(monkeypatch):
    entered = []
    monkeypatch.setattr(Host, "run", lambda host, *_: entered.append(host.name) or (255, b""))
    monkeypatch.setattr(handover, "_addresses_of", lambda _: set())
    handovers = handover.Handovers(RankRegistry("job"), ["node2.example.org"])
    handovers.offer(OURS, ["stranger", "-oProxyCommand=x"], "7").result()
    assert not entered and "stranger" not in str(handovers.refusal)
    for _ in range(2):
        handovers.offer(OURS, ["node2"], "").result()
    assert entered == ["node2.example.org"]
    assert "node2.example.org:~/.hvd-debug-key" in handovers.refusal.gap.remedy


@pytest.mark.parametrize("status", [0, 1])
def test_a_host_that_keeps_calling_is_entered_twice_for_each_launch(monkeypatch, status):
    entered, registry = [], RankRegistry("job")
    monkeypatch.setattr(Host, "run", lambda host, *_: entered.append(host.name) or (status, b""))
    monkeypatch.setattr(handover, "_RETURN_S", 0)
    handovers = handover.Handovers(registry, ["node2"])
    for expected in (2, 4):
        for _ in range(9):
            handovers.offer(OURS, ["node2"], "").result()
        assert len(entered) == expected
        registry.joined_at += 1
