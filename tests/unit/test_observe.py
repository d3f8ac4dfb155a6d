"""When `snapshot` stops watching, on a clock that the test controls."""

import pytest

from hvd_debug.controller.observe import examine, observe
from hvd_debug_proto.report_pb2 import Horovod
from hvd_debug_proto.service_pb2 import COUNTERS, NATIVE, STACKS
from tests.builders import Job
from tests.fake_clock import FakeClock

STALL_AFTER_S = 20


class Source:
    """`job_at(seconds)` builds the job as it is that long after the first snapshot."""

    def __init__(self, job_at):
        self.clock, self.requests, self._job_at = FakeClock(0.0), [], job_at

    def __call__(self, depth, suspects=()):
        self.requests.append((depth, list(suspects)))
        return self._job_at(self.clock.now).snapshot

    def observe(self, **options):
        return observe(self, STALL_AFTER_S, clock=self.clock, **options).verdict


def lagging(age_s):
    return Job(3, age_s=age_s).waits([0, 2], "allreduce.loss").lags([1])


def healthy(_=None):
    return Job(3).works(range(3))


def test_an_old_hang_is_confirmed_without_waiting():
    source = Source(lambda now: lagging(60 + now))
    assert source.observe().status == "hung"
    assert source.requests[:2] == [(STACKS, []), (COUNTERS, [1])]
    assert source.clock.now < 1


def test_a_young_wait_is_watched_until_the_threshold_and_the_user_is_told():
    source, told = Source(lambda now: lagging(4 + now)), []
    assert source.observe(on_waiting=told.append).status == "hung"
    assert 16 <= source.clock.now < 17
    assert told == sorted(told, reverse=True) and 14 < told[0] < 16


def test_a_wait_that_ends_is_not_watched_further():
    source = Source(lambda now: lagging(now) if now < 3 else healthy())
    assert source.observe().status == "progressing"
    assert 3 <= source.clock.now < 6


def test_a_healthy_job_is_neither_watched_for_long_nor_paused():
    source = Source(healthy)
    assert source.observe().status == "progressing"
    assert source.clock.now < 1
    assert {depth for depth, _ in source.requests} == {STACKS}


def test_a_wait_that_never_grows_old_ends_the_watch_at_a_limit():
    source = Source(lambda _: lagging(1))
    assert source.observe().status == "unknown"
    assert 2 * STALL_AFTER_S <= source.clock.now < 3 * STALL_AFTER_S


def test_a_hang_that_the_second_snapshot_does_not_show_is_none():
    jobs = iter([lagging(60), healthy()])
    source = Source(lambda _: next(jobs))
    assert examine(source, STALL_AFTER_S, clock=source.clock).verdict.status == "progressing"


@pytest.mark.parametrize("may_pause", [True, False])
def test_native_stacks_are_taken_only_where_a_pause_is_allowed(may_pause):
    source = Source(lambda _: Job(3).waits(range(3), "allreduce.loss"))
    examine(source, STALL_AFTER_S, may_pause=may_pause, clock=source.clock)
    assert (NATIVE in dict(source.requests)) == may_pause


def starting(state_of_rank_1, has_arrived=False):
    job = Job(2).lags([1])
    for report in job.reports:
        is_late = report.identity.rank == 1 and not has_arrived
        report.horovod.phase = Horovod.LOADED if is_late else Horovod.STARTING
        report.horovod.phase_s = 0 if report.identity.rank == 1 else 60
    job.reports[1].process.state = state_of_rank_1
    return job


def test_the_last_moments_of_a_slow_start_are_no_hang():
    source = Source(lambda now: starting("R", has_arrived=now > 0.5) if now < 2 else healthy())
    assert examine(source, STALL_AFTER_S, clock=source.clock).verdict.status == "progressing"


@pytest.mark.parametrize(("state", "seconds"), [("S", 0), ("R", 3)])
def test_a_rank_that_never_joins_is_reported_and_at_once_if_it_sleeps(state, seconds):
    source = Source(lambda _: starting(state))
    (finding,) = examine(source, STALL_AFTER_S, clock=source.clock).verdict.findings
    assert (finding.kind, finding.ranks, source.clock.now) == ("never_joined", [1], seconds)
