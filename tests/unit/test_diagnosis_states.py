"""A rank is waiting, working or not known, and only a working one is accused."""

import pytest

from hvd_debug.diagnosis import diagnose
from hvd_debug.diagnosis.analysis import Analysis
from hvd_debug.diagnosis.suspects import ranks_to_unwind
from hvd_debug_proto.native_calls import native_call
from hvd_debug_proto.report_pb2 import Frame, Horovod, StackCall
from tests.builders import ASLEEP, MOVING, SITE, SPINNING, SYNCHRONIZE, Job, own

IMPORT = Frame(file="<frozen importlib._bootstrap>", line=1, function="_find_and_load")


def findings(job):
    return [(f.kind, f.ranks, f.confidence) for f in diagnose(job.snapshot).findings]


def to_unwind(job):
    return ranks_to_unwind(Analysis(job.snapshot), diagnose(job.snapshot))


def without_horovod(job):
    for report in job.reports:
        report.ClearField("horovod")
    return job


def in_barrier(job, *ranks):
    for rank in ranks:
        call = StackCall(library="mpi4py", name="Barrier", age_s=60, frozen=True)
        job.reports[rank].stack_call.CopyFrom(call)
    return job


def test_a_busy_rank_is_only_suspected_until_its_native_stack_is_read():
    job = Job(3).waits([0, 2], "a").lags([1], burst=SPINNING)
    verdict = diagnose(job.snapshot)
    assert findings(job) == [("lagging", [1], "possible")]
    assert "eu-stack -p 4001" in verdict.findings[0].advice[0]
    assert "endless loop" not in str(verdict)
    assert to_unwind(job) == [1]
    job.in_native_code([1], "sre_match")
    assert findings(job) == [("lagging", [1], "certain")]
    assert "endless loop" in diagnose(job.snapshot).findings[0].advice[0]
    assert to_unwind(job) == []


@pytest.mark.parametrize("burst", [ASLEEP, MOVING])
def test_a_rank_on_a_file_or_on_the_move_is_not_paused(burst):
    job = Job(3).waits([0, 2], "a").lags([1], burst=burst)
    assert (findings(job), to_unwind(job)) == ([("lagging", [1], "certain")], [])


def test_compiled_code_that_polls_a_socket_may_be_waiting():
    job = Job(2).waits([0], "a").lags([1], target="socket:[7]")
    job.reports[1].process.threads[0].system_call.name = "epoll_wait"
    assert (findings(job), to_unwind(job)) == ([("lagging", [1], "possible")], [1])


def test_ranks_in_a_librarys_mpi_call_are_victims():
    job = in_barrier(without_horovod(Job(4)), 3).lags([0, 2], line=5, burst=SPINNING).lags([1])
    assert findings(job) == [("lagging", [1], "likely"), ("lagging", [0, 2], "possible")]
    job.in_native_code([0], "H5Fcreate", "PMPI_File_open", "PMPI_Allreduce")  # rank 2 is alike
    verdict = diagnose(job.snapshot)
    assert findings(job) == [("lagging", [1], "likely")]
    assert verdict.findings[0].waiting_ranks == [0, 2, 3]
    assert ["MPI_File_open"] in [wait.operations for wait in verdict.waits]


def test_every_rank_is_listed_with_its_state():
    job = Job(4, sets=[[0, 1]]).waits([0], "a", process_set=1).lags([1])
    states = diagnose(job.lags([2, 3], burst=SPINNING).works([3]).snapshot).rank_states
    expected = [([1], "lagging"), ([0], "waiting"), ([2], "unknown"), ([3], "working")]
    assert [(each.ranks, each.state) for each in states] == expected


def test_a_slow_collective_write_is_no_proof_of_a_divergence():
    job = in_barrier(without_horovod(Job(3)), 2).lags([0, 1], burst=SPINNING)
    job.in_native_code([0, 1], "PMPI_File_write_at_all")
    assert findings(job) == [("diverged", [2], "possible")]


def test_horovods_background_thread_does_not_excuse_a_rank():
    job = Job(2).waits([0], "a").lags([1], burst=SPINNING).in_native_code([1], "sre_match")
    job.in_native_code([1], "horovod::common::RunLoopOnce", "PMPI_Allreduce", tid=9)
    assert findings(job) == [("lagging", [1], "certain")]


