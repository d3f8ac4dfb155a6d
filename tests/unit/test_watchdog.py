"""When `run` takes a snapshot, reports a hang and aborts the job."""

import re

import pytest

from hvd_debug.diagnosis.thresholds import PATIENCE
from hvd_debug.run.watchdog import Watchdog
from tests.builders import ASLEEP, MOVING, SPINNING
from tests.unit.scripted_job import THRESHOLD_S, ScriptedJob


class Watched(ScriptedJob):
    def __init__(self, *, abort_after_s=None, aborts=True):
        super().__init__()
        self.reported, self.aborted = [], []  # each at which age of the hang
        self.alarms, self.prints = 0, True
        self._watchdog = Watchdog(
            self.look,
            lambda _: self.reported.append(self.oldest_wait_s),
            (lambda: self.aborted.append(self.oldest_wait_s)) if aborts else None,
            abort_after_s,
            self.clock,
        )

    def run(self, seconds):
        for _ in range(seconds):
            if not self.aborted:
                self.clock.sleep(1)
                printed = int(self.clock.now) if self.prints else 0
                self._watchdog.step(THRESHOLD_S, self.oldest_wait_s, self.alarms, printed, printed)


def recoveries(capfd):
    """The length of each hang that the user has been told is over."""
    return list(map(int, re.findall(r"recovered, .* about (\d+) s", capfd.readouterr().err)))


def test_a_healthy_job_that_prints_is_never_polled():
    job = Watched()
    job.run(3600)
    assert (job.snapshots_taken, job.reported) == (0, [])


def test_a_silent_job_is_polled_seldom_and_told_of_once_if_nothing_moves(capfd):
    job = Watched()
    job.prints = False
    job.run(2 * PATIENCE * THRESHOLD_S)
    assert (job.snapshots_taken, capfd.readouterr().err) == (2, "")
    job.is_idle = True
    job.run(3 * PATIENCE * THRESHOLD_S)
    assert capfd.readouterr().err.count("no rank is seen to move") == 1
    assert job.reported == job.aborted == []


@pytest.mark.parametrize("burst", [ASLEEP, SPINNING], ids=["blocked", "spinning"])
def test_even_the_shortest_abort_after_takes_a_second_look(burst):
    job = Watched(abort_after_s=1)
    job.hang(burst)
    job.run(60)
    assert (job.reported, job.aborted) == ([THRESHOLD_S], [THRESHOLD_S + 1])


@pytest.mark.parametrize("burst", [MOVING, ASLEEP, SPINNING, None])
def test_a_late_rank_is_reported_at_once_and_aborted_late(burst):
    job = Watched()
    job.hang(burst)
    job.run(200)
    assert job.reported == [THRESHOLD_S]
    assert job.aborted == [pytest.approx(PATIENCE * THRESHOLD_S + 2.5, abs=2.5)]


def test_a_rank_that_may_be_waiting_too_is_never_aborted():
    job = Watched()
    job.has_native_stacks = False  # it spins in compiled code, and we cannot see in which
    job.hang(SPINNING)
    job.run(300)
    assert (job.reported, job.aborted) == ([THRESHOLD_S], [])


def test_a_rank_that_has_worked_keeps_its_time_through_a_pause():
    job = Watched(abort_after_s=1)
    job.hang(MOVING)
    job.run(30)
    job.hang(ASLEEP)
    job.run(200)
    assert job.aborted == [pytest.approx(PATIENCE * THRESHOLD_S + 2.5, abs=2.5)]


def test_proof_that_comes_late_in_a_hang_must_itself_last_for_a_threshold():
    job = Watched()
    job.hang(MOVING)
    job.run(3 * THRESHOLD_S)
    job.has_raised = True
    job.run(THRESHOLD_S)
    assert job.aborted == []
    job.run(THRESHOLD_S)
    assert len(job.aborted) == 1


