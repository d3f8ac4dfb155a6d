"""Sources that are added, withheld or at odds, and absence that nothing proves."""

import json
import random
import signal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hvd_debug.diagnosis import diagnose
from hvd_debug.diagnosis.analysis import Analysis
from hvd_debug.diagnosis.suspects import ranks_to_unwind
from hvd_debug.logs.files import read_logs
from hvd_debug_proto.native_calls import native_call
from hvd_debug_proto.parts import add_members, add_stack
from hvd_debug_proto.report_pb2 import RECEIVE, SEND, Burst, Frame, StackCall
from tests.builders import SPINNING, Job, own
from tests.job_output import evidence_of, tagged, traceback, warning
from tests.nccl_model.programs import FAULTS, Program
from tests.nccl_model.reports import GpuJob
from tests.nccl_model.trials import Trial
from tests.unit.test_diagnosis_asynchronous import TorchJob
from tests.unit.test_recorded_diagnosis import CLOSED, RecordedJob

SOURCES = ("flight_recorder", "recording")


def findings(job):
    return [(f.kind, f.ranks, f.confidence) for f in diagnose(job.snapshot).findings]


def without_horovod(size):
    job = Job(size)
    for report in job.reports:
        report.ClearField("horovod")
    return job


def in_call(job, ranks, library, name, **details):
    for rank in ranks:
        call = StackCall(library=library, name=name, age_s=60, frozen=True)
        call.MergeFrom(StackCall(**details))
        job.reports[rank].stack_call.CopyFrom(call)
    return job


def tried(program, having):
    """The trial of a program in which each source is on the ranks that `having` gives it."""
    job = GpuJob(program, "Flight Recorder")
    for report, other in zip(job.reports, GpuJob(program, "our recorder").reports):
        report.recording.CopyFrom(other.recording)
        for source in SOURCES:
            if report.identity.rank not in having[source]:
                report.ClearField(source)
    return Trial(program, job.verdict())


def named(trial):
    return {rank for finding in trial.verdict.findings for rank in finding.ranks}


def check_sources(rng, fault):
    program = Program(rng, fault).run()
    everyone = range(len(program.ranks))

    def some():
        return rng.sample(everyone, rng.choice([0, len(everyone) - 1, rng.choice(everyone)]))

    kept, added = rng.sample(SOURCES, 2)
    base = rng.choice([everyone, everyone, [], some()])
    before = tried(program, {kept: base, added: []})
    after = tried(program, {kept: base, added: rng.choice([everyone, some(), some()])})
    assert before.wronged == after.wronged == set()
    assert named(before) & program.guilty <= named(after) or not before.is_found


@settings(max_examples=150)
@given(st.randoms(use_true_random=True), st.sampled_from(FAULTS))
def test_no_choice_of_sources_accuses_the_innocent_and_one_more_loses_no_culprit(rng, fault):
    check_sources(rng, fault)


@pytest.mark.parametrize("fault", ["other shape", "other collective"])
@pytest.mark.parametrize("seed", range(10))
def test_flight_recorder_on_all_ranks_but_one_finds_what_our_recorder_finds(fault, seed):
    program = Program(random.Random(seed), fault).run()
    everyone = set(range(len(program.ranks)))
    having = {"recording": everyone, "flight_recorder": everyone - {seed % len(everyone)}}
    assert tried(program, having).is_found


def test_our_recorder_does_not_hide_what_flight_recorder_shows_inside_a_backward_pass():
    """Rank 2 has an unused branch, so its backward pass has ended without reducing."""
    job = TorchJob(3, "gloo").enqueues([0, 1], "all_reduce").enqueues([2], "barrier", line=31)
    for rank, report in enumerate(job.sleeps_in_gloo(range(3)).reports):
        recording, common = report.recording, {"library": "torch.distributed", "group": "g"}
        members = add_members(job.parts, range(3))
        recording.groups.add(id="g", members=members, collectives=2 if rank == 2 else 1)
        backward = recording.recent if rank == 2 else recording.open
        backward.add(name="DDP backward", sequence=1, age_s=70, blocking=rank != 2, **common)
        if rank == 2:
            recording.open.add(name="barrier", sequence=2, age_s=69, blocking=True, **common)
    assert findings(job) == [("diverged", [2], "certain")]


