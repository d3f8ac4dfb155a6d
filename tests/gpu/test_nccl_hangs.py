"""Real NCCL hangs, on one GPU or more. They need only PyTorch and hvd-debug's dependencies.

HVD_DEBUG_TEST_BACKEND=gloo runs the same jobs on the CPU, which checks these tests themselves.
HVD_DEBUG_TEST_PYTHON names the Python that has PyTorch, if it is not this one.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path

FAULTS = Path(__file__).with_name("faults.py")
BACKEND = os.environ.get("HVD_DEBUG_TEST_BACKEND", "nccl")
PYTHON = os.environ.get("HVD_DEBUG_TEST_PYTHON", sys.executable)
HVD_DEBUG = [sys.executable, "-m", "hvd_debug"]
STALL_AFTER = "15"  # well above the time that NCCL takes to connect
PATIENCE_S = 300

nccl_only = unittest.skipUnless(BACKEND == "nccl", "needs NCCL")


def setUpModule():
    has_gpu = [PYTHON, "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"]
    if BACKEND == "nccl" and subprocess.run(has_gpu, capture_output=True).returncode:
        raise unittest.SkipTest(f"{PYTHON} has no PyTorch with a GPU")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def verdict_of(*arguments):
    done = subprocess.run(
        [*HVD_DEBUG, *map(str, arguments), "--json"], capture_output=True, timeout=PATIENCE_S
    )
    assert done.stdout, done.stderr.decode()
    return json.loads(done.stdout)


class Hangs(unittest.TestCase):
    def start(self, case, *prefix):
        temporary = tempfile.TemporaryDirectory()
        self.addCleanup(temporary.cleanup)
        self.folder = Path(temporary.name)
        launcher = [PYTHON, "-m", "torch.distributed.run", "--nproc-per-node=3"]
        address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        env = {
            **os.environ,
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "NCCL_RAS_ADDR": f"127.0.0.1:{free_port()}",
            "TORCH_FR_BUFFER_SIZE": "2000",
        }
        with open(self.folder / "output", "wb") as output:
            command = [*prefix, *launcher, *address, FAULTS, BACKEND, case]
            job = subprocess.Popen(command, cwd=self.folder, env=env, stdout=output, stderr=output)
        self.addCleanup(job.wait, PATIENCE_S)
        self.addCleanup(job.terminate)  # torchrun then ends its ranks
        return job

    def output(self):
        return (self.folder / "output").read_text(errors="replace")[-5000:]

    def under_run(self, case):
        """The verdict on the first hang that `run` reports after the fault has begun."""
        job = self.start(case, *HVD_DEBUG, "run", "--stall-after", STALL_AFTER, "--")
        self.wait_for(job, (self.folder / "armed").exists)
        earlier = set(self.folder.glob("*.zip"))
        bundles = self.wait_for(job, lambda: set(self.folder.glob("*.zip")) - earlier)
        return verdict_of("show", min(bundles))

    def unprepared(self, case, *options):
        job = self.start(case)
        self.wait_for(job, (self.folder / "armed").exists)

        def hang():
            verdict = verdict_of("snapshot", "--pid", job.pid, *options)
            return verdict["status"] == "hung" and verdict

        return self.wait_for(job, hang)

    def wait_for(self, job, condition):
        deadline = time.monotonic() + PATIENCE_S
        while not (value := condition()):
            self.assertTrue(job.poll() is None and time.monotonic() < deadline, self.output())
            time.sleep(0.1)
        return value

    def assert_blames_rank_1(self, verdict, *kinds):
        self.assertEqual([finding["ranks"] for finding in verdict["findings"]], [[1]], verdict)
        (finding,) = verdict["findings"]
        self.assertIn(finding["kind"], kinds, verdict)
        self.assertNotEqual(finding["confidence"], "possible", verdict)
        line = FAULTS.read_text().splitlines()[finding["location"]["line"] - 1]
        self.assertTrue(line.endswith("# CULPRIT"), verdict)

    def test_laggard(self):
        self.assert_blames_rank_1(self.under_run("laggard"), "lagging")

    def test_unprepared_laggard_whose_peers_run_ahead(self):
        self.assert_blames_rank_1(self.unprepared("others_run_ahead"), "lagging")

    def test_other_collective(self):
        self.assert_blames_rank_1(self.under_run("other_collective"), "diverged", "mismatch")

    @nccl_only  # Gloo ends the process
    def test_other_shape(self):
        self.assert_blames_rank_1(self.under_run("other_shape"), "mismatch")

    def test_pipeline_stage(self):
        self.assert_blames_rank_1(self.under_run("pipeline"), "lagging")

    @nccl_only
    def test_nccls_own_counts(self):
        verdict = self.unprepared("laggard", "--nccl-ras")
        self.assert_blames_rank_1(verdict, "lagging")
        if any("only as text" in gap["why"] for gap in verdict["unseen"]):
            self.skipTest("needs NCCL 2.28.7")
        self.assertIn("by NCCL's count", " ".join(verdict["findings"][0]["evidence"]))

    def test_a_healthy_job_is_left_alone(self):
        options = ["--stall-after", STALL_AFTER, "--on-hang", "abort"]
        job = self.start("healthy", *HVD_DEBUG, "run", *options, "--")
        self.assertEqual(job.wait(PATIENCE_S), 0, self.output())
        self.assertEqual(list(self.folder.glob("*.zip")), [])
