"""The messages of networks, GPUs, launchers and serving engines, and the wrappers around lines."""

import json

import pytest

from tests.job_output import (
    SHUT_DOWN,
    answer,
    steps,
    tagged,
    traceback,
    verdict_of,
    watchdog,
)

BUG = traceback("KeyError: 'label'")
WARN = "n1:7:8 [1] transport/net.cc:9 NCCL WARN "
VLLM_STALL = (
    "INFO 05-06 [shm.py:5] No available shared memory broadcast block found in 60 seconds.\n"
)
RAS = (
    "#0-0 (00ab12cd34ef5678) MISMATCH\n  Communicator ranks have different AllGather operation "
    "counts\n  7 ranks have launched up to operation 31\n"
    "  Rank 5 has launched up to operation {} -- GPU 1 managed by process 9 on node 10.0.0.2\n\n"
)


def summary(*entries):
    """torchrun's, whose last entry is the root cause."""
    rows = [
        f"[1]:\n  rank      : {r} (local_rank: 0)\n  exitcode  : {s} (pid: 9)\n" for r, s in entries
    ]
    return f"Failures:\n{''.join(rows[:-1])}Root Cause (first observed failure):\n{rows[-1]}"


def agent_saw(rank):
    return f"E0506 07:00:08.1 4242 api.py:9] failed (exitcode: 1) local_rank: {rank} (pid: 9)\n"


