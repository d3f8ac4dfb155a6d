"""Which ranks are named as stragglers, and what `run` says of them."""

import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hvd_debug.diagnosis import diagnose
from hvd_debug.reports.markdown import render_markdown
from hvd_debug.reports.text import render
from hvd_debug.run.straggler_watch import StragglerWatch
from hvd_debug_proto import history
from hvd_debug_proto.report_pb2 import SEND
from hvd_debug_proto.service_pb2 import PROFILE
from tests.builders import own
from tests.fake_clock import FakeClock
from tests.paced_jobs import COMPUTE, LOAD, one_slower, paced_job

SEEDS = st.integers(0, 10**6)


def named(job):
    return [straggler.ranks for straggler in diagnose(job.snapshot).stragglers]


def test_a_slow_rank_is_named_with_its_cost_its_line_and_how_it_differs():
    job = paced_job(8, one_slower({5}, 0.3)).has_environment([5], OMP_NUM_THREADS="8")
    verdict = diagnose(job.snapshot)
    (found,) = verdict.to_dict()["stragglers"]
    assert (verdict.status, verdict.findings) == ("progressing", [])
    assert (found["ranks"], found["lost_fraction"], found["location"]["line"]) == ([5], 0.22, 41)
    assert found["summary"] == (
        "rank 5 (node2) is last in 100% of steps, and costs the job 22% of its time; "
        "it spends the difference in `load_batch`, train.py:41"
    )
    for text in (render(verdict, job.snapshot), render_markdown(verdict, job.snapshot)):
        assert found["summary"] in text and "OMP_NUM_THREADS=8 (1 on 0-4,6-7)" in text


@settings(max_examples=25)
@given(st.integers(2, 6), st.floats(0.15, 5), SEEDS, st.data())
def test_the_slow_rank_is_found_and_no_other(size, by, seed, data):
    slow = data.draw(st.integers(0, size - 1))
    assert named(paced_job(size, one_slower({slow}, by), seed=seed)) == [[slow]]


@settings(max_examples=40)
@given(st.integers(2, 6), st.sampled_from([0, 0.3, 1]), st.sampled_from([0.1, 1, 5]), SEEDS)
def test_nobody_is_named_if_the_ranks_are_even_or_slow_by_turns(size, by, step_s, seed):
    turns = random.Random(seed).choices(range(size), k=2000)

    def work(rank, chance, step):
        return one_slower({turns[step]}, by, step_s)(rank, chance, step)

    assert named(paced_job(size, work, seed=seed, seconds=170, profiled=step_s < 1)) == []


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(10, 21), st.floats(0, 4)), min_size=2, max_size=5))
def test_the_ranks_of_a_young_job_need_not_have_been_measured_equally_long(measured):
    job = paced_job(len(measured), one_slower({1}, 0.5), seconds=44)
    for report, (count, age_s) in zip(job.reports, measured):
        shares = [math.nan] * 3 + history.series(report.history, "waiting")[-count:]
        intervals = [history.Interval(2, 10, share, 50, 1) for share in shares]
        report.history.CopyFrom(history.encode(intervals, age_s))
        report.profile.waiting[:] = [0] * 4  # samples see no wait within a TensorFlow graph
    assert named(job) == [[1]]


def test_one_slow_rank_is_found_among_many():
    job = paced_job(300, one_slower({201}, 0.3, step_s=0.5), seconds=44)
    (found,) = diagnose(job.snapshot).stragglers
    assert (found.ranks, len(found.peers)) == ([201], 299)


def test_long_steps_are_compared_over_a_longer_time():
    job = paced_job(4, one_slower({1}, 0.2, step_s=12, jitter=0.02), seconds=170)
    (found,) = diagnose(job.snapshot).stragglers
    assert (found.ranks, found.seconds) == ([1], 160)


