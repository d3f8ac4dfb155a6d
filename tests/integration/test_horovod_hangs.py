"""`snapshot` on real Horovod jobs that were started without us."""

import contextlib
import os
import signal

import psutil
import pytest

from tests.harness import SPINNING, Job, causes, culprit_lines, mpirun

pytestmark = pytest.mark.usefixtures("napping_horovod")

TORCH = "horovod_torch.py"
RANKS = 3


class SharedJob:
    """One job that runs the cases of many tests, and recovers from each fault."""

    def __init__(self, folders):
        self._folders, self._job = folders, None

    def begin(self, request):
        if not self._job:
            self._job = Job(mpirun(RANKS, TORCH, "on_request"), self._folders.mktemp("shared"))
        (self._job.folder / "draft").write_text(request)
        (self._job.folder / "draft").rename(self._job.folder / "request")
        return self._job.armed()

    def recover(self):
        job = self._job
        job.release()
        for fifo in filter(lambda path: path.is_fifo(), job.folder.iterdir()):
            os.close(os.open(fifo, os.O_WRONLY | os.O_NONBLOCK))
            fifo.unlink()
        for process in job.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.name() == "python":
                    process.send_signal(signal.SIGUSR2)
                    process.resume()
        ended = [f"ended{rank}" for rank in range(RANKS)]
        for name in ended:
            job.armed(name)
        for name in ("request", "release", "armed", *ended):
            (job.folder / name).unlink()

    def end(self):
        if self._job:
            self._job.end()
        self._job = None


@pytest.fixture(scope="module")
def shared_job(tmp_path_factory):
    job = SharedJob(tmp_path_factory)
    yield job
    job.end()


@pytest.fixture
def play(shared_job):
    """`play(case)` gives a Job that is in that case. It must then be able to finish the case."""
    yield shared_job.begin
    try:
        shared_job.recover()
    except BaseException:
        shared_job.end()
        raise


@pytest.fixture
def own_job(start):
    """As `play`, for a fault from which no job recovers."""
    return lambda case, np=RANKS, env=None: start(mpirun(np, TORCH, case), env)


def hang_of(begin, case, expected, lines_in=None, **options):
    """The findings, once every rank has come to rest, checked for their kinds, ranks and lines."""
    job = begin(case, **options)
    verdict = job.hang()
    assert causes(verdict) == expected, verdict
    for finding in verdict["findings"]:
        assert finding["location"]["file"].endswith(TORCH)
        assert finding["location"]["line"] in culprit_lines(TORCH, lines_in or case)
        assert finding["advice"]
    assert job.process.poll() is None
    return verdict["findings"]


def test_a_rank_blocked_on_a_file_is_named_with_the_file_and_every_tensor(play):
    (finding,) = hang_of(play, "blocked_on_a_file", [("lagging", [1])])
    names = {f"allreduce.{n}.{kind}" for n in range(10) for kind in ("weight", "bias")}
    assert set(finding["operations"]) == names
    assert (finding["waiting_ranks"], finding["activity"]) == ([0, 2], "blocked")
    assert finding["confidence"] == "certain"
    assert "/shard can be read" in finding["advice"][0]


def test_two_culprits_get_a_finding_each(play):
    blocked, spinning = hang_of(play, "two_culprits", [("lagging", [1]), ("lagging", [2])])
    assert (blocked["activity"], spinning["activity"]) == ("blocked", "spinning")
    assert 'recvfrom("127.0.0.1:' in blocked["doing"]


def test_a_late_majority_is_named_and_the_one_rank_that_waits_is_not(play):
    (finding,) = hang_of(play, "late_majority", [("lagging", [1, 2])])
    assert finding["waiting_ranks"] == [0]


def test_a_long_evaluation_is_moving(play):
    (finding,) = hang_of(play, "slow_evaluation", [("lagging", [0])])
    assert finding["activity"] == "moving"


def test_a_stuck_dataloader_worker_gives_the_line_and_is_no_rank(play):
    (finding,) = hang_of(play, "stuck_worker", [("lagging", [1])], lines_in="StuckDataset")
    assert "its child" in finding["doing"]


def test_a_stuck_prefetch_thread_gives_the_line(play):
    (finding,) = hang_of(play, "stuck_prefetch_thread", [("lagging", [1])])
    assert finding["location"]["function"] == "prefetch"


def test_a_rank_in_state_d_is_read(play):
    (finding,) = hang_of(play, "uninterruptible", [("lagging", [1])])
    assert "uninterruptibly" in finding["doing"]


def test_an_extra_collective_is_a_divergence_of_the_smaller_side(own_job):
    (finding,) = hang_of(own_job, "extra_collective", [("diverged", [0])], env=SPINNING)
    assert finding["operations"] == ["allgather.metric"]


def test_another_name_on_the_same_line_is_a_mismatch(own_job):
    (finding,) = hang_of(own_job, "other_name", [("mismatch", [2])])
    names = [side["operations"] for side in finding["sides"]]
    assert names == [["allreduce.loss_1"], ["allreduce.loss"]]
    assert finding["sides"][0]["arguments"] == {"shape": "[3]", "dtype": "float32", "device": "cpu"}


def test_a_stopped_rank_is_named(play):
    (finding,) = hang_of(play, "stopped", [("stopped", [1])])
    assert "kill -CONT" in finding["advice"][0]


def test_a_rank_that_never_calls_init_has_never_joined(own_job):
    hang_of(own_job, "never_inits", [("never_joined", [1])], np=2, lines_in="until_released")


def test_a_chain_through_process_sets_names_only_its_end(play):
    (finding,) = hang_of(play, "chain", [("lagging", [2])])
    assert (finding["operations"], finding["waiting_ranks"]) == (["allreduce.back"], [0, 1])


def test_process_sets_called_in_crossed_order_are_a_deadlock(own_job):
    (finding,) = hang_of(own_job, "crossed_sets", [("deadlock", [0, 1, 2])])
    assert "rank 0 → rank 2 → rank 1 → rank 0" in finding["summary"]


def test_a_joined_rank_holds_up_nothing(play):
    (finding,) = hang_of(play, "lags_beside_a_joined_rank", [("lagging", [2])])
    assert finding["operations"] == ["allreduce.grad"]


@pytest.mark.parametrize("case", ["blocked_on_a_file", "chain", "crossed_sets", "long_join"])
def test_a_healthy_twin_is_progressing(play, case):
    job = play(f"{case} healthy")
    for _ in range(3):
        verdict = job.snapshot()
        assert (verdict["status"], verdict["findings"]) == ("progressing", [])


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "tensors"), [("graph", 12), ("eager", 1), ("keras", 12)])
def test_tensorflow_gives_every_name_and_the_line(start, mode, tensors):
    script = "horovod_tensorflow.py"
    job = start(mpirun(2, script, mode)).armed()
    verdict = job.hang(stall_after=5)
    assert causes(verdict) == [("lagging", [1])]
    (finding,) = verdict["findings"]
    assert len(finding["operations"]) == tensors
    assert [finding["location"]["line"]] == culprit_lines(script)
