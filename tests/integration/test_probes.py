"""Probes, on the real kernel."""

import os
import socket
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from hvd_debug_daemon.probes import cgroups, gpus, process
from hvd_debug_daemon.probes.connections import ConnectionHistory
from tests.harness import until


@pytest.fixture
def in_cgroup():
    """`in_cgroup(controller)` gives a sleeping process and its new version 1 cgroup."""
    made = []

    def make(controller):
        group = Path("/sys/fs/cgroup", controller, f"hvd-test-{uuid.uuid4().hex}")
        if not os.access(group.parent, os.W_OK):
            pytest.skip("needs root and cgroups version 1")
        group.mkdir()
        made.append((subprocess.Popen(["sleep", "600"]), group))
        (group / "cgroup.procs").write_text(str(made[-1][0].pid))
        return made[-1][0].pid, group

    yield make
    for child, group in made:
        if (group / "freezer.state").exists():
            (group / "freezer.state").write_text("THAWED")
        child.kill()
        child.wait()
        group.rmdir()


def test_a_frozen_process_is_stopped_by_the_freezer(in_cgroup):
    pid, group = in_cgroup("freezer")
    assert process.stopped_by(pid) == ""
    (group / "freezer.state").write_text("FROZEN")
    assert until(lambda: process.stopped_by(pid)) == "the cgroup freezer"


def test_a_memory_limit_is_read(in_cgroup):
    pid, group = in_cgroup("memory")
    (group / "memory.limit_in_bytes").write_text(str(4 << 20))
    assert cgroups.memory(pid).limit_bytes == 4 << 20


def test_a_connection_that_does_not_drain_is_found_with_its_interface():
    with socket.create_server(("127.0.0.1", 0)) as server:
        client = socket.create_connection(server.getsockname())
        client.setblocking(False)
        history, port = ConnectionHistory(), server.getsockname()[1]

        def stuck():
            found = history.read(os.getpid(), {"127.0.0.1": "lo"})
            return [one for one in found if one.peer_port == port and one.unchanged_s]

        assert stuck() == []
        client.send(bytes(64 << 20))
        (found,) = until(stuck)
        client.close()
    assert (found.interface, found.peer_address) == ("lo", "127.0.0.1")
    assert found.unsent_bytes > 0


def test_a_process_without_a_gpu_has_none_and_no_error():
    assert gpus.read(os.getpid(), ["/usr/lib/libcuda.so.1"]) == []


def test_the_readers_of_many_ranks_may_look_for_py_spy_at_once():
    code = """
import sys
from concurrent.futures import ThreadPoolExecutor
from hvd_debug_daemon.probes import pyspy
sys.setswitchinterval(1e-6)
print(*set(ThreadPoolExecutor(16).map(lambda _: pyspy.executable(), range(16))))
"""
    found = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert found.strip() == str(Path(sys.executable).with_name("py-spy"))
