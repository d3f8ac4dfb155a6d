"""A healthy loop that leaves no trace in memory is not taken for one long call."""

import os

import pytest

from hvd_debug.diagnosis.live import diagnose
from hvd_debug_daemon.probes.source import mark_uncounted_loop
from hvd_debug_proto.report_pb2 import COLLECTIVE, Frame, StackCall
from tests.builders import Job, own

SCRIPT = """\
def check():
    sleep(1)
    while not exists(path):
        sleep(1)
while True:
    check()
while True:
    step += 1
    check()
for batch in batches:
    check()
"""


@pytest.mark.parametrize(
    ("lines", "marks"),
    [([6, 2], [5, 0]), ([6, 4], [0, 3]), ([9, 2], [0, 0]), ([11, 2], [0, 0])],
)
def test_only_the_innermost_loop_is_marked_and_only_without_a_counter(tmp_path, lines, marks):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    stack = [Frame(file=str(script), line=line, own=True) for line in lines]
    mark_uncounted_loop(os.getpid(), stack)
    assert [frame.uncounted_loop for frame in stack] == marks


@pytest.mark.parametrize(
    ("loops", "state", "asleep_s", "frozen_s", "status"),
    [
        ((5, 5), "S", 1, 60, "unknown"),
        ((5, 5), "R", 0, 0, "unknown"),
        ((5, 5), "S", 60, 0, "hung"),  # only another thread runs
        ((5, 5), "R", 0, 60, "hung"),  # in one call of compiled code
        ((6, 5), "S", 1, 0, "hung"),  # in a loop of its own
        ((0, 0), "S", 1, 0, "hung"),
    ],
)
def test_a_rank_that_goes_round_the_callers_loop_is_not_accused(
    loops, state, asleep_s, frozen_s, status
):
    job = Job(2).lags([0])
    for rank, frame in enumerate([own(7, source="check()"), own(8, source="comm.bcast(stop)")]):
        frame.uncounted_loop = loops[rank]
        job.at([rank], frame).snapshot.reports[rank].ClearField("horovod")
    late, waiting = job.snapshot.reports
    late.process.threads[0].state = state
    late.progress.asleep_s, late.progress.frozen_s = asleep_s, frozen_s
    waiting.stack_call.CopyFrom(
        StackCall(library="mpi4py", name="bcast", kind=COLLECTIVE, age_s=60, frozen=True)
    )
    verdict = diagnose(job.snapshot)
    assert verdict.status == status
    assert ("many short ones" in verdict.summary) == (status == "unknown")
