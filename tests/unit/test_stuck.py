"""Chains of waits, file locks between ranks, and jobs in which nobody moves."""

import pytest

from hvd_debug.diagnosis import diagnose
from hvd_debug.privacy import redact
from hvd_debug.run.watchdog import Watchdog
from hvd_debug_daemon.probes import polled_files, syntax
from hvd_debug_proto.parts import add_stack
from hvd_debug_proto.report_pb2 import Step
from hvd_debug_proto.snapshot_pb2 import Absence
from tests.builders import MOVING, SPINNING, Job, own
from tests.fake_clock import FakeClock


def causes(job):
    return [(one.kind, one.ranks, one.confidence) for one in diagnose(job.snapshot).findings]


def still(seconds, size=3):
    job = Job(size, age_s=seconds).lags(range(size))
    for report in job.reports:
        report.process.threads[0].still_s = seconds
    return job


def waits_for(job, rank, kind=Step.FILE_LOCK, pid=0):
    report = job.reports[rank]
    step = report.chains.add(tid=report.process.threads[0].tid).steps.add(kind=kind)
    step.target = "/data/cache.lock"
    if pid:
        step.holder.pid = pid
    return step


def test_it_takes_ten_thresholds_on_every_rank():
    assert causes(still(50)) == [("stuck", [0, 1, 2], "possible")]
    assert causes(still(49)) == []
    job = still(500)
    job.reports[1].process.threads[0].still_s = 3
    assert causes(job) == []


@pytest.mark.parametrize("burst", [MOVING, SPINNING])
def test_one_busy_rank_clears_them_all(burst):
    assert causes(still(500).lags([2], burst=burst)) == []


@pytest.mark.parametrize(
    ("state", "still_s", "is_stuck"), [("R", 500, False), ("S", 3, False), ("S", 490, True)]
)
def test_ranks_are_stuck_only_if_the_process_that_they_wait_for_is(state, still_s, is_stuck):
    job = still(500)
    waits_for(job, 0, pid=77).holder.threads.add(tid=77, state=state, still_s=still_s)
    assert bool(causes(job)) == is_stuck


def test_a_lock_moves_the_blame_to_its_holder():
    job = Job(3).waits([0], "loss").lags([1, 2])
    waits_for(job, 1, pid=job.reports[2].process.pid)
    assert causes(job) == [("lagging", [2], "certain")]


def test_the_same_pid_on_another_host_is_no_holder():
    job = Job(3, ranks_per_host=2).waits([0, 2], "loss").lags([1])
    waits_for(job, 1, pid=job.reports[2].process.pid)
    assert causes(job) == [("lagging", [1], "certain")]


def test_a_cycle_is_in_doubt_if_another_thread_may_hold_the_lock():
    job = Job(3).waits([0, 2], "loss").lags([1])
    waits_for(job, 1, pid=job.reports[2].process.pid)
    assert causes(job) == [("deadlock", [2], "certain")]
    job.reports[2].process.threads.add(tid=9, stack=add_stack(job.parts, [own(5, "save")]))
    assert causes(job) == [("deadlock", [2], "possible")]


def test_a_holders_command_is_redacted():
    job = Job(2).waits([0], "loss").lags([1])
    holder = waits_for(job, 1, pid=77).holder
    holder.command.extend(["/bin/sync-data", "--token", "opensesame"])
    holder.threads.add(tid=77, state="S")
    redact(job.snapshot)
    (finding,) = diagnose(job.snapshot).findings
    assert finding.chain[-1].command == ["sync-data", "--token", "[redacted]"]


@pytest.mark.parametrize(
    ("absence", "abort_after_s", "aborted_at"),
    [
        (None, None, None),
        (None, 200, 200),
        (Absence.GONE, None, 50),
        (Absence.SILENT, 200, None),
    ],
)
def test_when_a_stuck_job_is_reported_and_aborted(absence, abort_after_s, aborted_at):
    clock, reported, aborted = FakeClock(), [], []
    began = clock.now + 7  # so that the first look comes too soon

    def look(*_):
        job = still(max(clock.now - began, 0))
        return (job if absence is None else job.loses([2], absence)).snapshot

    watchdog = Watchdog(
        look,
        lambda _: reported.append(clock.now - began),
        lambda: aborted.append(clock.now - began),
        abort_after_s,
        clock,
    )
    while not aborted and clock.now < began + 300:
        clock.sleep(1)
        watchdog.step(5, 0, 0, printed=int(clock.now), operations=0)
    assert reported == [pytest.approx(50, abs=2)] and watchdog.is_hung
    assert aborted == ([pytest.approx(aborted_at, abs=4)] if aborted_at else [])


def polling_loop(source):
    function = ("later", 2) if "def later" in source else ("<module>", 1)
    line = source[: source.index("sleep")].count("\n") + 1
    loops = syntax.function_at(source, function[1], function[0]).loops_around(line)
    return next(filter(polled_files.polls, loops), None)


@pytest.mark.parametrize(
    "source",
    [
        "for step in range(9):\n sleep(1)",
        "while step < 9:\n sleep(1)\n step += 1",
        "while self.step < 9:\n sleep(1)\n self.step += 1",
        "while time.time() < end:\n sleep(1)",
        "while True:\n def later():\n  sleep(1)",
    ],
)
def test_loops_that_end_by_themselves_do_not_poll(source):
    assert polling_loop(source) is None


@pytest.mark.parametrize(
    ("source", "until_it_goes"),
    [
        ("while os.path.exists(p):\n sleep(1)", [True]),
        ("while not (p.exists() and is_whole(p)):\n sleep(1)", [False]),
        ("for _ in range(9):\n if p.is_file():\n  break\n sleep(1)", [False]),
        ("while True:\n if not exists(p):\n  return\n sleep(1)", [True]),
        ("while True:\n if not exists(p):\n  sleep(1)", [False]),
        ("while not redis.exists(p):\n sleep(1)", []),
    ],
)
def test_whether_a_loop_waits_for_a_file_to_come_or_to_go(source, until_it_goes):
    loop = polling_loop(source)
    assert [goes for _, goes in polled_files.tested_files(loop)] == until_it_goes
