"""The rarer wordings of libraries, launchers and schedulers, each on its own."""

import pytest

from tests.job_output import answer, verdict_of

TASK = "/job:worker/replica:0/task:4"
FINGERPRINT = "Rank {} is running collective: CollectiveFingerPrint(SequenceNumber=3, OpType={})"

# The output; then the status, kind and ranks; then words of the verdict.
CASES = {
    "horovodrun's start": (
        "Timed out waiting for tasks to start. Please check connectivity between servers.",
        ("hung", "never_joined", []),
        "tasks to start",
    ),
    "a store's key": (
        "RuntimeError: wait timeout after 9000ms, keys: /default_pg/0",
        ("hung", "never_joined", []),
        "keys: /default_pg/0",
    ),
    "a store's socket": ("RuntimeError: Socket Timeout", ("hung", "never_joined", []), "Socket"),
    "a barrier's waiter": (
        "Rank 2 successfully reached monitoredBarrier, but received errors",
        ("hung", "lagging", []),
        "monitoredBarrier timed out",
    ),
    "fingerprints": (
        "Detected mismatch between collectives on ranks. "
        f"{FINGERPRINT.format(0, 'BARRIER')}, but {FINGERPRINT.format(1, 'REDUCE')}",
        ("failed", "diverged", []),
        "Rank 1 runs REDUCE",
    ),
    "the watchdog's own watchdog": (
        "[rank2]: ProcessGroupNCCL's watchdog got stuck for 480 seconds without progress",
        ("hung", "lagging", []),
        "got stuck",
    ),
    "a heartbeat": (f"Task {TASK} heartbeat timeout.", ("failed", "crashed", [4]), "heartbeats"),
    "a chief's heartbeat": (
        "Task /job:chief/replica:0/task:0 heartbeat timeout.",
        ("failed", "unreachable", []),
        "heartbeats",
    ),
    "a task's error": (
        f"{TASK} has been set to ERROR in coordination service: NOT_FOUND: no file",
        ("failed", "crashed", [4]),
        "raised NOT_FOUND: no file",
    ),
    "a task's notice of another's": (
        f"{TASK} has been set to ERROR in coordination service: ABORTED: stop",
        ("unknown",),
        "ABORTED",
    ),
    "the service does not answer": (
        "DEADLINE_EXCEEDED: Deadline Exceeded\nRPC: /tensorflow.CoordinationService/RegisterTask",
        ("hung", "never_joined", []),
        "RegisterTask",
    ),
    "the service has failed": (
        "[rank1]: The JAX distributed service detected fatal errors.",
        ("failed", "crashed", []),
        "victim",
    ),
    "Ray's node": (
        "The node with node id: 0a and address: 10.0.0.2 and node name: n has been marked dead",
        ("failed", "unreachable", []),
        "10.0.0.2",
    ),
    "vLLM's call": ("RPC call to execute_model timed out.", ("hung", "lagging", []), "execute_"),
    "vLLM's engine": (
        "Engine core proc EngineCore_0 died unexpectedly, shutting down client.",
        ("failed", "crashed", []),
        "ended early",
    ),
    "vLLM's older worker": (
        "Worker VllmWorkerProcess pid 77 died, exit code: -9",
        ("failed", "crashed", []),
        "SIGKILL",
    ),
    "Gloo's mesh": (
        "Gloo connectFullMesh failed with no route to host",
        ("failed", "transport", []),
        "connectFullMesh",
    ),
    "Gloo cannot connect": (
        "[1]<stderr>:[gloo/transport/tcp/pair.cc:9] Connect timeout [10.0.0.2]:55",
        ("failed", "transport", []),
        "10.0.0.2",
    ),
    "MPI's TCP": (
        "connect() to 10.0.0.2 failed: No route to host (113)",
        ("failed", "transport", []),
        "10.0.0.2",
    ),
    "MPI's interface": (
        "Open MPI detected an inbound MPI TCP connection request from a peer",
        ("unknown",),
        "network trouble",
    ),
    "MPI's daemon": (
        "ORTE has lost communication with a remote daemon.\n\nRemote daemon: [[1,0],2] on node n7",
        ("failed", "unreachable", []),
        "daemon on node n7",
    ),
    "MPICH's abort": (
        "application called MPI_Abort(MPI_COMM_WORLD, 1) - process 3",
        ("failed", "crashed", [3]),
        "MPI_Abort",
    ),
    "Intel MPI": (
        "= BAD TERMINATION OF ONE OF YOUR APPLICATION PROCESSES\n= RANK 2 PID 7 RUNNING AT n1\n"
        "= KILLED BY SIGNAL: 11 (Segmentation fault)",
        ("failed", "crashed", [2]),
        "SIGSEGV",
    ),
    "torchrun's restart": (
        "[rank1]: KeyError: 'a'\nWorker group FAILED. 2/3 attempts left; will restart worker group",
        ("unknown",),
        "restarted",
    ),
    "Slurm's node": ("srun: error: Node failure on n7", ("failed", "unreachable", []), "n7"),
    "PBS": ("=>> PBS: job killed: walltime 61 exceeded limit 60", ("failed",), "walltime"),
    "LSF": ("TERM_RUNLIMIT: job killed after reaching LSF run time limit.", ("failed",), "limit"),
    "bkill": ("TERM_OWNER: job killed by owner.", ("unknown",), "cancelled"),
}


@pytest.mark.parametrize("case", CASES)
def test_wordings(case):
    output, expected, words = CASES[case]
    assert answer(output + "\n") == expected
    assert words in repr(verdict_of(output + "\n"))
