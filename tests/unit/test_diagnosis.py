"""The rules, on snapshots of Horovod jobs."""

import pytest

from hvd_debug.diagnosis import diagnose
from hvd_debug_proto.parts import add_members
from hvd_debug_proto.report_pb2 import Burst, Frame, Horovod
from hvd_debug_proto.snapshot_pb2 import Absence
from tests.builders import ASLEEP, MOVING, SITE, SPINNING, SYNCHRONIZE, Job, lagging_job, own


def causes(job):
    return [(finding.kind, finding.ranks) for finding in diagnose(job.snapshot).findings]


def test_a_lagging_rank_is_named_with_its_line_and_how_it_differs():
    verdict = diagnose(lagging_job())
    (finding,) = verdict.findings
    assert (verdict.status, verdict.hung_seconds) == ("hung", 60)
    assert (finding.kind, finding.ranks, finding.waiting_ranks) == ("lagging", [2], [0, 1, 3])
    assert (finding.location.line, finding.location.function) == (17, "next_batch")
    assert "KMP_AFFINITY=scatter (unset on 0-1,3)" in finding.evidence


@pytest.mark.parametrize(
    ("burst", "activity"),
    [
        (ASLEEP, "blocked"),
        (SPINNING, "spinning"),
        (MOVING, "moving"),
        (Burst(seconds=1, wakeups=100, own_places=[48, 2], stacks=2), "blocked"),  # a polling loop
        (Burst(seconds=1, wakeups=4, own_places=[30, 20], stacks=2), "moving"),
        (Burst(seconds=1, runnable=1, own_places=[50], stacks=12), "moving"),  # model.evaluate()
    ],
)
def test_activity(burst, activity):
    job = Job(2).waits([0], "grad").lags([1], burst=burst)
    assert diagnose(job.snapshot).findings[0].activity == activity


@pytest.mark.parametrize(("after", "activity"), [("done()", "spinning"), ("    more()", "moving")])
@pytest.mark.parametrize("line", [1, 2])
def test_a_while_with_one_line_of_body_is_one_place(line, after, activity):
    frame = own(line)
    frame.context_start, frame.context[:] = 1, ["while n > 0:", "    n += 1", after]
    burst = Burst(seconds=1, runnable=1, own_places=[30, 20], stacks=2)
    job = Job(2).waits([0], "grad").lags([1], burst=burst).at([1], frame)
    assert diagnose(job.snapshot).findings[0].activity == activity


def test_a_wait_younger_than_the_threshold_is_no_hang():
    verdict = diagnose(Job(2).waits([0], "grad", age_s=4).lags([1]).snapshot)
    assert (verdict.status, verdict.findings) == ("unknown", [])


def test_an_old_operation_needs_no_watching_when_it_blocks_every_group():
    job = Job(2, age_s=0).waits([0], "grad", age_s=60).lags([1])
    assert causes(job) == [("lagging", [1])]


def test_an_awaited_rank_with_another_group_must_be_watched():
    job = Job(3, sets=[[1, 2]], age_s=0).waits([0], "grad", age_s=60)
    assert causes(job) == []


def test_a_long_join_beside_working_ranks_is_no_hang():
    job = Job(3).waits([0], "join.noname").waits([1], "grad", age_s=0.1).works([1, 2])
    assert diagnose(job.snapshot).status == "progressing"


def test_a_joined_rank_is_not_blamed_for_a_divergence():
    job = Job(4).waits([0], "join.noname").waits([1], "metric", line=5).waits([2, 3], "grad")
    assert causes(job) == [("diverged", [1])]


def test_a_rank_that_submitted_and_went_on_is_not_waiting():
    assert causes(Job(3).submits([0], "early")) == []
    job = Job(3).waits([0, 1], "grad").submits([2], "early").lags([2])
    assert causes(job) == [("lagging", [2])]


def test_a_rank_that_polls_its_handle_is_waiting():
    loop = own(5, source="while not hvd.poll(h):")
    loop.polls = "poll"
    assert causes(Job(2).submits([0], "grad").at([0], loop).lags([1])) == [("lagging", [1])]


@pytest.mark.parametrize(("still_s", "expected"), [(0, [("lagging", [1])]), (60, [])])
def test_a_rank_that_keeps_napping_may_poll_and_one_that_sleeps_on_does_not(still_s, expected):
    job = Job(2).submits([0], "grad").at([0], own(5, source="time.sleep(pause)")).lags([1])
    thread = job.reports[0].process.threads[0]
    thread.system_call.name, thread.still_s = "clock_nanosleep", still_s
    assert causes(job) == expected


def test_a_late_rank_that_polls_a_child_is_late():
    job = Job(3).waits([0, 1], "grad").submits([2], "early")
    job.at([2], own(5, source="while child.poll() is None: time.sleep(1)"))
    job.reports[2].process.threads[0].system_call.name = "clock_nanosleep"
    assert causes(job) == [("lagging", [2])]


def test_a_tie_names_both_sides():
    job = Job(4).waits([0, 1], "allreduce.a", line=3).waits([2, 3], "allreduce.b", line=5)
    assert causes(job) == [("diverged", [0, 1, 2, 3])]


def test_another_type_of_operation_on_the_same_line_is_no_mismatch():
    job = Job(3).waits([0], "broadcast.a").waits([1, 2], "allreduce.a")
    assert causes(job) == [("diverged", [0])]


