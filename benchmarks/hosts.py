"""Looks at very large simulated jobs, and their bundles: `hosts [RANKS...]`.

This process is the real controller of `run`. Its collectors are those of `stand_ins.py`, on the
same machine. They serve the reports of a real job, whose rank 1 holds up 500 tensors.
"""

import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from benchmarks.common import launch, spread, started
from hvd_debug import Diagnosis, take_snapshot
from hvd_debug.controller.observe import Observation
from hvd_debug.hosts.tls import reserve
from hvd_debug.reports.text import render
from hvd_debug.run.launched_job import LaunchedJob
from hvd_debug.run.launcher_state import LauncherState
from hvd_debug.run.output import Output
from hvd_debug.run.settings import Settings
from hvd_debug.run.supervisor_process import use_one_heap
from hvd_debug_proto import parts
from hvd_debug_proto.service_pb2 import STACKS
from tests.harness import HVD_DEBUG, until

# For each size, the ranks that call together: those of a host, or those of a relay's 128 hosts.
RANKS_EACH = {1024: 8, 16_384: 8, 100_000: 1024}
ROUNDS = 3


def record():
    with started([HVD_DEBUG, "run", "--", *launch(3, "hangs", 250)]) as job:
        job.hang(stall_after=6)
        snapshot = take_snapshot(pid=job.pid).snapshot
    snapshot.reports.sort(key=lambda report: report.identity.rank)
    return snapshot


def measure(folder, size):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    os.environ["HOME"], port = str(folder), reserve()
    use_one_heap()
    job = LaunchedJob(Settings(["mpirun"]), "0badc0de", port, Output([]), LauncherState())
    job.serve("", print)
    callers = -(-size // RANKS_EACH[size])
    silent = callers // 100 if size < 100_000 else 0
    env = {**os.environ, **port.environment(), "HVD_DEBUG_ADDRESSES": f"127.0.0.1:{port.number}"}
    command = [
        sys.executable,
        "-m",
        "benchmarks.stand_ins",
        folder / "reports",
        size,
        RANKS_EACH[size],
    ]
    shares = [(0, callers - silent), (callers - silent, callers)]
    others = [subprocess.Popen(list(map(str, [*command, *one])), env=env) for one in shares]
    try:
        until(lambda: job.refresh() or job.rank_count == size, "every host to call")
        results = defaultdict(list)
        for _ in range(ROUNDS):
            others[1].send_signal(signal.SIGSTOP)
            one_round(job, size - silent * RANKS_EACH[size], folder / "bundle.zip", results)
            others[1].send_signal(signal.SIGCONT)
            until(lambda: not job.hosts.silent(), "the silent hosts to speak")
    finally:
        for process in others:
            process.kill()
    print(f"{size:,} ranks, {callers:,} callers, {silent} silent:")
    for (name, unit), values in results.items():
        print(f"  {name}: {spread(values, unit, 1)}")
    print(f"  peak memory: {peak_mb()} MB", flush=True)


def peak_mb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


def one_round(job, answering, bundle, results):
    def timed(name, work):
        wall, cpu = time.perf_counter(), time.process_time()
        result = work()
        results[name, "s"].append(time.perf_counter() - wall)
        results[f"{name}, CPU", "s"].append(time.process_time() - cpu)
        return result

    snapshot = timed("a look", lambda: job.look(STACKS))
    verdict = timed("diagnosis", lambda: Observation.of(snapshot, 5).verdict)
    assert len(snapshot.reports) == answering and verdict.findings[0].ranks == [1], verdict.summary
    if not results["peak memory up to the first diagnosis", "MB"]:
        results["peak memory up to the first diagnosis", "MB"].append(peak_mb())
    found = timed("redaction and diagnosis", lambda: Diagnosis(snapshot))
    timed("the text", lambda: render(found.verdict, found.snapshot))
    if answering < 50_000:
        timed("writing the bundle", lambda: found.save(bundle))
        results["the bundle", "MB"].append(bundle.stat().st_size / 1e6)


if __name__ == "__main__":
    recorded = record()
    for size in map(int, sys.argv[1:] or RANKS_EACH):
        with tempfile.TemporaryDirectory() as folder:
            recorded.parts.members.clear()
            everyone = parts.add_members(recorded.parts, range(size))
            for report in recorded.reports:
                report.horovod.process_sets[0].members = everyone
                del report.horovod.process_sets[0].negotiations[:]
            Path(folder, "reports").write_bytes(recorded.SerializeToString())
            # A process for each size, so that each has a peak of its own.
            root = multiprocessing.get_context("spawn").Process(
                target=measure, args=(Path(folder), size)
            )
            root.start()
            root.join()