def test_the_ranks_of_a_slow_host_are_one_straggler():
    job = paced_job(8, one_slower({4, 5, 6, 7}, 0.3), recorded=False)
    (found,) = diagnose(job.snapshot).stragglers
    assert found.summary.startswith("ranks 4-7 (node2) keep the others waiting")
    assert [(one.what, one.value) for one in found.differences] == [("host", "node2")]


@pytest.mark.parametrize("size", [2, 3, 5])
@pytest.mark.parametrize(
    "masters_work",
    [[], [(own(70, "aggregate"), 0.2)], [(own(58), 0.2)]],
    ids=["idle", "calls", "inline"],
)
@pytest.mark.parametrize("workers_line", [COMPUTE, own(56)], ids=["a function", "the loop"])
def test_a_master_and_its_workers_are_no_stragglers(size, masters_work, workers_line):
    job = paced_job(size, lambda rank, *_: [(workers_line, 0.1)] if rank else masters_work)
    assert named(job) == []


def test_a_slow_worker_is_named_beside_an_idle_master():
    job = paced_job(4, lambda rank, *_: [(LOAD, 0.1 + 0.03 * (rank == 2))] if rank else [])
    assert named(job) == [[2]]


@pytest.mark.parametrize(("is_ring", "expected"), [(False, []), (True, [[1]])])
def test_stages_are_not_compared_but_a_grids_neighbours_are(is_ring, expected):
    job = paced_job(3, one_slower({1}, 0.5))
    for rank, report in enumerate(job.reports):
        for peer in (rank - 1, rank + 1):
            if is_ring or 0 <= peer < 3:
                report.recording.recent.add(
                    library="mpi4py", name="Isend", kind=SEND, peer=peer % 3
                )
    assert named(job) == expected


def test_on_a_gpu_and_without_samples_we_say_that_it_cannot_be_told():
    on_gpus = paced_job(4, one_slower({1}, 0.3), recorded=False)
    on_gpus.reports[0].surroundings.gpus.add(uuid="GPU-0")
    unsampled = paced_job(4, one_slower({1}, 0.3), profiled=False)
    for job, ranks, why in ((on_gpus, [], "enqueued"), (unsampled, [1], "same work")):
        verdict = diagnose(job.snapshot)
        (gap,) = verdict.unseen
        assert (verdict.stragglers, gap.what, gap.ranks) == ([], "stragglers", ranks)
        assert why in gap.why


@pytest.mark.parametrize(("by", "expected"), [(0.3, [[1]]), (0.05, [])])
def test_samples_alone_name_a_rank_only_beyond_their_own_noise(by, expected):
    job = paced_job(4, one_slower({1}, by), recorded=False)
    for report in job.reports:
        report.ClearField("history")
        report.ClearField("horovod")
    assert named(job) == expected


@given(st.binary(max_size=80), st.binary(max_size=80))
def test_any_bytes_in_a_history_give_a_verdict(seconds, waiting):
    job = paced_job(2, one_slower((), 0, step_s=2))
    job.reports[0].history.seconds, job.reports[0].history.waiting = seconds, waiting
    assert diagnose(job.snapshot).status == "progressing"


def test_run_tells_of_a_straggler_once_and_again_when_it_changes(capfd):
    clock, sampled, job = FakeClock(), [], None

    def look(depth, suspects=()):
        sampled.extend([tuple(suspects)] * (depth == PROFILE))
        return job.snapshot

    watch, said = StragglerWatch(look, clock), []
    assert not watch.is_due(0.01)
    for slow in ({1}, {2}, ()):
        job = paced_job(3, one_slower(slow, 0.3))
        for _ in range(20):
            clock.sleep(10)
            if watch.is_due(0.2 * len(slow)):
                watch.look(60)
        said.append([line[:34] for line in capfd.readouterr().err.splitlines()])
    assert said == [
        ["hvd-debug: straggler: rank 1 (node"],
        ["hvd-debug: straggler: rank 2 (node", "hvd-debug: rank 1 no longer holds "],
        ["hvd-debug: rank 2 no longer holds "],
    ]
    assert (watch.stragglers, watch.is_due(0), sampled) == ([], False, [])
