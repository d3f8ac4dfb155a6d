"""`snapshot` on real Horovod jobs that were started without us."""

import pytest

from tests.harness import causes, culprit_lines, mpirun

TORCH = "horovod_torch.py"


def hang_of(start, case, expected, np=3, lines_in=None):
    """The findings, once every rank has come to rest, checked for their kinds, ranks and lines."""
    job = start(mpirun(np, TORCH, case))
    verdict = job.hang()
    assert causes(verdict) == expected
    for finding in verdict["findings"]:
        assert finding["location"]["file"].endswith(TORCH)
        assert finding["location"]["line"] in culprit_lines(TORCH, lines_in or case)
        assert finding["advice"]
    assert job.process.poll() is None
    return verdict["findings"]


def test_a_rank_blocked_on_a_file_is_named_with_the_file_and_every_tensor(start):
    (finding,) = hang_of(start, "blocked_on_a_file", [("lagging", [1])])
    names = {f"allreduce.{n}.{kind}" for n in range(10) for kind in ("weight", "bias")}
    assert set(finding["operations"]) == names
    assert (finding["waiting_ranks"], finding["activity"]) == ([0, 2], "blocked")
    assert finding["confidence"] == "certain"
    assert "/shard can be read" in finding["advice"][0]


def test_two_culprits_get_a_finding_each(start):
    blocked, spinning = hang_of(start, "two_culprits", [("lagging", [1]), ("lagging", [2])])
    assert (blocked["activity"], spinning["activity"]) == ("blocked", "spinning")
    assert 'recvfrom("127.0.0.1:' in blocked["doing"]


def test_a_late_majority_is_named_and_the_one_rank_that_waits_is_not(start):
    (finding,) = hang_of(start, "late_majority", [("lagging", [1, 2])])
    assert finding["waiting_ranks"] == [0]


def test_a_long_evaluation_is_moving(start):
    (finding,) = hang_of(start, "slow_evaluation", [("lagging", [0])], np=2)
    assert finding["activity"] == "moving"


def test_a_stuck_dataloader_worker_gives_the_line_and_is_no_rank(start):
    (finding,) = hang_of(start, "stuck_worker", [("lagging", [1])], np=2, lines_in="StuckDataset")
    assert "its child" in finding["doing"]


def test_a_stuck_prefetch_thread_gives_the_line(start):
    (finding,) = hang_of(start, "stuck_prefetch_thread", [("lagging", [1])], np=2)
    assert finding["location"]["function"] == "prefetch"


def test_a_rank_in_state_d_is_read(start):
    (finding,) = hang_of(start, "uninterruptible", [("lagging", [1])], np=2)
    assert "uninterruptibly" in finding["doing"]


def test_an_extra_collective_is_a_divergence_of_the_smaller_side(start):
    (finding,) = hang_of(start, "extra_collective", [("diverged", [0])])
    assert finding["operations"] == ["allgather.metric"]


def test_another_name_on_the_same_line_is_a_mismatch(start):
    (finding,) = hang_of(start, "other_name", [("mismatch", [2])])
    names = [side["operations"] for side in finding["sides"]]
    assert names == [["allreduce.loss_1"], ["allreduce.loss"]]
    assert finding["sides"][0]["arguments"] == {"shape": "[3]", "dtype": "float32", "device": "cpu"}


def test_a_stopped_rank_is_named(start):
    (finding,) = hang_of(start, "stopped", [("stopped", [1])])
    assert "kill -CONT" in finding["advice"][0]


def test_a_rank_that_never_calls_init_has_never_joined(start):
    hang_of(start, "never_inits", [("never_joined", [1])], np=2, lines_in="until_released")


def test_a_chain_through_process_sets_names_only_its_end(start):
    (finding,) = hang_of(start, "chain", [("lagging", [2])])
    assert (finding["operations"], finding["waiting_ranks"]) == (["allreduce.back"], [0, 1])


def test_process_sets_called_in_crossed_order_are_a_deadlock(start):
    (finding,) = hang_of(start, "crossed_sets", [("deadlock", [0, 1, 2])])
    assert "rank 0 → rank 2 → rank 1 → rank 0" in finding["summary"]


def test_a_joined_rank_holds_up_nothing(start):
    (finding,) = hang_of(start, "lags_beside_a_joined_rank", [("lagging", [2])])
    assert finding["operations"] == ["allreduce.grad"]


@pytest.mark.parametrize("case", ["blocked_on_a_file", "chain", "crossed_sets", "long_join"])
def test_a_healthy_twin_is_progressing(start, case):
    job = start(mpirun(3, TORCH, case, "healthy")).armed()
    for _ in range(3):
        verdict = job.snapshot()
        assert (verdict["status"], verdict["findings"]) == ("progressing", [])
    job.release()
    assert job.wait() == 0


@pytest.mark.parametrize(("mode", "tensors"), [("graph", 12), ("eager", 1), ("keras", 12)])
def test_tensorflow_gives_every_name_and_the_line(start, mode, tensors):
    script = "horovod_tensorflow.py"
    job = start(mpirun(2, script, mode)).armed()
    verdict = job.hang(stall_after=5)
    assert causes(verdict) == [("lagging", [1])]
    (finding,) = verdict["findings"]
    assert len(finding["operations"]) == tensors
    assert [finding["location"]["line"]] == culprit_lines(script)
