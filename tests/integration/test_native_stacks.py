"""The native reader, on a real C++ program: what it sees, and that it does no harm."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from hvd_debug_daemon.inrank.procfs import stat
from hvd_debug_daemon.probes import compiled, native, process
from hvd_debug_daemon.probes.native_protocol import READER, Request
from tests.compiled import build, culprit
from tests.harness import until

HOLDS_A_THREAD = """
import sys, time
from hvd_debug_daemon.probes.native_capture import held
with held(*[int(sys.argv[1])] * 2):
    print("held", flush=True)
    time.sleep(600)
"""


@pytest.fixture
def program(start, tmp_path):
    """Starts threads.cpp, built with the given options, and waits until its main thread sleeps."""

    def start_program(*options):
        job = start([build("g++", "threads.cpp", tmp_path / "threads", *options)]).armed()
        until(lambda: stat(job.pid).state == "S")
        return job

    return start_program


def innermost_own(thread):
    frame = [frame for frame in thread.frames if frame.own][-1]
    return frame.function, (frame.file, frame.line)


def read_with_pauses(pid, request):
    command = [sys.executable, "-m", READER, str(pid), json.dumps(request)]
    return json.loads(subprocess.check_output(command))


@pytest.mark.parametrize("optimisation", ["-O0", "-O2"])
def test_functions_are_demangled_and_inlined_ones_keep_their_lines(program, optimisation):
    job = program("-g", optimisation)
    spinning = ("grid::Solver::relax", culprit("threads.cpp", "relax"))
    until(lambda: spinning in map(innermost_own, compiled.read_threads(job.pid)))
    main = compiled.read_threads(job.pid)[0]
    assert [frame.function for frame in main.frames if frame.own] == ["main", "nap"]
    assert innermost_own(main)[1] == culprit("threads.cpp", "nap")


def test_a_stripped_program_gives_an_address_that_addr2line_resolves(program, tmp_path):
    job = program("-O0", "-s")
    whole = build("g++", "threads.cpp", tmp_path / "whole", "-O0", "-g")
    addresses = [f.function.split()[-1] for f in compiled.read_threads(job.pid)[0].frames if f.own]
    lines = subprocess.check_output(["addr2line", "-e", whole, *addresses], text=True)
    assert "{}:{}".format(*culprit("threads.cpp", "nap")) in lines


def test_a_sleeping_thread_is_read_without_a_pause(program):
    job = program("-O2")
    ((_, paused_s, frames),) = read_with_pauses(job.pid, Request((job.pid,)))
    assert paused_s == 0
    assert "main" in [frame[2] for frame in frames]


def test_pauses_do_not_interrupt_a_system_call(program):
    job = program("-O0")
    poller = max(thread.id for thread in psutil.Process(job.pid).threads())
    samples = read_with_pauses(job.pid, Request((poller,) * 500))
    assert any(paused_s for _, paused_s, _ in samples)
    assert job.process.poll() is None


def test_a_stopped_program_is_read_and_stays_stopped(program):
    job = program("-O0")
    os.kill(job.pid, signal.SIGSTOP)
    until(lambda: stat(job.pid).state == "T")
    assert "main" in [frame.function for frame in native.read(job.pid)[0].frames]
    until(lambda: stat(job.pid).state == "T")


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_a_reader_that_is_struck_during_a_pause_releases_the_thread(program, blow):
    job = program("-O0")
    command = [sys.executable, "-c", HOLDS_A_THREAD, str(job.pid), READER]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as reader:
        assert reader.stdout.readline() == b"held\n"
        reader.send_signal(blow)
        assert process.stopped_by(job.pid) == ""
    assert reader.returncode == -signal.SIGKILL
    until(lambda: stat(job.pid).state == "S")
