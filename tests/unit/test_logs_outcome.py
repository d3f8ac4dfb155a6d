"""How the job ended decides what counts, and words that no rule knows accuse nobody."""

import pytest

from hvd_debug import Diagnosis
from hvd_debug_proto.snapshot_pb2 import Snapshot
from tests.job_output import (
    SHUT_DOWN,
    answer,
    evidence_of,
    first_process,
    steps,
    tagged,
    traceback,
    verdict_of,
    warning,
    watchdog,
    work_counts,
)

BUG = traceback("KeyError: 'label'")
CHATTER = "".join(f"worker {number} is ready\n" for number in range(3000))
HELPER = "srun: error: n1: task 0: Exited with exit code 3\n"
GAVE_UP = traceback("RuntimeError: NewLib error: timeout in exchange")
STORE_GONE = (
    "[rank4]:[W506 07:00:08.1 TCPStore.cpp:9] [c10d] recvValue failed on SocketImpl(fd=4, "
    "addr=[n2]:5, remote=[head]:29500): Connection was likely closed.\n"
)
DONE = "Training complete.\n"
KILLED = "run.sh: line 9: 4411 Killed  ./monitor\n"
PREEMPTED = (
    "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2031-05-06T07:30:00 DUE TO PREEMPTION ***\n"
    "srun: error: n1: task 1: Killed\n"
)


def each_step(text):
    return "".join(text + steps(step, step + 1) for step in range(4)) + text


def stamped(text, minutes):
    return "".join(f"[rank1]: 2031-05-06 07:{minute:02}:00 {text}\n" for minute in minutes)


OUTLIVED = {
    "a stall, with progress far from both ends": warning({2: "a"})
    + CHATTER
    + steps(1, 5)
    + CHATTER,
    "a helper step": BUG + HELPER + CHATTER + steps(1, 5),
    "a solver's clock": HELPER + "".join(f"Time = 0.{n}\n" for n in range(5)) + CHATTER,
    "an error in a printed sample": "The prompt:\nRuntimeError: what is this?\n" + steps(1, 2),
    "a solver's table": HELPER + "".join(f" {n}0 1.4 -5.7 0.7\n" for n in range(5)) + "40 steps\n",
    "an error, and an evaluation": BUG + "".join(f"Testing batch {n}\n" for n in range(5)),
    "an error at exit": "Error in atexit._run_exitfuncs:\n" + BUG,
    "a finalizer's error": "Traceback (most recent call last):\n"
    '  File "/lib/python3.9/multiprocessing/util.py", line 3, in _run_finalizers\nOSError: busy\n',
    "a helper's crash": "run.sh: line 4: 77 Segmentation fault  ./probe\n" + steps(1, 5),
    "an error in each step": each_step(BUG),
    "a time-out in each step": each_step(traceback("TimeoutError: no answer")),
    "a logged error": "ERROR:root:" + BUG + steps(1, 2),
    "an error on many ranks": "".join(tagged(f"{r}: ", BUG) for r in range(40)) + steps(1, 5),
    "a process that lives on": tagged("[rank1]: ", BUG) + stamped("mesh refined", (1, 9, 20)),
    "a time-out, and a long run": watchdog(1) + steps(1, 600),
    "waiting, then progress": "NewLib: timeout on channel 1\n" * 9 + steps(1, 2),
    "waiting, then an answer": "Waiting for the file system\n" * 9 + "ready\n",
    "each rank waits once": "".join(f"{rank}: waiting at the barrier\n" for rank in range(8)),
    "settings": "ProcessGroupNCCL options: TIMEOUT(ms): 600000, size: 4\n" * 9,
    "an upload": "ERROR upload timed out\n" * 9,
    "the store closes at the end": "step 60/60 loss 0.1\n" + STORE_GONE,
    "a helper is killed after the work": steps(1, 9) + DONE + KILLED,
    "a short rerun after a preemption": steps(1, 9) + PREEMPTED + steps(5, 12) + DONE,
    "ranks that end well": "rank 3 exited with code 0\nRank 2 on node n1 exiting\n",
    "a pid or a local rank": "Process 4121 exited with code 1\nlocal rank 2 died\n",
}


@pytest.mark.parametrize("case", OUTLIVED)
def test_no_finding(case):
    assert answer(OUTLIVED[case]) in (("unknown",), ("progressing",))


@pytest.mark.parametrize(
    ("output", "ranks"),
    [
        (tagged("3: ", BUG) + "".join(f"0: Testing batch {n}\n" for n in range(5)), [3]),
        (HELPER + steps(1, 9) + tagged("[rank3]: ", BUG), [3]),
        (tagged("3: ", BUG) + tagged("0: ", traceback(SHUT_DOWN) + steps(1, 30)), [3]),
        ("rank 3 died from signal 11\n" + steps(1, 30) + "rank 0 died from signal 15\n", [3]),
        ("[rank1]: waiting for rank 0\n" * 5 + tagged("[rank0]: ", BUG), [0]),
        (tagged("[rank2]: ", BUG) + tagged("[rank1]: ", traceback("OSError: peer left")), [2]),
    ],
)
def test_the_failure_that_ended_the_job_is_still_named(output, ranks):
    assert answer(output) == ("failed", "crashed", ranks)