def test_a_rank_without_a_count_is_suspected_from_its_stack_and_not_called_unreachable():
    job = Job(3).waits([0, 1], "grad").lags([2])
    job.reports[2].ClearField("horovod")
    assert findings(job) == [("lagging", [2], "likely")]


@pytest.mark.parametrize("name", ["gloo:", "nccl:weights"])
def test_the_ranks_of_a_group_that_reaches_another_job_are_not_taken_for_ours(name):
    job = TorchJob(2, "gloo").enqueues([1], "all_reduce").sleeps_in_gloo([0, 1])
    members = add_members(job.parts, [0, 1])
    job.reports[0].flight_recorder.groups.add(id=name, members=members, backend="gloo")
    assert findings(job.enqueues([0], "broadcast", name)) == [("transport", [], "possible")]


@pytest.mark.parametrize("ending", [{"exception": "KeyError"}, {"orderly": True, "exit_code": 0}])
def test_a_dead_sender_adds_no_deadlock(ending):
    job = RecordedJob(3).records(0, "recv", kind=RECEIVE).calls([2], "Barrier")
    assert job.ends([1], 60, **ending).causes() == [("crashed", [1])]


def test_a_dead_rank_completes_no_operations():
    job = Job(3).works(range(3))
    job.reports[0].ending.gone = True
    assert diagnose(job.snapshot).summary == "operations are completing on ranks 1-2"


@pytest.mark.parametrize(
    ("counts", "late"), [((101, 100, 100, 100), []), ((101, 101, 100, 101), [2])]
)
def test_nccls_counts_name_the_same_ranks_live_as_from_a_file(tmp_path, counts, late):
    job = without_horovod(4)
    for report, count in zip(job.reports, counts):
        report.progress.frozen_s = 60
        report.surroundings.nccl.add(
            id="a", size=4, launched={"AllReduce": count}, stuck_apart=True
        )
    ranks = [{"rank": r, "collective_counts": {"AllReduce": n}} for r, n in enumerate(counts)]
    path = tmp_path / "ras.json"
    report = {"nccl_version": "2.28.7", "communicators": [{"size": 4, "ranks": ranks}]}
    path.write_text(json.dumps(report))
    for snapshot in (job.snapshot, read_logs([path], lambda size: None)):
        assert [finding.ranks for finding in diagnose(snapshot).findings] == [late]


def test_a_tensors_gather_is_no_mpi_call_once_a_native_stack_is_read():
    job = in_call(without_horovod(3), [0, 2], "mpi4py", "Barrier").lags([1], burst=SPINNING)
    job.at([1], own(9, source="picked = logits.gather(1, labels.view(-1, 1))"))
    in_call(job, [1], "mpi4py", "gather")
    assert findings(job) == [("diverged", [1], "possible")]
    assert ranks_to_unwind(Analysis(job.snapshot), diagnose(job.snapshot)) == [1]
    job.in_native_code([1], "_PyEval_EvalFrameDefault", "at::native::gather")
    assert findings(job) == [("lagging", [1], "likely")]
    job.reports[1].ClearField("native_threads")
    job.in_native_code([1], "_PyEval_EvalFrameDefault", "PMPI_Gather")
    assert [finding[:2] for finding in findings(job)] == [("diverged", [1])]


@pytest.mark.parametrize(
    ("library", "function", "expected"),
    [
        ("libmpi.so.12", "internal_Waitall", ("MPI", "MPI_Waitall")),
        ("libmpi.so.40", "", ("MPI", "an MPI call")),
        ("libnccl.so.2", "bootstrapAllGather", ("NCCL", "an NCCL call")),
        ("libcuda.so.580.1", "", ("CUDA", "a wait for the GPU")),
        ("libtorch_cpu.so", "gloo::transport::tcp::Pair::connect", ("Gloo", "gloo::transport")),
        ("libsolver.so", "internal_Waitall", None),
    ],
)
def test_a_frame_in_a_communication_library_is_a_wait_whatever_its_name(
    library, function, expected
):
    assert native_call([Frame(file=f"/lib/{library}", function=function)]) == expected


def test_a_callback_from_mpi_is_the_users_own_work():
    assert native_call([Frame(file="/lib/libmpi.so.12"), own(3, "my_operator")]) is None


def test_shapes_with_as_many_elements_match():
    job = RecordedJob(3).calls([0, 1], "all_reduce", shape="[4, 8]")
    assert job.calls([2], "all_reduce", shape="[32]").causes() == [("transport", [])]


