"""A rank's history: its bounds, and the timeline and trace that are made of it."""

import math
from dataclasses import replace

import pytest

from hvd_debug.diagnosis import diagnose
from hvd_debug.reports.roles import Roles
from hvd_debug.reports.timeline import timeline
from hvd_debug.reports.trace import trace
from hvd_debug_daemon.collect.history import IntervalHistory
from hvd_debug_proto import history
from hvd_debug_proto.history import Interval
from tests.builders import Job
from tests.paced_jobs import one_slower, paced_job


def lived(working_s, hung_s):
    """Its memory is its age in hours."""
    past = IntervalHistory()
    for at in range(0, working_s + hung_s, 2):
        works = at < working_s
        past.add(Interval(2, 10 * works, 0.1 if works else 1, 50, at / 3600), has_worked=works)
    return past.message(0)


@pytest.mark.parametrize("hung_s", [0, 30, 60, 600, 30_000])
def test_half_an_hour_of_work_is_kept_in_a_kilobyte_however_long_the_hang(hung_s):
    past = lived(7200, hung_s)
    seconds, rates = history.series(past, "seconds"), history.series(past, "operations_per_s")
    working = [length for length, rate in zip(seconds, rates) if rate > 0]
    assert 30 * 60 <= sum(working) <= 40 * 60 and max(working) <= 70
    assert sum(seconds) - sum(working) == pytest.approx(hung_s, rel=0.001)
    assert past.ByteSize() < 1300


def test_merged_intervals_keep_their_means_and_skip_what_was_not_measured():
    merged = history.mean([Interval(1, 10, math.nan, 0, 1), Interval(3, 30, math.nan, math.nan, 2)])
    assert (merged.seconds, merged.operations_per_s, merged.cpu_percent) == (4, 25, 0)
    assert math.isnan(merged.waiting)


def timeline_of(working_s, hung_s, libraries=()):
    job = Job(4, age_s=hung_s).waits([0, 1, 3], "grad").lags([2])
    for report in job.reports:
        report.history.CopyFrom(lived(working_s, hung_s))
        report.progress.seen = True
    verdict = replace(diagnose(job.snapshot), libraries=list(libraries))
    return timeline(verdict, job.snapshot, Roles(verdict, job.snapshot))


def test_the_timeline_sets_the_culprit_apart_and_gives_its_figures_as_they_are_now():
    drawn = timeline_of(7200, 30_000)
    assert [(list(lane.ranks), lane.role, lane.when) for lane in drawn.lanes] == [
        ([2], "cause", "now"),
        ([0, 1, 3], "waiting", "now"),
    ]
    assert drawn.is_squeezed and drawn.stop_x == 0.75 * drawn.WIDTH
    assert [(chart.latest, chart.usual) for chart in drawn.lanes[0].charts][1::2] == [
        ("100%", "10%"),
        ("10.3 GiB", "1.7 GiB"),
    ]


def test_a_short_job_is_drawn_whole_or_not_at_all():
    drawn = timeline_of(4, 20)
    assert not drawn.is_squeezed and drawn.stop_x == pytest.approx(drawn.WIDTH / 6)
    operations = drawn.lanes[0].charts[0].line
    assert operations.startswith("M0,0 ") and operations.endswith(" 120,100")
    assert timeline_of(2, 4) is None


def test_ranks_that_wait_for_a_gpu_are_not_drawn_as_not_waiting():
    [lane, _] = timeline_of(60, 60, ["nccl"]).lanes
    assert [chart.title for chart in lane.charts] == ["Operations", "CPU of all threads", "Memory"]


def test_a_trace_aligns_ranks_that_were_read_at_different_moments_and_says_how():
    job = paced_job(2, one_slower({1}, 0.3))
    for call in job.reports[0].recording.recent:
        call.age_s += 0.7
    events = trace(diagnose(job.snapshot), job.snapshot)["traceEvents"]
    ends = {(e["pid"], e["args"]["number"]): e["ts"] + e["dur"] for e in events if e["ph"] == "X"}
    assert len(ends) == 64 and min(event["ts"] for event in events) == 0
    assert all(abs(end - ends[1, number]) <= 2 for (_, number), end in ends.items())
    assert [event["args"]["name"] for event in events if event["name"] == "process_name"] == [
        "rank 1 (node1), aligned by the moment at which it was read",
        "rank 0 (node1), aligned with rank 1 by the ends of their collectives",
    ]
