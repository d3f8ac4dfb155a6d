"""Real mpi4py and torch.distributed jobs, each with one planted fault, and their healthy twins."""

import socket

import pytest

from tests.harness import JOBS, causes, culprit_lines, mpirun, until

MPI, C10D = "mpi_faults.py", "c10d_faults.py"


def launch(script, *arguments):
    if script == MPI:
        return mpirun(4, script, *arguments)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--master-addr", "127.0.0.1", "--master-port", port, "--monitor-interval", 1]
    return ["torchrun", "--nproc-per-node", 3, *options, JOBS / script, *arguments]


def check(verdict, script, case, status, kind, ranks, word):
    assert causes(verdict) == [(kind, ranks)]
    # On a slow machine, the others may wait past the threshold before they notice a failure.
    assert verdict["status"] in (status, "hung")
    (finding,) = verdict["findings"]
    assert word in str(finding)
    if lines := culprit_lines(script, case):
        assert finding["location"]["line"] in lines
        assert finding["location"]["source"].endswith("# CULPRIT")


UNDER_RUN = [
    (MPI, "raises", "hung", "crashed", [2], "KeyError: 'shard 17'"),
    (MPI, "exits_early", "hung", "crashed", [1], "status 0"),
    (MPI, "is_killed", "failed", "crashed", [2], ""),
    (MPI, "skips_a_barrier", "hung", "diverged", [1], "bcast"),
    (MPI, "makes_a_step_too_many", "hung", "diverged", [3], "the end of the program"),
    (MPI, "has_another_root", "hung", "mismatch", [0], "root 1"),
    (MPI, "receives_first", "hung", "deadlock", [1, 2], "rank 1 → rank 2 → rank 1"),
    (MPI, "worker_never_answers", "hung", "lagging", [2], "recv"),
    (MPI, "lags_in_a_grid", "hung", "lagging", [3], "allreduce"),
    (MPI, "crosses_two_groups", "hung", "deadlock", [2, 3], "Barrier"),
    (MPI, "lags_in_a_halo_exchange", "hung", "lagging", [3], "Irecv"),
    (MPI, "lags_while_another_polls", "hung", "lagging", [2], "irecv"),
    (MPI, "lags_beside_its_listener", "hung", "lagging", [2], "Barrier"),
    (C10D, "never_joins", "hung", "never_joined", [2], "init_process_group"),
    (C10D, "lags_under_ddp", "hung", "lagging", [0], "DDP backward"),
    (C10D, "sticks_in_a_backward_hook", "hung", "lagging", [1], "DDP backward"),
    (C10D, "lags_in_a_subgroup", "hung", "lagging", [2], "all_reduce"),
    (C10D, "skips_the_backward_pass", "hung", "diverged", [1], "barrier"),
    (C10D, "has_another_root", "hung", "mismatch", [2], "root 1"),
    (C10D, "receives_first", "hung", "deadlock", [0, 1], "recv"),
    (C10D, "raises", "failed", "crashed", [1], "the download timed out"),
    (C10D, "exits_early", "failed", "crashed", [2], "status 0"),
    (C10D, "is_killed", "failed", "crashed", [1], ""),
]


def name(row):
    return f"{row[0].partition('_')[0]}-{row[1]}"


@pytest.mark.parametrize("row", UNDER_RUN, ids=name)
def test_a_recorded_job(run, row):
    check(run(launch(*row[:2]), stall_after=4).verdict(), *row)


def test_a_rank_that_times_out_first_is_a_victim(run):
    case = "lags_until_a_peer_times_out"
    verdict = run(launch(C10D, case), stall_after=60).verdict()
    check(verdict, C10D, case, "hung", "lagging", [2], "all_reduce")


UNPREPARED = [
    (MPI, "skips_a_barrier", "hung", "diverged", [1], "bcast"),
    (MPI, "receives_first", "hung", "deadlock", [1, 2], "recv"),
    (MPI, "lags_in_a_grid", "hung", "lagging", [3], "allreduce"),
    (MPI, "lags_in_a_halo_exchange", "hung", "lagging", [3], "Waitall"),
    (MPI, "lags_while_another_polls", "hung", "lagging", [2], "Barrier"),
    (C10D, "never_joins", "hung", "never_joined", [2], "init_process_group"),
    (C10D, "lags_under_ddp", "hung", "lagging", [0], "DDP backward"),
    (C10D, "sticks_in_a_backward_hook", "hung", "lagging", [1], "DDP backward"),
    (C10D, "skips_the_backward_pass", "hung", "diverged", [1], "barrier"),
]


@pytest.mark.parametrize("row", UNPREPARED, ids=name)
def test_an_unprepared_job(start, row):
    verdict = start(launch(*row[:2])).hang(stall_after=3)
    check(verdict, *row)
    assert row[3] == "never_joined" or verdict["findings"][0]["confidence"] != "certain"


@pytest.mark.parametrize("script", [MPI, C10D])
def test_the_healthy_twins(run, script):
    job = run(launch(script, "all", "healthy"), stall_after=30)
    assert (job.wait(), job.bundles) == (0, []), job.output


def test_an_idle_receive_beside_working_peers_is_no_hang(run):
    job = run(launch(MPI, "idles_beside_working_peers"), stall_after=3).armed()

    def has_idled_past_the_threshold():
        verdict = job.snapshot("--stall-after", 3)
        assert verdict["status"] == "progressing"
        return any(wait["ranks"] == [3] and wait["seconds"] > 7 for wait in verdict["waits"])

    until(has_idled_past_the_threshold)
    job.release()
    assert (job.wait(), job.bundles) == (0, []), job.output
