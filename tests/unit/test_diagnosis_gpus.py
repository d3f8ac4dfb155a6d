"""Hangs on GPUs whose cause Flight Recorder shows only in part, or not at all."""

import pytest

from hvd_debug.diagnosis import diagnose
from hvd_debug_proto.parts import add_stack
from hvd_debug_proto.report_pb2 import RECEIVE, SEND, Ending, Frame, StackCall, Step
from tests.builders import SITE, own
from tests.unit.test_diagnosis_asynchronous import TorchJob


def replaying(size, late):
    """The others wait for a CUDA graph, whose collective has no record."""
    job = TorchJob(size).enqueues(range(size), "all_reduce", done=True).lags(late)
    for rank in late:
        job.reports[rank].surroundings.gpus.add(uuid=f"GPU-{rank}", busy_percent=0)
    return job.syncs([rank for rank in range(size) if rank not in late])


@pytest.mark.parametrize(
    ("size", "late", "confidence"),
    [(3, [1], "likely"), (2, [1], "possible"), (5, [1, 3], "possible")],
)
def test_the_only_idle_gpu_of_several_is_that_of_the_late_rank(size, late, confidence):
    assert replaying(size, late).findings() == [("lagging", late, confidence)]


def test_busy_gpus_prove_little_if_their_ranks_wait_on_different_lines():
    job = replaying(3, [1]).at([2], own(50, source="score.item()"))
    assert job.findings() == [("lagging", [1], "possible")]


@pytest.mark.parametrize(
    ("expects", "others_finish", "expected"),
    [
        (40, True, ("mismatch", [], "likely")),
        (40, False, ("mismatch", [], "likely")),
        (32, False, ("transport", [], "likely")),
    ],
)
def test_the_totals_of_an_all_to_all_tell_wrong_splits_from_a_dead_link(
    expects, others_finish, expected
):
    job, sent = TorchJob(3).syncs(range(3)), ["float32[4, 8]"]
    job.enqueues([0, 2], "all_to_all", done=others_finish, inputs=sent, outputs=sent)
    job.enqueues([1], "all_to_all", inputs=sent, outputs=[f"float32[{expects}]"])
    assert job.findings() == [expected]
    summary = diagnose(job.snapshot).summary
    assert ("96 elements are sent and 104 expected" in summary) == (expects == 40)


def test_a_message_behind_one_without_a_match_is_not_blamed_on_the_network():
    job = TorchJob(2).syncs(range(2))
    job.enqueues([0], "recv", kind=RECEIVE, peer=1).enqueues([0], "send", kind=SEND, peer=1)
    job.enqueues([1], "recv", kind=RECEIVE, peer=0)
    assert job.findings() == [("deadlock", [0, 1], "possible")]


@pytest.mark.parametrize(
    ("outermost", "frozen_s", "status"),
    [
        (own(8), 0, "progressing"),
        (own(8), 30, "unknown"),
        (Frame(file="/env/lib/python3.11/threading.py"), 0, "unknown"),
    ],
)
def test_a_long_backward_pass_progresses_while_autograd_runs_python(outermost, frozen_s, status):
    engine = Frame(file=f"{SITE}/torch/autograd/graph.py", function="_engine_run_backward")
    job = TorchJob(2).at([0, 1], own(30), engine)
    for report in job.reports:
        report.process.threads.add(stack=add_stack(job.parts, [outermost, own(9, "hook")]))
        report.progress.frozen_s = frozen_s
    assert diagnose(job.snapshot).status == status


def test_a_hook_that_waits_for_a_lock_of_the_main_thread_is_the_late_ranks_line():
    engine = Frame(file=f"{SITE}/torch/autograd/graph.py", function="_engine_run_backward")
    job = TorchJob(2).enqueues([0], "all_reduce").syncs([0]).lags([1], target="")
    report = job.at([1], own(30), engine).reports[1]
    report.process.threads[0].tid = report.process.pid
    report.process.threads.add(tid=9, stack=add_stack(job.parts, [own(9, "hook")]))
    holder = report.chains.add(tid=9).steps.add(kind=Step.LOCK, target="lock").holder
    holder.pid = report.process.pid
    holder.threads.append(report.process.threads[0])
    (finding,) = diagnose(job.snapshot).findings
    assert (finding.ranks, finding.location.line) == ([1], 9)