def test_a_mismatch_is_found_in_any_of_the_requests_that_ranks_wait_on():
    job = RecordedJob(3).calls(range(3), "Iallreduce").calls([0, 1], "Ibcast", root=0)
    assert job.calls([2], "Ibcast", root=1).causes() == [("mismatch", [2])]


def test_a_disagreement_outranks_the_cycle_that_follows_from_it():
    job = RecordedJob(3, pair=[0, 2]).calls([0], "gather", done=True).calls([1], "gather")
    job.calls([2], "alltoall").calls([0], "Barrier", "pair")
    assert job.causes() == [("diverged", [2])]


def test_a_send_and_a_receive_of_unequal_sizes_are_no_fault_of_the_network():
    job = TorchJob(2).syncs([0, 1])
    job.enqueues([0], "send", kind=SEND, peer=1, inputs=["float32[8]"])
    job.enqueues([1], "recv", kind=RECEIVE, peer=0, inputs=["float32[2, 3]"])
    assert findings(job) == [("mismatch", [0, 1], "certain")]


def test_groups_in_another_order_are_named_by_description_and_members():
    job = TorchJob(3, tp=range(3)).enqueues([0, 1], "all_reduce").enqueues([2], "all_reduce", "tp")
    for report in job.syncs(range(3)).reports:
        report.flight_recorder.groups[1].description = "mesh_tp"
    (finding,) = diagnose(job.snapshot).findings
    assert (finding.kind, finding.ranks) == ("diverged", [2])
    assert "all_reduce on mesh_tp of ranks 0-2" in finding.summary


@pytest.mark.parametrize(("frozen", "status"), [(False, "unknown"), (True, "hung")])
def test_a_message_that_a_graph_has_captured_is_no_hang_while_syncs_return(frozen, status):
    job = TorchJob(2).syncs([0, 1])
    job.enqueues([0], "send", kind=SEND, peer=1).enqueues([1], "recv", kind=RECEIVE, peer=0)
    for report in job.reports:
        call = StackCall(library="cuda", name=".item()", frozen=frozen, step=StackCall.DEVICE_SYNC)
        report.stack_call.CopyFrom(call)
    assert diagnose(job.snapshot).status == status
    for report in job.reports:
        report.progress.moved_s = 1
    assert diagnose(job.snapshot).status == "progressing"


def test_a_backward_pass_on_a_gpu_is_no_wait():
    job = in_call(TorchJob(2), [0, 1], "torch.distributed", "DDP backward")
    assert findings(job) == []


@pytest.mark.parametrize("has_a_heartbeat", [False, True])
def test_a_heartbeat_in_horovod_does_not_hide_a_late_rank(has_a_heartbeat):
    """Without a second thread, operations that complete on rank 1 are its work."""
    job = Job(2).waits([0], "barrier.noname").lags([1]).works([0, 1])
    job.reports[0].ClearField("stack_call")  # the reader drops it when an operation completes
    for report in job.reports if has_a_heartbeat else ():
        report.process.threads.add(tid=9, stack=add_stack(job.parts, [own(3, "beat")]))
    assert findings(job) == [("lagging", [1], "certain")] * has_a_heartbeat


def test_stacks_do_not_accuse_two_ranks_that_may_be_exchanging_messages():
    job = in_call(without_horovod(3), [0], "torch.distributed", "recv", kind=RECEIVE)
    assert findings(job.lags([1, 2])) == [("lagging", [1, 2], "likely")]
    assert findings(job.lags([1, 2], burst=Burst(seconds=1, wakeups=15, own_places=[50]))) == []
    in_call(job, [1], "torch.distributed", "send", kind=SEND)  # one is caught in its short call
    job.reports[1].stack_call.frozen, job.reports[1].stack_call.age_s = False, 0
    job.reports[1].progress.moved_s = 1
    assert findings(job) == []


@pytest.mark.parametrize("is_recorded", [False, True])
def test_one_rank_with_a_step_too_many_is_the_odd_one(is_recorded):
    job = RecordedJob(4).calls([3], "Barrier").ends(range(3), 60, orderly=True)
    for report in () if is_recorded else in_call(job, [3], "mpi4py", "Barrier").reports:
        report.ClearField("recording")
    assert findings(job) == [("diverged", [3], "likely")]


