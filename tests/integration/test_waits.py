"""A wait is followed to its end, and a job in which nobody moves is `stuck`."""

import json
import sys

import pytest

from hvd_debug.controller.connect import connect
from hvd_debug.controller.observe import examine
from hvd_debug.diagnosis.rules.stuck import still_s
from hvd_debug.live import diagnose_source
from hvd_debug_proto.service_pb2 import STACKS
from tests.harness import (
    HOROVOD,
    JOBS,
    TORCH_ENV,
    causes,
    culprit_lines,
    mpirun,
    on_path,
    until,
)

PASSWORD = "correct-horse-7"
# For each case, words that the links of its chain must have, in order.
CHAINS = {
    "lock": ["the lock cache.mutex, held by thread holder", "a pipe"],
    "log": ["the RLock in logging, held by thread holder", "a socket"],
    "lock_order": ["second, held by thread holder", "first, held by the main thread"],
    "module": ["thread holder to finish importing slow", "blocked in"],
    "future": ["a future, which depends on thread holder_1", "a pipe", "for child", "asleep"],
    "producer": ["the Queue batches, used by thread holder", "/fifo"],
    "task": ["for task call", "the Semaphore limit, which nothing else"],
    "pool": ["the task went with one that died"],
    "dead_child": ["for child", "SIGKILL killed it"],
    "server": ["a connection to 127.0.0.1:", "for the Event paused"],
    "file_lock": ["data.lock, held by process", "asleep"],
    "lock_file": ["build/lock to go, which no other process"],
    "missing_file": ["saved/epoch4.pt, which does not exist"],
    "at_exit": ["thread holder to end", "futex"],
}
PYTHONS = [
    pytest.param(HOROVOD / "bin/python", id="oldest"),
    pytest.param(TORCH_ENV / "bin/python", id="newest", marks=pytest.mark.slow),
]


def has_chain(finding, case):
    links = [link["doing"] for link in finding["chain"]]
    print("chain:", links)
    return len(links) == len(CHAINS[case]) and all(map(str.__contains__, links, CHAINS[case]))


def assert_followed(finding, case):
    assert has_chain(finding, case)
    assert case == "module" or finding["location"]["line"] in culprit_lines("waits.py", case)


@pytest.mark.parametrize("python", PYTHONS)
@pytest.mark.parametrize("case", CHAINS)
def test_the_wait_of_any_process_is_followed_to_its_end(start, python, case):
    job = start([python, JOBS / "waits.py", case], env={"PASSED": PASSWORD}).armed()
    with connect(job.pid) as look:

        def stuck():
            verdict = examine(look, 0.2).verdict.to_dict()
            is_stuck = causes(verdict) == [("stuck", [0])]
            return is_stuck and has_chain(verdict["findings"][0], case) and verdict

        (finding,) = until(stuck, "it was stuck")["findings"]
    assert finding["confidence"] == "possible"
    assert_followed(finding, case)


def test_a_late_ranks_chain_names_its_child_and_hides_the_childs_secrets(start):
    job = start(mpirun(2, "waits.py", "future"), env={"PASSED": PASSWORD})

    def followed():
        verdict = job.hang()
        return has_chain(verdict["findings"][0], "future") and verdict

    verdict = until(followed, "the child had started")
    assert causes(verdict) == [("lagging", [1])]
    assert_followed(verdict["findings"][0], "future")
    assert "--password" in verdict["findings"][0]["chain"][2]["command"]
    assert PASSWORD not in json.dumps(verdict)


def test_a_file_lock_closes_a_cycle_and_only_its_holder_is_accused(start):
    job = start(mpirun(3, "waits.py", "locked_cycle")).armed()

    def settled():
        verdict = job.hang()
        return len({rank for wait in verdict["waits"] for rank in wait["ranks"]}) == 3 and verdict

    verdict = until(settled, "every rank waited")
    assert causes(verdict) == [("deadlock", [1])]
    (finding,) = verdict["findings"]
    assert finding["location"]["line"] in culprit_lines("waits.py", "locked_cycle")
    assert finding["waiting_ranks"] == [0, 2] and "cache.lock" in finding["advice"][0]


def test_ranks_that_log_while_they_poll_are_reported_and_ended_if_asked(run):
    job = run(mpirun(2, "waits.py", "lock_file"), "--abort-after", 1, stall_after=1)
    assert job.wait() == 3
    verdict = job.verdict()
    assert causes(verdict) == [("stuck", [0, 1])]
    assert_followed(verdict["findings"][0], "lock_file")


@pytest.mark.parametrize(("case", "threshold_s"), [("serve", 0.1), ("download", 0.5)])
def test_an_idle_server_and_a_wait_for_a_slow_child_are_not_stuck(start, case, threshold_s):
    job = start([sys.executable, JOBS / "waits.py", case]).armed()
    with connect(job.pid) as look:
        until(lambda: still_s(examine(look, 0.1).analysis) > 10 * threshold_s, "it stood still")
        assert not examine(look, threshold_s).verdict.findings


@pytest.mark.slow
def test_run_reads_no_polled_path_with_no_values(run):
    options = ["--abort-after", 1, "--values", "none"]
    job = run(mpirun(2, "waits.py", "lock_file"), *options, stall_after=1)
    assert job.wait() == 3
    verdict = job.verdict()
    assert causes(verdict) == [("stuck", [0, 1])] and "build/lock" not in json.dumps(verdict)


def test_a_polled_path_is_not_read_with_no_values(start):
    job = start([sys.executable, JOBS / "waits.py", "lock_file"]).armed()
    with connect(job.pid) as look:
        until(lambda: look(STACKS).reports[0].chains, "it was seen to poll")
        seen = diagnose_source(look, 0.2, lambda _: None, anonymize=False, values="none")
    assert "build/lock" not in str(seen.snapshot)


def test_polling_for_one_file_after_another_is_not_standing_still(start):
    job = start([sys.executable, JOBS / "waits.py", "next_file"]).armed()
    with connect(job.pid) as look:
        until(lambda: look(STACKS).reports[0].chains, "it was seen to poll")
        made = len(list(job.folder.glob("part*")))
        until((job.folder / f"part{made + 2}").exists, "two more files came")
        until(lambda: not look(STACKS).reports[0].process.threads[0].still_s, "it had moved")


@pytest.mark.slow
def test_ranks_that_a_notebook_has_forked_are_found(start):
    job = start(["python", JOBS / "forked_ranks.py"], env=on_path(TORCH_ENV))
    verdict = job.hang()
    assert (verdict["world_size"], causes(verdict)) == (2, [("lagging", [1])])