# The output; then the status, kind and ranks; then words of the summary.
CASES = {
    "InfiniBand up to NCCL 2.19": (
        WARN + "NET/IB : Got completion from peer 10.0.0.2<7> with error 12, opcode 0, len 0\n",
        ("failed", "transport", []),
        "10.0.0.2",
    ),
    "InfiniBand since": (
        WARN
        + "NET/IB: Got completion from peer 10.0.0.2<7> with status=IBV_WC_RETRY_EXC_ERR(12)\n",
        ("failed", "transport", []),
        "RETRY_EXC",
    ),
    "a fatal event": (
        WARN + "NET/IB : mlx5_0:1 async fatal event on QP (0x7): invalid request\n",
        ("failed", "transport", []),
        "mlx5_0",
    ),
    "UCX": (
        "[n1:7:0] ib_log.c:9 Transport retry count exceeded on mlx5_0:1/RoCE (synd 0x15)\n",
        ("failed", "transport", []),
        "mlx5_0",
    ),
    "UCX's receiver": (
        "[n1:7:0] ib_log.c:9 Receive-no-ready retry count exceeded on mlx5_0:1/IB (synd 0x16)\n",
        ("failed", "transport", []),
        "mlx5_0",
    ),
    "libfabric": (
        "Fatal error in PMPI_Wait: Other MPI error, error stack:\nMPIDI_Progress(9): \n"
        "MPIDI_OFI_handle_cq_error(9): OFI poll failed (Input/output error - CANCELED)\n",
        ("failed", "transport", []),
        "CANCELED",
    ),
    "Horovod's rendezvous server": (
        "[1]<stderr>:[E http_store.cc:9] HTTP PUT request failed too many times, aborting.\n"
        "[1]<stderr>:  what():  HTTP request failed.\n",
        ("failed", "transport", []),
        "HTTP request failed",
    ),
    "PyTorch's store": (
        "[rank1]: RuntimeError: The client socket has failed to connect to any network address "
        "of (head, 29500).\n",
        ("failed", "transport", []),
        "head, 29500",
    ),
    "NCCL's sizes": (
        WARN
        + "NET/Socket : peer 10.0.0.2<7> message truncated : receiving 64 bytes instead of 8\n",
        ("failed", "mismatch", []),
        "64 bytes",
    ),
    "MPICH's sizes": (
        "Fatal error in PMPI_Bcast: Message truncated, error stack:\n",
        ("failed", "mismatch", []),
        "PMPI_Bcast: Message truncated",
    ),
    "a bad argument to MPI": (
        "[n1:7] *** An error occurred in MPI_Send\n[n1:7] *** reported by process [41,2]\n"
        "[n1:7] *** MPI_ERR_RANK: invalid rank\n",
        ("failed", "crashed", [2]),
        "invalid rank",
    ),
    "no memory in NCCL": (
        tagged(
            "[rank2]: ",
            traceback("DistBackendError: NCCL error in: a.cpp:9, unhandled cuda error")
            + "Last error:\nCuda failure 2 'out of memory'\n",
        ),
        ("failed", "crashed", [2]),
        "out of memory",
    ),
    "DDP after a time-out": (
        "[rank1]: RuntimeError: DDP expects same model across all ranks, but Rank 1 has 8 params, "
        "while rank 0 has inconsistent 0 params.\n" + watchdog(1),
        ("hung", "lagging", []),
        "timed out",
    ),
    "Xid": (
        "kernel: NVRM: Xid (PCI:0000:3b:00): 79, pid=7, GPU has fallen off the bus.\n",
        ("failed", "crashed", []),
        "fallen off",
    ),
    "a harmless Xid": ("NVRM: Xid (PCI:0000:3b:00): 45, pid=7, Ch 1\n", ("unknown",), "neither"),
    "a non-fatal Xid": (
        "NVRM: Xid (PCI:0000:3b:00): 145, RLW_REMAP Nonfatal XC0 i0 Link 00\n",
        ("unknown",),
        "neither",
    ),
    "torchrun's root cause": (summary((0, -6), (2, 1)), ("failed", "crashed", [2]), "status 1"),
    "torchrun's own SIGKILL": (summary((0, -9), (2, 1)), ("failed", "crashed", [2]), "status 1"),
    "a victim as root cause": (summary((1, -9), (0, -6)), ("failed", "crashed", [1]), "SIGKILL"),
    "DeepSpeed": (
        "[ERROR] ['python', 'a.py', '--local_rank=7'] exits with return code = -11\n",
        ("failed", "crashed", []),
        "SIGSEGV",
    ),
    "Ray": (
        "(raylet) A worker died or was killed while executing a task by an unexpected system "
        "error. Worker IP address: 10.0.0.2 Worker PID: 77 Worker exit type: SYSTEM_ERROR Worker\n",
        ("failed", "crashed", []),
        "77 on 10.0.0.2",
    ),
    "Ray's actor": (
        traceback("ray.exceptions.ActorDiedError: The actor died unexpectedly before finishing.")
        + "\tpid: 77\n\tip: 10.0.0.2\nThe actor is dead. Worker exit type: SYSTEM_ERROR Worker\n",
        ("failed", "crashed", []),
        "77 on 10.0.0.2",
    ),
    "MPI after its end": (
        "*** The MPI_Send() function was called after MPI_FINALIZE was invoked.\n",
        ("failed", "crashed", []),
        "after MPI_FINALIZE",
    ),
    "a warning of NCCL's with an error": (
        WARN + "NET/OFI Couldn't open a queue. RC: -22, ERROR: Invalid argument\n",
        ("unknown",),
        "open a queue",
    ),
    "vLLM's worker": (
        "ERROR 05-06 07:00:08 [a.py:9] Worker proc VllmWorker-1 died unexpectedly, shutting\n",
        ("failed", "crashed", []),
        "VllmWorker-1",
    ),
    "vLLM's worker on Ray": (
        "ERROR 05-06 07:00:08 [a.py:9] RayWorkerProc rank=[1, 3] died unexpectedly, shutting\n",
        ("failed", "crashed", []),
        "rank=[1, 3]",
    ),
    "vLLM's stall": (VLLM_STALL * 2, ("hung", "lagging", []), "vLLM"),
    "vLLM compiles": (VLLM_STALL + "Application startup complete.\n", ("progressing",), "went on"),
    "SGLang": (
        "[2031-05-06 07:00:08 TP1] Watchdog timeout (self.watchdog_timeout=300)\n",
        ("hung", "lagging", []),
        "after 300 s",
    ),
    "SGLang warns and goes on": (
        "Scheduler watchdog timeout (self.watchdog_timeout=9, self.soft=True)\n"
        "Decode batch, gen throughput (token/s): 41.50, #queue-req: 0\n",
        ("progressing",),
        "went on",
    ),
    "XLA": (
        "This thread has been waiting for 5000ms for and may be stuck: participant\n",
        ("hung", "lagging", []),
        "stuck",
    ),
    "XLA goes on": (
        "This thread has been waiting for `a` for 10 seconds\nThis thread is unstuck waiting\n",
        ("progressing",),
        "went on",
    ),
    "RAS": (RAS.format(30), ("hung", "lagging", [5]), "30 AllGather launches on rank 5"),
    "RAS, with one rank ahead": (RAS.format(32), ("hung", "lagging", []), "7 of 8 ranks"),
    "RAS of a subgroup": (RAS.format(30).replace("#0", "#1"), ("hung", "lagging", []), "1 of 8"),
    "RAS's dead": (
        "DEAD\n  1 job process is considered dead (unreachable via the RAS network)\n"
        "  Process 77 on node 10.0.0.2 managing GPU 3\n",
        ("failed", "unreachable", []),
        "10.0.0.2",
    ),
    "Slurm's signal": (
        "error: *** JOB 7 ON n1 CANCELLED AT 2031-05-06T07:30:00 DUE to SIGNAL Terminated ***\n",
        ("unknown",),
        "SIGNAL Terminated",
    ),
    "an error that no rule reads": (
        "top-1 error: 0.3\nWARNING error: retrying\nERROR solver: matrix is singular\nFATAL bye\n",
        ("unknown",),
        '"ERROR solver: matrix is singular"',
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_messages(case):
    output, expected, words = CASES[case]
    assert answer(output) == expected
    assert words in verdict_of(output).summary


def test_faulthandler_gives_the_line_of_the_thread_that_crashed():
    output = (
        "Fatal Python error: Segmentation fault\n\nThread 0x1 (most recent call first):\n"
        '  File "/job/log.py", line 5 in flush\n\nCurrent thread 0x2 (most recent call first):\n'
        '  File "/env/site-packages/cv2/a.py", line 9 in resize\n'
        '  File "/job/data.py", line 27 in load\n'
    )
    (finding,) = verdict_of(tagged("3: ", output)).findings
    assert (finding.ranks, finding.location.file, finding.location.line) == (
        [3],
        "/job/data.py",
        27,
    )


def as_json(field, prefix, text, **more):
    return "".join(
        json.dumps({field: prefix + row, **more}) + "\n" for row in text.splitlines(True)
    )


WRAPPERS = {
    "JSON lines": lambda rank, text: as_json("message", "", text, rank=rank),
    "one JSON record": lambda rank, text: json.dumps({"msg": text, "rank": rank}) + "\n",
    "Docker": lambda rank, text: as_json("log", f"[1,{rank}]<stderr>:", text).replace(
        "<", "\\u003c"
    ),
    "kubectl": lambda rank, text: tagged(f"[pod/a-0/main] 2031-05-06T07:00:08.1Z {rank}: ", text),
    "SageMaker": lambda rank, text: tagged(f"[1,mpirank:{rank},algo-2]<stderr>:", text),
    "Determined": lambda rank, text: tagged(
        f"[2031-05-06T07:00:08Z] 0a1b2c3d [rank={rank}] || ", text
    ),
    "Open MPI 5": lambda rank, text: tagged(f"[1,{rank}]<stderr>: ", text),
    "Open MPI 5, detailed": lambda rank, text: tagged(f"[1,{rank}][n1:77]<stderr>: ", text),
    "Ray": lambda rank, text: tagged(f"(Worker pid=7{rank}, ip=10.0.0.2) [rank{rank}]: ", text),
}


@pytest.mark.parametrize("line_end", ["\n", "\r"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapper_does_not_cost_the_rank(wrapper, line_end):
    wrap = WRAPPERS[wrapper]
    output = wrap(0, traceback(SHUT_DOWN)) + wrap(3, traceback("_queue.Empty"))
    (finding,) = verdict_of(output.replace("\n", line_end)).findings
    assert finding.summary == "rank 3 raised _queue.Empty"
    assert (finding.location.line, finding.waiting_ranks) == (41, [0])


@pytest.mark.parametrize("line_end", ["\n", "\r"])
def test_without_a_rank_the_pod_is_named(line_end):
    rows = zip(
        tagged("[pod/worker-0/main] ", traceback(SHUT_DOWN, "other")).splitlines(True),
        tagged("[pod/worker-1/main] ", BUG).splitlines(True),
    )
    output = "".join(one + other for other, one in rows)
    (finding,) = verdict_of(output.replace("\n", line_end)).findings
    assert finding.summary == "a rank in worker-1 raised KeyError: 'label'"
    assert finding.location.function == "step"


FIRST_ATTEMPT = tagged("[rank1]: ", BUG) + agent_saw(1)


@pytest.mark.parametrize(
    ("second_attempt", "expected"),
    [
        (steps(0, 9), ("unknown",)),
        (steps(0, 9) + watchdog(0), ("hung", "lagging", [])),
        (
            tagged("[rank0]: ", traceback("OSError: in use")) + agent_saw(0),
            ("failed", "crashed", [0]),
        ),
        (FIRST_ATTEMPT, ("failed", "crashed", [1])),
    ],
    ids=["it goes on", "it hangs", "another error", "the same error"],
)
def test_after_a_restart_the_first_attempts_failure_is_told(second_attempt, expected):
    output = FIRST_ATTEMPT + second_attempt
    assert answer(output) == expected
    verdict = verdict_of(output)
    said = verdict.findings[0].evidence if verdict.findings else [verdict.summary]
    assert any("first attempt" in line and "rank 1 raised KeyError" in line for line in said)


def test_an_error_that_ends_each_attempt_is_no_routine():
    output = "".join(steps(start, start + 9) + FIRST_ATTEMPT for start in (0, 10, 20))
    (finding,) = verdict_of(output).findings
    assert (finding.ranks, finding.confidence) == ([1], "likely")


def test_another_hosts_agent_is_no_restart():
    other = tagged("[rank9]: ", traceback("RuntimeError: Connection closed by peer")) + agent_saw(1)
    assert answer(FIRST_ATTEMPT + other.replace("4242", "977")) == ("failed", "crashed", [1])