@pytest.mark.parametrize(
    ("output", "status"),
    [
        (steps(1, 9) + KILLED, "failed"),
        ("Map: 100% 50/50 [00:01, 9it/s]\n" + KILLED, "failed"),
        (DONE + steps(1, 9) + KILLED, "failed"),
        (DONE + "srun: error: n1: task 1: Killed\n", "failed"),
        (steps(1, 9) + PREEMPTED + steps(9, 30), "failed"),
        (steps(1, 9) + PREEMPTED + "Job finished\n", "failed"),
        (watchdog(1) + PREEMPTED + steps(1, 9) + DONE, "hung"),
    ],
)
def test_only_the_end_of_the_work_excuses_a_kill_or_a_preemption(output, status):
    assert answer(output)[0] == status


@pytest.mark.parametrize(
    "output",
    [
        tagged("[rank5]: ", GAVE_UP),
        tagged("[rank5]: ", GAVE_UP) + first_process(5),
        steps(1, 9) + "NewLib WARN timeout while reading lane 2\n" * 3,
        steps(1, 9) + "[rank5]: still waiting for tokens\n" * 3,
        "NewLib timeout, lane 2\n" * 3 + "[rank5]: RuntimeError: CUDA error: launch failure\n",
        "[rank5]: RuntimeError: sync failed, error code 7\n[rank5]: E2: the notify times out\n",
    ],
)
def test_a_waiter_in_unknown_words_is_not_accused(output):
    assert answer(output) == ("hung", "lagging", [])


@pytest.mark.parametrize(("printed", "size"), [(8, 8), (4, None)])
def test_a_printed_size_is_the_jobs_if_it_holds_every_rank(printed, size):
    assert verdict_of(f"world_size={printed}\n" + tagged("[rank5]: ", BUG)).world_size == size


def test_the_peer_and_the_silent_rank_are_told():
    waits = "".join(f"[rank{r}]: RuntimeError: timeout, remote rank: 2\n" for r in (0, 1, 3))
    assert verdict_of(waits).summary.endswith("points to rank 2")
    assert verdict_of("world_size=4\n" + waits).summary.endswith("rank 2 printed no time-out")
    assert verdict_of(STORE_GONE).summary.endswith("remote: head")
    assert verdict_of("still waiting for host trn-07\n" * 3).summary.endswith("points to trn-07")


@pytest.mark.parametrize(("out", "is_told"), [(16, True), (64, False), (4, False)])
def test_the_size_comes_from_an_all_gather_and_not_from_the_highest_rank(out, is_told):
    output = "".join(watchdog(r, "ALLGATHER") + work_counts(r, 12, 11) for r in (0, 1, 3))
    summary = verdict_of(output.replace("NumelOut=4", f"NumelOut={out}")).summary
    assert ("rank 2 printed no time-out" in summary) == is_told


def test_torchruns_root_cause_is_found_in_a_log_that_has_lost_its_line_ends():
    entry = "rank : {} (local_rank: 0) exitcode : {} (pid: 9) "
    output = entry.format(0, -6) + "Root Cause (first observed failure): " + entry.format(2, 1)
    assert answer(output) == ("failed", "crashed", [2])


@pytest.mark.parametrize(
    ("line", "ranks", "words"),
    [
        ("n1.hsn.site.org: rank 53 died from signal 11 and dumped core", [53], "SIGSEGV"),
        ("n1.hsn.site.org: rank 7 exited with code 2", [7], "code 2"),
        ("flux-shell[0]: FATAL: sh: task rank 1 on host n1 failed and so on", [1], "on host n1"),
        ("flux-job: task(s) exited with exit code 139", [], "SIGSEGV"),
        ("MPT ERROR: Rank 9(g:9) received signal SIGFPE(8).", [9], "SIGFPE"),
        ("(rank 4 in comm 0): Fatal error in PMPI_Send: Invalid tag", [4], "Invalid tag"),
        ("newrun: Rank 6 (pid 77) was killed by signal SIGBUS", [6], "SIGBUS"),
        ("noticed that process rank 3 with PID 0 on node n1 exited on\nsignal 9", [3], "SIGKILL"),
    ],
)
def test_one_grammar_for_exits(line, ranks, words):
    assert answer(line + "\n") == ("failed", "crashed", ranks)
    assert words in verdict_of(line + "\n").summary


def test_a_bare_exit_quotes_its_own_process():
    output = "2: solver: cannot open mesh.h5\n" + CHATTER + "1: ERROR another's\n"
    output += "2: Error termination. Backtrace:\n"
    summary = verdict_of(output + "rank 2 exited with code 1\n").summary
    assert summary.endswith('after "solver: cannot open mesh.h5"')


def test_an_error_is_quoted_though_every_line_has_such_a_word():
    output = "top-1 error: 0.25\n" * 20_000 + "FATAL: bad mesh\nrank 2 exited with code 1\n"
    assert "bad mesh" in verdict_of(output).summary


def test_the_reason_on_a_later_line_is_shown_with_the_traceback():
    error = (
        "DistBackendError: NCCL error, invalid usage\nSee the manual.\nLast error:\nNo such ring"
    )
    (finding,) = verdict_of(tagged("[rank2]: ", traceback(error))).findings
    assert (finding.ranks, finding.location.line) == ([2], 41)
    assert finding.summary.endswith("No such ring")
    assert finding.traceback[:3] == BUG.splitlines()[:3]


def test_secrets_in_the_quoted_lines_are_redacted():
    secret = "hunter2hunter2"
    for output in (
        BUG.replace("model(batch)", f'login(password="{secret}")'),
        f"ERROR cannot log in with password={secret}\nrank 2 exited with code 1\n",
    ):
        verdict = verdict_of(output)
        assert secret in repr(verdict)
        assert secret not in repr(Diagnosis(Snapshot(output=evidence_of(output))).verdict)
