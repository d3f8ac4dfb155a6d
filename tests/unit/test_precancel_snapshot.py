"""Which snapshot tells of a hang that a signal to every rank has ended."""

import signal
import time

import pytest

from hvd_debug.controller.observe import Observation
from hvd_debug.run.precancel_snapshot import PrecancelSnapshot
from tests.builders import ASLEEP, MOVING, Job
from tests.harness import until


def hung(line, burst):
    return Job(2).waits([0], "allreduce.grad").lags([1], line=line, burst=burst)


@pytest.mark.parametrize(("burst", "line"), [(ASLEEP, 18), (MOVING, 17)])
def test_the_earlier_one_is_used_once_the_late_rank_unwinds(burst, line, monkeypatch):
    monkeypatch.setattr("hvd_debug.run.precancel_snapshot._JUST_NOW_S", 600)
    kept = PrecancelSnapshot(lambda depth: hung(17, ASLEEP).snapshot, time)
    kept.note(is_stalled=True)
    later = hung(18, burst)
    later.snapshot.job.cancelled_by = signal.SIGINT
    later.reports[1].ending.SetInParent()
    fresh = Observation.of(later.snapshot, 5)
    assert fresh.verdict.status == "hung"
    until(kept._kept.done)
    (finding,) = Observation.of(kept.better_of(fresh), 5).verdict.findings
    assert (finding.location.line, finding.activity) == (line, "blocked")