@pytest.mark.parametrize(
    ("call", "has_sent", "confidence"),
    [
        ("cudaStreamSynchronize", False, "likely"),
        ("cudaFree", False, "possible"),
        ("cudaStreamSynchronize", True, "possible"),
    ],
)
def test_a_gpu_that_has_not_started_is_named_if_its_watchdog_would_know(call, has_sent, confidence):
    job = TorchJob(3).syncs(range(3)).in_native_code([1], call)
    job.enqueues([0] * has_sent, "send", kind=SEND, peer=2, done=True)
    job.enqueues([0, 2], "all_reduce", started=True).enqueues([1], "all_reduce")
    assert job.findings() == [("transport", [1], confidence)]


def with_captured_message(size):
    """Ranks 0 and 1 have a message in a CUDA graph, whose entries stay open for ever."""
    job = TorchJob(size).enqueues([0], "send", kind=SEND, peer=1, source="dist.send(x, 1)")
    return job.enqueues([1], "recv", kind=RECEIVE, peer=0, source="dist.recv(x, 0)")


def test_a_message_is_not_under_way_on_an_idle_gpu():
    job = with_captured_message(2).syncs([0]).lags([1], target="")
    job.reports[1].surroundings.gpus.add(uuid="GPU-1", busy_percent=0)
    assert [finding[:2] for finding in job.findings()] == [("lagging", [1])]


def test_the_network_is_not_blamed_while_a_captured_messages_peer_comes_to_rest():
    job = with_captured_message(2).syncs([0]).lags([1], target="")
    job.reports[1].surroundings.gpus.add(uuid="GPU-1", busy_percent=0)
    job.reports[1].progress.moved_s = 4
    assert job.findings() == []


@pytest.mark.parametrize("has_finished", [[], [0], [0, 1]])
def test_a_captured_message_is_no_hang_when_the_peers_record_is_missing(has_finished):
    job = with_captured_message(2).syncs([0, 1])
    job.reports[0].ClearField("flight_recorder")
    for rank in has_finished:
        job.reports[rank].ending.CopyFrom(Ending(orderly=True, gone=True, age_s=6 - rank))
    for report in job.reports:  # their waits for the GPU keep returning
        report.progress.frozen_s = 0
        report.stack_call.CopyFrom(
            StackCall(library="cuda", name=".item()", step=StackCall.DEVICE_SYNC)
        )
    assert job.findings() == []


def test_a_rank_that_stands_still_in_a_receive_waits_for_a_peer_that_left_no_record():
    job = with_captured_message(2).syncs([1])
    job.reports[0].ClearField("flight_recorder")
    job.reports[0].ending.CopyFrom(Ending(orderly=True, gone=True, age_s=60))
    assert job.findings() == [("crashed", [0], "certain")]


def test_a_message_that_later_calls_have_passed_does_not_hide_a_laggard():
    job = with_captured_message(3).enqueues(range(3), "all_reduce", done=True)
    job.enqueues([0, 1], "all_reduce").syncs([0, 1]).lags([2])
    assert job.findings() == [("lagging", [2], "certain")]


@pytest.mark.parametrize(("has_joined", "kind"), [(False, "never_joined"), (True, "lagging")])
def test_a_rank_that_misses_the_first_collective_may_never_have_joined(has_joined, kind):
    job = TorchJob(3).lags([0])
    for rank, report in enumerate(job.reports):
        report.ClearField("flight_recorder")
        if rank or has_joined:
            report.flight_recorder.started.append("torch.distributed")
        if rank:
            call = StackCall(library="torch.distributed", name="barrier", age_s=60, frozen=True)
            report.stack_call.CopyFrom(call)
    assert job.findings() == [(kind, [0], "likely")]


def test_the_sides_of_a_deadlock_across_groups_name_their_groups():
    job = TorchJob(2, tp=[0, 1], ep=[0, 1]).syncs([0, 1])
    job.enqueues([0], "all_reduce", "tp").enqueues([1], "all_reduce", "ep")
    for report in job.reports:
        for group in report.flight_recorder.groups[1:]:
            group.description = f"mesh_{group.id}"
    (finding,) = diagnose(job.snapshot).findings
    assert finding.kind == "deadlock"
    assert [side.arguments["group"] for side in finding.sides] == ["mesh_tp", "mesh_ep"]
