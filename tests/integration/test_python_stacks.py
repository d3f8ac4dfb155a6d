"""The stacks of a live process, on each Python that the tests have.

MORE_PYTHONS lists further interpreters, separated as in PATH.
"""

import shutil
import subprocess
import sys
from collections import Counter

import psutil
import pytest

from hvd_debug_daemon.probes import interpreter, process, threads
from hvd_debug_daemon.probes.memory import mapped_files
from tests.harness import TORCH_ENV, until
from tests.integration.test_python_objects import PYTHONS
from tests.plain_process import PRELUDE, read_process, reads_stdin

THREADS = """import ctypes
class Loader:
    def fetch(self):
        queue.Queue().get()  # FETCHES
def hold():
    ready()
    ctypes.PyDLL(None).read(0, ctypes.create_string_buffer(1), 1)  # HOLDS
threading.Thread(target=Loader().fetch, name="chargé").start()
while not any(f.f_code.co_name == "wait" for f in sys._current_frames().values()): pass
hold()"""
RECURSES = """def down(depth):
    return depth and down(depth - 1) + sum(x for x in range(3))
def work():
    ready()
    while True: down(30); sum(x for x in range(300))
work()"""


def marked(frame):
    with open(frame.file) as file:
        return file.read().split("\n")[frame.line - 1].partition("# ")[2]


@pytest.mark.parametrize("python", PYTHONS)
def test_each_thread_has_its_id_name_and_line(tmp_path, python):
    has_gil = "free-threading" not in subprocess.check_output([python, "-VV"], text=True)
    with read_process(tmp_path, THREADS, python=python) as reader:
        until(lambda: reads_stdin(reader.pid))
        main, loader = threads.from_python(reader.pid)
        assert {main.tid, loader.tid} == process.thread_list(reader.pid)
        assert not interpreter.is_finalizing(reader.pid, mapped_files(reader.pid))
    assert [frame.function for frame in main.frames] == ["<module>", "hold"]
    assert (main.tid, main.name, marked(main.frames[-1])) == (reader.pid, "MainThread", "HOLDS")
    (own,) = (frame for frame in loader.frames if frame.own)
    assert own.function in ("fetch", "Loader.fetch") and marked(own) == "FETCHES"
    if has_gil:
        assert (loader.name, main.holds_gil, loader.holds_gil) == ("chargé", True, False)


@pytest.mark.parametrize("python", PYTHONS)
def test_a_stack_that_keeps_changing_is_never_cut_short(tmp_path, python):
    with read_process(tmp_path, RECURSES, python=python) as reader:
        stacks = [threads.from_python(reader.pid)[0].frames for _ in range(100)]
    assert Counter((s[0].function, s[1].function) for s in stacks) == {("<module>", "work"): 100}


def test_a_python_whose_file_has_no_version_in_its_name(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONHOME", str(TORCH_ENV))
    python = shutil.copy(TORCH_ENV / "bin/python", tmp_path / "python")
    with read_process(tmp_path, "ready(); input()", python=python) as reader:
        assert threads.from_python(reader.pid)[0].frames[0].function == "<module>"


def test_the_threads_of_a_container_have_the_ids_that_this_host_gives_them(tmp_path):
    if subprocess.run(["unshare", "--pid", "true"], capture_output=True).returncode:
        pytest.skip("needs root")
    command = ["unshare", "--pid", "--kill-child", sys.executable, "-c", PRELUDE + THREADS]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as outside:
        try:
            assert outside.stderr.readline() == b"ready\n"
            (inside,) = psutil.Process(outside.pid).children()
            tids = [thread.tid for thread in threads.from_python(inside.pid)]
            assert tids[0] == inside.pid and set(tids) == process.thread_list(inside.pid)
        finally:
            outside.kill()