def test_a_quiet_job_with_no_visible_wait_is_unwound_once_and_a_moving_one_never():
    job = without_horovod(Job(2)).lags([0, 1], burst=SPINNING)
    assert to_unwind(job) == [0, 1]
    job.reports[0].progress.moved_s = 1
    assert to_unwind(job) == []


def test_a_loop_of_gpu_syncs_is_no_hang():
    job = without_horovod(Job(2)).syncs([0, 1])
    assert findings(job) == [("transport", [], "possible")]
    for report in job.reports:
        report.progress.frozen_s = 0.1  # Python code has just run
    assert findings(job) == []


def test_a_rank_that_evaluates_on_its_gpu_is_late_though_seen_in_a_sync():
    job = Job(3).waits([1, 2], "a").syncs([0])
    job.reports[0].process.threads[0].burst.CopyFrom(MOVING)
    assert findings(job) == [("lagging", [0], "certain")]


def test_an_upload_in_the_background_does_not_make_a_victim_late():
    job = Job(2).waits([0], "a").syncs([1])
    job.reports[1].work.bytes_per_s = 1e7
    assert findings(job) == [("transport", [], "likely")]


def test_a_heartbeat_thread_does_not_excuse_a_late_rank():
    job = in_barrier(Job(2).waits([0], "a").lags([1]), 1)
    job.reports[1].stack_call.background = True
    assert findings(job) == [("lagging", [1], "certain")]


def test_asynchronous_completion_accuses_nobody():
    """A link is dead. One rank has gone on to submit the next tensor; the rest use the last."""
    assert findings(Job(4).waits([2], "a").syncs([0, 1, 3])) == [("transport", [], "likely")]


def test_horovod_operations_that_never_finish_on_the_gpu_are_a_hang_under_a_graph_too():
    session = Frame(file=f"{SITE}/tensorflow/python/client/session.py", function="_call_tf")
    job = Job(2).at([0, 1], own(9), session)
    for report in job.reports:
        report.horovod.on_device, report.horovod.on_device_s = 1, 60
    assert findings(job) == [("transport", [], "likely")]


def test_a_late_rank_whose_stack_is_older_than_its_queue_is_not_left_out():
    """On a busy host, rank 2's stack was read before it left the step before."""
    job = Job(3).waits([0], "a").waits([2]).lags([1])
    assert (diagnose(job.snapshot).status, findings(job)) == ("unknown", [])
    job.reports[2].ClearField("stack_call")
    assert findings(job.lags([2])) == [("lagging", [1, 2], "certain")]


def test_a_rank_in_synchronize_is_not_late_though_its_call_was_not_reported():
    job = Job(3).waits([0], "a").at([2], own(28), SYNCHRONIZE).stops([1])
    job.reports[2].process.threads[0].system_call.name = "clock_nanosleep"
    assert findings(job) == [("stopped", [1], "certain")]


def test_a_job_that_was_just_resumed_is_no_hang():
    job = Job(2).waits([0], "a").lags([1])
    job.reports[1].progress.unsuspended_s = 1
    assert findings(job) == []


def test_a_rank_that_is_importing_is_slow_to_start_unless_it_is_stuck():
    job = Job(2).lags([1]).at([1], own(1), IMPORT)
    job.reports[0].horovod.phase, job.reports[0].horovod.phase_s = Horovod.STARTING, 60
    job.reports[1].horovod.phase = Horovod.LOADED
    assert findings(job) == [("never_joined", [1], "certain")]
    job.reports[1].progress.moved_s = 1
    assert findings(job) == []


@pytest.mark.parametrize(
    ("functions", "expected"),
    [
        (["main", "PMPI_File_close", "PMPI_Barrier"], ("MPI", "MPI_File_close")),
        (["pmpi_allreduce_", "PMPI_Allreduce"], ("MPI", "MPI_Allreduce")),
        (["at::native::item", "cudaMemcpyAsync"], ("CUDA", "cudaMemcpy")),
        (["c10d::Work::wait", "pthread_cond_wait"], ("PyTorch", "c10d::Work::wait")),
        (["PMPI_Pack"], None),
        (["MPIDI_progress"], None),
        (["cblas_sgemm"], None),
    ],
)
def test_the_outermost_native_call_that_can_wait_is_taken(functions, expected):
    assert native_call([Frame(function=name) for name in functions]) == expected