def test_time_in_a_debugger_does_not_count_towards_an_abort():
    job = Watched()
    job.is_at_prompt = True
    job.hang()
    job.run(1000)
    assert (job.reported, job.aborted) == ([THRESHOLD_S], [])
    job.is_at_prompt = False
    job.run(1000)
    assert job.aborted == [pytest.approx(1000 + PATIENCE * THRESHOLD_S, abs=THRESHOLD_S)]


def test_a_server_that_has_long_been_idle_gets_a_whole_threshold_for_a_request():
    job = Watched(abort_after_s=1)
    job.hang()
    for is_listening, seconds in (True, 1000), (False, THRESHOLD_S - 1), (True, 1000):
        job.is_listening = is_listening
        job.run(seconds)
    assert job.reported == job.aborted == []
    job.is_listening = False
    job.run(3 * THRESHOLD_S)
    assert len(job.reported) == len(job.aborted) == 1


@pytest.mark.parametrize(
    ("burst", "abort_after_s", "expected_s"),
    [(ASLEEP, 300, 300), (MOVING, 300, 300), (MOVING, 30, 100), (ASLEEP, 1, THRESHOLD_S)],
)
def test_abort_after_delays_the_abort_and_not_the_report(burst, abort_after_s, expected_s):
    job = Watched(abort_after_s=abort_after_s)
    job.hang(burst)
    job.run(400)
    assert job.reported == [THRESHOLD_S]
    assert job.aborted == [pytest.approx(expected_s + 2.5, abs=2.5)]


def test_a_job_is_looked_at_once_in_a_threshold_until_a_late_abort():
    job = Watched(abort_after_s=3600)
    job.hang()
    job.run(THRESHOLD_S)
    for_one_look = job.snapshots_taken
    job.run(100 * THRESHOLD_S)
    assert job.snapshots_taken <= 101 * for_one_look


def test_a_suspension_uses_up_none_of_the_grace():
    job = Watched()
    job.hang(MOVING)
    job.run(20)
    job.suspend(3600)
    job.run(60)
    assert (len(job.reported), job.aborted) == (1, [])


def test_each_hang_is_reported_once_and_so_is_its_end(capfd):
    job = Watched(abort_after_s=3600)
    for _ in range(2):
        job.hang()
        job.run(50)
        job.recover()
        job.run(10)
    assert job.reported == [THRESHOLD_S, THRESHOLD_S]
    assert recoveries(capfd) == [pytest.approx(52, abs=3)] * 2


def test_the_stall_inspector_brings_the_report_forward_but_not_the_abort():
    job = Watched(abort_after_s=1)
    job.hang()
    job.run(3)
    job.alarms += 1
    job.run(1)
    assert (job.reported, job.aborted) == ([4], [])
    job.run(THRESHOLD_S)
    assert job.aborted == [THRESHOLD_S]


@pytest.mark.parametrize("aborts", [True, False])
def test_a_hang_is_reported_once_more_when_an_unreachable_rank_comes_into_view(aborts, capfd):
    job = Watched(aborts=aborts)
    job.hang()
    for is_lost, reports in (True, 1), (False, 2), (True, 2), (False, 2):
        job.is_lost = is_lost
        job.run(2 * THRESHOLD_S)
        assert len(job.reported) == reports
    job.run(200)
    assert (len(job.reported), len(job.aborted), recoveries(capfd)) == (2, aborts, [])


def test_a_rank_that_shows_progress_gets_its_ten_thresholds_only_once_that_stops():
    job = Watched()
    job.moves_data = True
    job.hang()
    job.run(500)
    assert (job.reported, job.aborted) == ([THRESHOLD_S], [])
    job.moves_data = False
    job.run(500)
    assert job.aborted == [pytest.approx(500 + PATIENCE * THRESHOLD_S, abs=THRESHOLD_S)]


@pytest.mark.parametrize(("abort_after_s", "expected_s"), [(30, 100), (300, 300)])
def test_abort_after_holds_for_a_rank_that_shows_progress(abort_after_s, expected_s):
    job = Watched(abort_after_s=abort_after_s)
    job.moves_data = True
    job.hang()
    job.run(400)
    assert job.aborted == [pytest.approx(expected_s + 2.5, abs=2.5)]
