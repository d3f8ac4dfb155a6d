"""One look at many sidecars by a real `run`, which starts with a soft limit of 1,024 files.

They serve the report of a real rank that waits on 500 tensors. One in a hundred is stopped once
all the connections are warm.
"""

import os
import signal
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import psutil

from benchmarks.common import cpu_seconds, launch, spread, started
from hvd_debug import take_snapshot
from hvd_debug_daemon.inrank import runtime_dir
from hvd_debug_daemon.rpc import channels
from hvd_debug_proto import parts
from hvd_debug_proto.service_pb2 import SnapshotRequest
from hvd_debug_proto.service_pb2_grpc import ControllerStub
from tests.harness import HVD_DEBUG, ROOT, until

SIZES = (128, 1024)
ROUNDS = 3
IDLE_S = 5


def record():
    with started([HVD_DEBUG, "run", "--", *launch(3, "hangs", 250)]) as job:
        job.hang()
        snapshot = take_snapshot(pid=job.pid).snapshot
    report = next(report for report in snapshot.reports if report.identity.rank == 2)
    used = report.SerializeToString()
    report.parts.CopyFrom(snapshot.parts)
    parts.leave_out(report.parts, [k for k in parts.keys(report.parts) if k.encode() not in used])
    return report


def loopback_bytes():
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent


def measure(file, size, route):
    silent = size // 100
    # Under a shell, `run` expects other hosts and opens its port.
    job = ["sh", "-c", '"$@"', "sh", sys.executable, "-m", "benchmarks.stand_ins"]
    run = ["prlimit", "--nofile=1024:", HVD_DEBUG, "run", "--", *job, file, size, silent, route]
    with started(run, {"PYTHONPATH": str(ROOT)}) as job:
        controller = job.armed().supervisor()
        stub = ControllerStub(channels.to_folder(runtime_dir.folder_of(job.pid, job.env)))

        def look():
            start = time.perf_counter()
            snapshot = stub.GetSnapshot(SnapshotRequest(), wait_for_ready=True)
            return len(snapshot.reports), time.perf_counter() - start

        until(lambda: time.sleep(1) or look()[0] == size)
        before = cpu_seconds(controller)
        time.sleep(IDLE_S)
        idle, sent = cpu_seconds(controller), loopback_bytes()
        (count, whole), cpu = look(), cpu_seconds(controller) - idle
        sent = loopback_bytes() - sent
        os.kill(int((job.folder / "silent").read_text()), signal.SIGSTOP)
        fewer, partial = look()
        assert (count, fewer) == (size, size - silent)
        return {
            ("a look", "s"): whole,
            ("with 1% silent", "s"): partial,
            ("the controller's CPU for a look", "s"): cpu,
            ("its CPU between looks", "%"): 100 * (idle - before) / IDLE_S,
            ("its memory", "MB"): controller.memory_info().rss / 1e6,
            **({("on the wire, a rank", "kB"): sent / size / 1e3} if route == "tls" else {}),
        }


def main():
    report, results = record(), defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as folder:
        for size in SIZES:
            report.horovod.process_sets[0].members = parts.add_members(report.parts, range(size))
            Path(folder, str(size)).write_bytes(report.SerializeToString())
        print(f"a whole report has {report.ByteSize() / 1e3:.1f} kB")
        for case in [(size, route) for route in ("socket", "tls") for size in SIZES] * ROUNDS:
            for name, value in measure(Path(folder, str(case[0])), *case).items():
                results[case][name].append(value)
    for (size, route), found in results.items():
        print(f"{size} sidecars, {route}:")
        for (name, unit), values in found.items():
            print(f"  {name}: {spread(values, unit)}")


if __name__ == "__main__":
    main()
