"""The rank reader's ages, on a real process and a clock that the test moves."""

import os
import signal
from pathlib import Path

import pytest

from hvd_debug_daemon import frameworks
from hvd_debug_daemon.collect.suspensions import Suspensions
from hvd_debug_daemon.frameworks import mpi4py
from hvd_debug_daemon.inrank import procfs
from hvd_debug_daemon.probes import process
from hvd_debug_proto.report_pb2 import RankReport
from hvd_debug_proto.service_pb2 import ACTIVITY, COUNTERS, STACKS
from tests.fake_clock import FakeClock
from tests.harness import until
from tests.plain_process import read_process

THRESHOLD_S = 8
# Like mpi4py's, this call is compiled and has no frame.
IN_A_BARRIER = """lock = threading.Lock(); lock.acquire()
class comm: Barrier = lock.acquire
ready(); comm.Barrier()"""


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
def reader(tmp_path, clock, monkeypatch):
    """That of a rank which has just been seen to begin a wait."""
    monkeypatch.setattr(frameworks, "loaded", lambda _: [mpi4py])
    with read_process(tmp_path, IN_A_BARRIER, clock) as reader:
        until(lambda: reader.report(STACKS).stack_call.name == "Barrier")
        reader.tick(THRESHOLD_S)
        yield reader


def tick_for(seconds, reader, clock):
    for _ in range(seconds):
        clock.sleep(1)
        waiting_s = reader.tick(THRESHOLD_S)
    return waiting_s


def send(reader, number):
    os.kill(reader.pid, number)
    until(lambda: (procfs.stat(reader.pid).state == "T") == (number == signal.SIGSTOP))


def test_a_wait_grows_older_with_each_tick(reader, clock):
    assert tick_for(5, reader, clock) == 5
    report = reader.report(STACKS)
    assert (report.stack_call.age_s, report.progress.idle_s) == (5, 5)
    assert report.stack_call.frozen and report.progress.frozen_s >= 2


def test_the_time_for_which_we_were_suspended_with_the_rank_is_no_waiting(reader, clock):
    tick_for(2, reader, clock)
    clock.sleep(600)
    progress = reader.report(COUNTERS).progress  # a request may come before the next tick
    assert progress.idle_s == 2 and progress.unsuspended_s < THRESHOLD_S
    assert tick_for(3, reader, clock) == 5
    assert reader.report(STACKS).stack_call.age_s == 5


def test_the_time_for_which_the_rank_alone_was_stopped_is_no_waiting(reader, clock):
    tick_for(2, reader, clock)
    send(reader, signal.SIGSTOP)
    assert tick_for(10, reader, clock) == 2
    assert reader.report(COUNTERS).progress.idle_s == 12  # its peers do wait for it
    send(reader, signal.SIGCONT)
    assert tick_for(1, reader, clock) == 2
    assert reader.report(COUNTERS).progress.idle_s == 2


def test_a_sleeping_rank_stays_frozen(tmp_path, clock):
    with read_process(tmp_path, "ready(); input()", clock) as reader:
        until(lambda: reader.report(STACKS).process.threads[0].system_call.on_stdin)
        reader.report(STACKS)
        clock.sleep(6)
        assert reader.report(STACKS).progress.frozen_s == 6


def test_every_age_loses_the_part_of_it_that_was_suspended(clock):
    suspensions = Suspensions(clock)
    suspensions.observe(True)
    clock.sleep(100)
    suspensions.observe(False)
    clock.sleep(3)
    report = RankReport()
    queue = report.horovod.process_sets.add(pending_s=[1, 50, 110], unchanged_s=104)
    queue.negotiations.add(age_s=105)
    report.recording.open.add(age_s=106)
    report.flight_recorder.open.add(age_s=107)
    suspensions.deduct_from(report, None)
    assert (queue.pending_s, queue.unchanged_s, queue.negotiations[0].age_s) == ([1, 3, 10], 4, 5)
    assert (report.recording.open[0].age_s, report.flight_recorder.open[0].age_s) == (6, 7)


def test_ticks_read_no_details_of_a_moving_rank_but_a_report_has_them(tmp_path, clock, monkeypatch):
    described, describe = [], process.describe
    monkeypatch.setattr(process, "describe", lambda pid: described.append(pid) or describe(pid))
    code = "steps = []; ready()\nwhile input(): steps.append([]); ready()"
    with read_process(tmp_path, code, clock) as reader:
        for _ in range(12):
            before = process.thread_usage(reader.pid, reader.pid).wakeups
            Path(f"/proc/{reader.pid}/fd/0").write_text("go\n")
            until(lambda: process.thread_usage(reader.pid, reader.pid).wakeups > before)  # noqa: B023
            tick_for(1, reader, clock)
        assert len(described) == 1  # at the first look, when it was not known to move
        assert reader.report(COUNTERS).process.command and len(described) == 2


@pytest.mark.parametrize(
    ("thread", "seconds"), [("time.sleep(600)", 0), ("while True: time.sleep(0.01)", 1)]
)
def test_a_rank_is_watched_for_a_second_unless_all_its_threads_have_slept_for_one(
    tmp_path, clock, thread, seconds
):
    code = f"threading.Thread(target=exec, args=[{thread!r}, vars()]).start(); ready(); input()"
    with read_process(tmp_path, code, clock) as reader:
        sleepers = [reader.pid] if seconds else process.thread_list(reader.pid)
        until(lambda: all(process.longest_sleep_s(reader.pid, tid) > 1.5 for tid in sleepers))
        began = clock.monotonic()
        assert reader.report(ACTIVITY).process.threads[0].burst.seconds > 1
        assert clock.monotonic() - began == pytest.approx(seconds)