def test_unnamed_tensors_out_of_step_get_the_advice_to_name_them():
    job = Job(3).waits([0], "allreduce.noname.8").waits([1, 2], "allreduce.noname.7")
    (finding,) = diagnose(job.snapshot).findings
    assert (finding.kind, finding.ranks) == ("mismatch", [0])
    assert "explicit name=" in finding.advice[0]


def test_a_divergence_and_a_lagging_rank_are_two_causes():
    job = Job(5).waits([0], "metric", line=5).waits([1, 2, 3], "grad").lags([4])
    assert causes(job) == [("lagging", [4]), ("diverged", [0])]


def test_ranks_that_a_lagging_rank_would_release_have_not_diverged():
    job = Job(3).waits([0], "a", "b").waits([1], "a", "c").lags([2])
    assert causes(job) == [("lagging", [2])]


def test_a_stopped_rank_holds_up_even_what_it_has_submitted():
    assert causes(Job(3).waits([0, 1, 2], "grad").stops([1])) == [("stopped", [1])]


def test_a_suspended_job_is_not_hung():
    verdict = diagnose(Job(2).waits([0], "grad").stops([0, 1]).snapshot)
    assert (verdict.status, verdict.findings) == ("unknown", [])
    assert "suspended" in verdict.summary


def test_ranks_in_init_wait_for_the_one_that_is_not():
    job = Job(3)
    for report in job.reports:
        report.horovod.Clear()
        report.horovod.phase = Horovod.LOADED if report.identity.rank == 2 else Horovod.STARTING
        report.horovod.phase_s = 60
    assert causes(job) == [("never_joined", [2])]


def test_an_operation_that_all_have_submitted_blames_nobody():
    assert causes(Job(3).waits([0, 1, 2], "grad")) == [("transport", [])]


def test_a_silent_rank_is_unreachable_and_not_lagging():
    assert causes(Job(3).waits([0, 1], "grad").loses([2])) == [("unreachable", [2])]


def test_a_silent_rank_is_not_blamed_beside_a_seen_cause():
    verdict = diagnose(Job(4).waits([0, 1], "grad").lags([2]).loses([3]).snapshot)
    assert [(f.kind, f.ranks) for f in verdict.findings] == [("lagging", [2])]
    assert [gap.ranks for gap in verdict.unseen] == [[3]]


def test_no_side_is_named_when_unseen_ranks_could_make_it_the_larger():
    job = Job(5).waits([0], "a", line=3).waits([1, 2], "b").loses([3, 4], Absence.ELSEWHERE)
    assert causes(job) == [("diverged", [])]


def test_the_coordinator_speaks_for_a_rank_that_cannot_be_read():
    job = Job(3).waits([0], "grad")
    negotiation = job.reports[0].horovod.process_sets[0].negotiations.add(name="grad", age_s=60)
    negotiation.ready = add_members(job.parts, [0, 1])
    for rank in (1, 2):
        job.reports[rank].ClearField("horovod")
        job.reports[rank].process.ClearField("threads")
    (finding,) = diagnose(job.snapshot).findings
    assert (finding.ranks, finding.waiting_ranks, finding.confidence) == ([2], [0, 1], "possible")
    assert "rank 2 may be waiting too: its stacks could not be read" in finding.evidence


def test_two_claimants_of_a_rank_are_reported_and_neither_is_believed():
    job = Job(3).waits([0, 1], "grad").lags([2])
    job.snapshot.reports.append(job.reports[2])
    verdict = diagnose(job.snapshot)
    assert [finding.kind for finding in verdict.findings] == ["unreachable"]
    assert "both claim this rank" in verdict.unseen[0].why


def test_a_heartbeat_thread_does_not_explain_a_wait_on_a_queue_or_a_graph():
    python = "/env/lib/python3.11"
    heartbeat = [Frame(file=f"{python}/threading.py", function="run"), own(3, "beat", "sleep(9)")]
    for file, function in (f"{python}/queue.py", "get"), (f"{SITE}/tensorflow/session.py", "run"):
        job = Job(2).waits([0], "grad").at([1], *heartbeat)
        threads = job.reports[1].process.threads
        threads.append(threads[0])
        job.at([1], own(20), Frame(file=file, function=function))
        assert diagnose(job.snapshot).findings[0].location.line == 20


@pytest.mark.parametrize(
    ("file", "function", "caller"),
    [
        ("horovod/_keras/callbacks.py", "_average_metrics_in_place", "MetricAverageCallback"),
        ("horovod/_keras/callbacks.py", "on_batch_end", "BroadcastGlobalVariablesCallback"),
        ("acme/callbacks/upload.py", "on_save", "acme's callback on_save"),
    ],
)
def test_an_operation_that_a_callback_makes_on_one_rank_is_put_down_to_it(file, function, caller):
    fit = own(28, source="model.fit(x, callbacks=callbacks)")
    job = Job(3).waits([1, 2], "HorovodAllreduce_grads_0").waits([0], "HorovodAllreduce")
    job.at([1, 2], fit, SYNCHRONIZE)
    job.at([0], fit, Frame(file=f"{SITE}/{file}", function=function), SYNCHRONIZE)
    (finding,) = diagnose(job.snapshot).findings
    assert (finding.kind, finding.ranks, finding.sides[0].caller) == ("diverged", [0], caller)
    assert caller in finding.summary and caller in finding.advice[0]
    assert "tf.cond" not in str(finding)
