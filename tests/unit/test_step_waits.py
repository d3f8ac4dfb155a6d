"""Whom the diagnosis names when workers are inside steps of TensorFlow or JAX."""

import pytest

from hvd_debug.diagnosis.live import diagnose
from hvd_debug_proto.report_pb2 import StackCall
from tests.builders import Job

IDLE, COMPUTING = StackCall.IDLE, StackCall.COMPUTING
LOADING, ON_DEVICE = StackCall.LOADING, StackCall.ON_DEVICE
OUTSIDE = None


def findings(*steps):
    job = Job(len(steps))
    for report, step in zip(job.reports, steps):
        report.ClearField("horovod")
        report.recording.started.append("jax")  # the recorder sees no steps
        if step is OUTSIDE:
            job.lags([report.identity.rank])
        else:
            call = StackCall(library="jax", name="a JAX step", age_s=60, frozen=True, step=step)
            report.stack_call.CopyFrom(call)
    return [(one.kind, one.ranks, one.confidence) for one in diagnose(job.snapshot).findings]


@pytest.mark.parametrize(
    ("steps", "confidence"),
    [
        ((IDLE, OUTSIDE, IDLE), "likely"),
        ((IDLE, OUTSIDE, LOADING, COMPUTING), "likely"),
        ((IDLE, LOADING, COMPUTING), "likely"),
        ((IDLE, COMPUTING, IDLE), "possible"),
        ((ON_DEVICE, OUTSIDE, ON_DEVICE), "possible"),
        ((ON_DEVICE, LOADING), "possible"),
    ],
)
def test_only_the_plainest_cause_is_named(steps, confidence):
    assert findings(*steps) == [("lagging", [1], confidence)]


@pytest.mark.parametrize(
    "steps", [(COMPUTING,) * 3, (ON_DEVICE,) * 3, (LOADING,) * 3, (COMPUTING, LOADING, OUTSIDE)]
)
def test_nobody_is_named_while_nobody_is_known_to_wait(steps):
    assert findings(*steps) == []


def test_a_step_in_which_every_worker_is_idle_names_none():
    assert findings(IDLE, IDLE) == [("transport", [], "possible")]
