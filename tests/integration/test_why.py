"""Real jobs whose verdicts must say why."""

import subprocess
from ast import literal_eval

import pytest

from hvd_debug_daemon.probes import arrays, python_frames
from tests.harness import HOROVOD, ROOT, TORCH_ENV, hvd_debug, until


def verdict_with_cause(job, *options):
    """A look that comes before every rank has reached its wait has another finding."""

    def look():
        verdict = job.snapshot("--stall-after", 1, *options)
        return any(one["kind"] == "diverged" for one in verdict["findings"]) and verdict

    return until(look, "a divergence")


def test_the_tutorials_verdict_gives_the_line_and_the_fix(start, tmp_path):
    job = start(["mpirun", "-np", "3", "python", str(ROOT / "examples/skipped_step.py")])
    job.says("step 2")
    bundle = tmp_path / "hang.zip"
    (finding,) = verdict_with_cause(job, "--bundle", bundle)["findings"]
    assert "`if math.isnan(loss): continue` (skipped_step.py:17)" in finding["cause"]
    assert len(finding["advice"]) == 1 and "op=MPI.LOR" in finding["advice"][0]
    verdict, _, stacks = hvd_debug("show", bundle, "--stacks").stdout.partition("\nrank")
    assert len(verdict.splitlines()) <= 24
    assert "s 0,2, thread " in stacks and "skipped_step.py:23 in <module>" in stacks


ARRAYS = """
import sys, numpy, torch
numbers = [
    torch.tensor(7), torch.tensor([[0.5]]), torch.arange(9, dtype=torch.int32)[4],
    torch.tensor(True), torch.tensor(1.5, dtype=torch.bfloat16), torch.nn.Parameter(torch.ones(1)),
    numpy.int64(-3), numpy.float32(0.25), numpy.bool_(False), numpy.arange(5)[2:3],
]
others = [torch.ones(6, 2), numpy.ones((4, 3)), torch.ones(1, device="meta"), numpy.array(["a"])]
print([each.item() for each in numbers], flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("environment", [HOROVOD, TORCH_ENV], ids=["oldest", "newest"])
def test_tensors_and_arrays_give_their_lengths_and_single_values(environment):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([environment / "bin/python", "-c", ARRAYS], text=True, **pipes) as job:
        expected = literal_eval(job.stdout.readline())
        with python_frames.attach(job.pid) as python:
            held = python.threads()[0].frames()[0].globals()
            assert list(map(arrays.number, held["numbers"].items())) == expected
            assert list(map(arrays.number, held["others"].items())) == [None] * 4
            assert list(map(arrays.length, held["others"].items())) == [6, 4, 1, 1]
