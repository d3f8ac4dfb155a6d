"""How a worker of TensorFlow or JAX is numbered from its variables."""

import json
import subprocess
import sys

import pytest

from hvd_debug_daemon import frameworks
from hvd_debug_daemon.inrank import procfs
from hvd_debug_daemon.probes import environment
from hvd_debug_daemon.probes.memory import mapped_files
from hvd_debug_daemon.probes.threads import Sample
from hvd_debug_proto.report_pb2 import Frame

CLUSTER = {"worker": ["b:1", "c:1"], "chief": ["a:1"], "evaluator": ["d:1"]}


def tf_config(job, index, **more):
    task = {"type": job, "index": index}
    return {"TF_CONFIG": json.dumps({"cluster": {**CLUSTER, **more}, "task": task})}


@pytest.mark.parametrize(
    ("job", "index", "rank"), [("chief", 0, 0), ("worker", 0, 1), ("worker", "1", 2)]
)
def test_the_chief_comes_first_and_the_evaluator_does_not_count(job, index, rank):
    assert frameworks.membership(tf_config(job, index)) == (rank, 3, ("a:1", "b:1", "c:1"))


def test_a_job_may_map_indices_to_addresses():
    variables = tf_config("worker", 1, worker={"1": "c:1", "0": "b:1"})
    assert frameworks.membership(variables) == (2, 3, ("a:1", "b:1", "c:1"))


@pytest.mark.parametrize(
    "variables",
    [
        tf_config("evaluator", 0),
        tf_config("worker", 0, ps=["e:1"]),
        tf_config("worker", 2),
        tf_config("worker", -1),
        tf_config("worker", None),
        tf_config(["worker"], 0),
        *({"TF_CONFIG": text} for text in ("", "{}", "[]", "{'cluster': 1}", "[" * 100_000)),
        {"JAX_PROCESS_ID": "1"},
        {"JAX_PROCESS_ID": "2", "JAX_NUM_PROCESSES": "2"},
        {"JAX_PROCESS_ID": "one", "JAX_NUM_PROCESSES": "2"},
    ],
)
def test_other_variables_give_no_number(variables):
    assert frameworks.membership(variables) is None


@pytest.mark.parametrize(
    "started_with", [{}, {"CHANGED": "old"}, {f"V{n}": "x" for n in range(50)}]
)
@pytest.mark.parametrize("value", ["new", "é" * 9000], ids=["short", "long"])
def test_a_variable_that_a_process_has_set_itself_is_read(started_with, value):
    program = "import os, sys; os.environ['CHANGED'] = sys.argv[1]; print(flush=True); input()"
    env = {"LANG": "C.UTF-8", "KEPT": "1", **started_with}
    command = [sys.executable, "-c", program, value]
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        found = environment.as_it_is_now(child.pid, mapped_files(child.pid))
        child.communicate(b"\n")
    assert found == {**env, "CHANGED": value}


TENSORFLOW = ["/env/tensorflow/libtensorflow_framework.so.2"]
FRAMES = [
    Frame(file="/job/train.py", line=3, function="<module>", own=True),
    Frame(file="/env/tensorflow/python/eager/execute.py", line=53, function="quick_execute"),
]
IN_A_STEP = Sample(1, None, None, frames=FRAMES)


def test_a_step_of_a_horovod_job_is_left_to_horovods_queue():
    assert (
        frameworks.recognise(IN_A_STEP, frameworks.loaded(TENSORFLOW), False).library
        == "tensorflow"
    )
    with_horovod = frameworks.loaded([*TENSORFLOW, "/env/horovod/tensorflow/mpi_lib.so"])
    assert frameworks.recognise(IN_A_STEP, with_horovod, False) is None


def test_tensorflow_that_a_torch_job_has_merely_loaded_is_not_in_use():
    torch = ["/env/torch/lib/libtorch_cpu.so"]
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as without_grpc:
        in_use = frameworks.in_use(without_grpc.pid, frameworks.loaded(TENSORFLOW + torch))
    assert in_use == frameworks.loaded(torch)


def test_a_freed_copy_of_the_variables_is_not_taken_for_them():
    """`setenv` frees its old array, and malloc's bins, among libc's globals, then point at it."""
    program = """
import ctypes, os
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
environ = ctypes.c_void_p.in_dll(libc, "environ").value
copies = []
for size in range(1100, 9000, 200):  # each ends in another bin
    copies.append(libc.malloc(size))
    ctypes.memmove(copies[-1], environ, 80)
    ctypes.memset(copies[-1] - 16, 0, 8)  # the unused word that a bin points at
    libc.malloc(1050)  # keeps the copies apart
for copy in copies:
    libc.free(ctypes.c_void_p(copy))
libc.malloc(100_000)  # sorts them into bins
os.environ["TF_CONFIG"] = "{}"
os.write(1, b"\\n")
os.read(0, 1)
"""
    env = {"LANG": "C.UTF-8", **{f"V{n}": "x" for n in range(20)}}
    command = [sys.executable, "-c", program]
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        found = environment.as_it_is_now(child.pid, mapped_files(child.pid))
        child.communicate(b"\n")
    assert found == {**env, "TF_CONFIG": "{}"}


def test_variables_are_read_after_a_process_title_has_overwritten_the_original_ones():
    """As in a Ray worker."""
    program = """
import ctypes, os
fields = open("/proc/self/stat").read().rpartition(")")[2].split()
start, end = int(fields[47]), int(fields[48])
ctypes.CDLL(None).clearenv()
os.environ.update({**os.environ, "RANK": "1"})
ctypes.memset(start, 0, end - start)
os.write(1, b"\\n")
os.read(0, 1)
"""
    env, command = {"LANG": "C.UTF-8", "KEPT": "1"}, [sys.executable, "-c", program]
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        assert procfs.environment(child.pid) == {}
        assert environment.read(child.pid) == (env, {"RANK": "1"})
        child.communicate(b"\n")
