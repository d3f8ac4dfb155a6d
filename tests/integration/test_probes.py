"""Probes, on the real kernel."""

import os
import signal
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path

import pytest

from hvd_debug_daemon.background import in_background
from hvd_debug_daemon.probes import interpreter, process
from hvd_debug_daemon.probes.connections import ConnectionHistory
from hvd_debug_daemon.probes.memory import mapped_files
from tests.harness import TORCH_ENV, until
from tests.plain_process import read_process, reads_stdin


@pytest.fixture
def in_cgroup():
    """`in_cgroup(version)` gives a sleeping process, in a new cgroup that has a freezer."""
    made = []

    def make(version):
        marks = {1: ["freezer/tasks"], 2: ["cgroup.controllers", "unified/cgroup.controllers"]}
        found = [Path("/sys/fs/cgroup", mark) for mark in marks[version]]
        roots = [mark.parent for mark in found if mark.exists() and os.access(mark.parent, os.W_OK)]
        if not roots:
            pytest.skip(f"needs root and cgroups version {version}")
        group = roots[0] / f"hvd-test-{uuid.uuid4().hex}"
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


@pytest.mark.parametrize(
    ("version", "file", "word"), [(1, "freezer.state", "FROZEN"), (2, "cgroup.freeze", "1")]
)
def test_a_frozen_process_is_stopped_by_the_freezer(in_cgroup, version, file, word):
    pid, group = in_cgroup(version)
    assert process.stopped_by(pid) == ""
    (group / file).write_text(word)
    assert until(lambda: process.stopped_by(pid)) == "the cgroup freezer"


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


@pytest.mark.parametrize("python", [sys.executable, TORCH_ENV / "bin" / "python"])
@pytest.mark.parametrize(
    "loop", ["for _ in range(10**9): sleep(0.01)", "while True: step += 1; sleep(0.01)"]
)
def test_the_interpreters_digest_tells_one_long_call_from_a_loop(tmp_path, python, loop):
    code = f"step, sleep = 0, time.sleep; ready(); os.read(0, 1)\n{loop}"
    with read_process(tmp_path, code, python=python) as reader:
        pid, files = reader.pid, mapped_files(reader.pid)
        until(lambda: reads_stdin(pid))
        assert interpreter.digest(pid, files) == interpreter.digest(pid, files)
        Path(f"/proc/{pid}/fd/0").write_text("x")
        seen = set()
        until(lambda: seen.add(interpreter.digest(pid, files)) or len(seen) > 5)


def test_a_long_sleep_shows_that_a_process_has_not_been_suspended(tmp_path):
    with read_process(tmp_path, "ready(); time.sleep(600)") as reader:

        def slept_s():
            return in_background(lambda: process.longest_sleep_s(reader.pid)).result()

        until(lambda: slept_s() > 0.5)
        stopped_at = time.monotonic()
        os.kill(reader.pid, signal.SIGSTOP)
        until(lambda: process.stopped_by(reader.pid))
        os.kill(reader.pid, signal.SIGCONT)
        assert slept_s() <= time.monotonic() - stopped_at + 0.05