def test_a_rank_that_left_before_the_others_lost_it_is_named_though_no_wait_is_left():
    job = RecordedJob(3).ends([1], 5, orderly=True, exit_code=0).ends([0, 2], 4, **CLOSED)
    assert findings(job) == [("crashed", [1], "likely")]


def test_ranks_that_raise_a_disagreement_are_not_blamed_for_it():
    message = "Mismatched ALLREDUCE tensor shapes: One rank sent [3], but another rank sent [4]."
    job = RecordedJob(3).ends(range(3), 2, exception="RuntimeError", message=message)
    assert job.causes() == [("mismatch", [])]


def test_a_stall_in_the_output_does_not_outweigh_a_crash_among_the_ranks():
    job = without_horovod(3)
    job.reports[1].ending.gone, job.reports[1].ending.signal = True, signal.SIGSEGV
    job.snapshot.job.exit_status = 1
    printed = tagged("[rank0]: ", traceback("OSError: caught")) + warning({2: "a"})
    job.snapshot.output.CopyFrom(evidence_of(printed))
    assert findings(job) == [("crashed", [1], "certain")]


@pytest.mark.parametrize(("completed", "confidence"), [(0, "certain"), (40, "possible")])
def test_a_forgotten_groups_count_is_believed_if_it_fits(completed, confidence):
    job = TorchJob(3).enqueues([0, 1], "all_reduce").syncs([0, 1]).lags([2])
    group = job.reports[2].flight_recorder.groups[0]
    group.at_least, group.completed = True, completed
    assert findings(job) == [("lagging", [2], confidence)]


def test_an_all_to_all_that_ends_on_some_ranks_only_is_not_blamed_on_a_gpu():
    job = TorchJob(3).enqueues([0, 1], "all_to_all", done=True).enqueues([2], "all_to_all")
    assert findings(job.syncs(range(3))) == [("mismatch", [], "possible")]


def test_stacks_do_not_accuse_a_lone_rank_that_may_be_held_up():
    job = in_call(without_horovod(3), [0, 1], "mpi", "MPI_Allreduce")
    in_call(job, [2], "mpi", "MPI_Barrier").at([2], own(7, source="MPI_Barrier(MPI_COMM_WORLD);"))
    assert findings(job) == [("diverged", [2], "possible")]


def test_a_guessed_cycle_shows_every_side_with_its_line_and_says_how_to_settle_it():
    job = in_call(without_horovod(4), [2, 3], "mpi", "MPI_Allreduce").at([2, 3], own(9))
    in_call(job, [0, 1], "mpi", "MPI_Recv").at([0], own(5)).at([1], own(7))
    for rank in (0, 1):
        job.reports[rank].stack_call.kind = RECEIVE
    (finding,) = diagnose(job.snapshot).findings
    sides = [(side.ranks, side.location.line) for side in finding.sides]
    assert (finding.confidence, sides) == ("possible", [([0], 5), ([1], 7), ([2, 3], 9)])
    assert "--record-mpi" in finding.advice[-1]


def test_a_loop_of_waits_for_the_gpu_does_not_accuse_a_rank_that_runs_python_code_too():
    job = without_horovod(2).syncs([0]).lags([1], target="")
    job.reports[0].progress.frozen_s, job.reports[1].progress.frozen_s = 0, 60
    assert findings(job) == [("lagging", [1], "possible")]
    job.reports[1].progress.frozen_s = 0
    assert findings(job) == []


@pytest.mark.parametrize(("asleep_s", "found"), [(0, []), (600, [("lagging", [1], "possible")])])
def test_one_long_sleep_beside_a_busy_gpu_is_a_suspect_and_short_naps_are_not(asleep_s, found):
    job = TorchJob(3).syncs([0, 2]).lags([1], target="").at([1], own(9, source="time.sleep(t)"))
    call = StackCall(name=".item()", frozen=True, step=StackCall.DEVICE_SYNC, age_s=600)
    for rank, report in enumerate(job.reports):
        del report.surroundings.gpus[:]
        report.surroundings.gpus.add(index=rank, uuid=f"GPU-{rank}", busy_percent=100)
        if rank != 1:
            report.stack_call.CopyFrom(call)
    job.reports[1].process.threads[0].system_call.name = "clock_nanosleep"
    job.reports[1].progress.asleep_s = asleep_s
    assert findings(job) == found
