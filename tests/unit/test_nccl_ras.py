"""--nccl-ras, against a stand-in server on a port of the test's own."""

import json
import os
import socket
import subprocess
import sys

import pytest

from hvd_debug.controller.nccl_ras import NcclRas
from hvd_debug.diagnosis import diagnose
from hvd_debug_proto.parts import add_stack
from hvd_debug_proto.report_pb2 import Frame, StackCall
from hvd_debug_proto.snapshot_pb2 import Snapshot
from tests.fake_clock import FakeClock
from tests.harness import ROOT, free_port


class Job:
    """Rank 0 is the server's process. Ranks 1 and 2 are on other hosts, and have one pid."""

    def __init__(self, folder, pid):
        self.folder, self.pids = folder, [pid, 7, 7]
        self.clock = FakeClock()
        self.ras = NcclRas(self.clock)

    def answer(self, *counts, number=1, pids=None):
        ranks = [
            {"rank": n, "host": f"10.0.0.{n}", "pid": pid, "collective_counts": {"AllReduce": c}}
            for n, (pid, c) in enumerate(zip(pids or self.pids, counts))
        ]
        communicator = {"hash": "0xab", "secondary_hash": "0x1:0x2", "size": 3, "ranks": ranks}
        (self.folder / f"answer{number}").write_text(json.dumps({"communicators": [communicator]}))

    def snapshot(self, idle_s=60):
        """Of a JAX job in which rank 1 sleeps, and the others are in a step."""
        snapshot = Snapshot(stall_after_s=5)
        snapshot.job.world_size = 3
        for rank, pid in enumerate(self.pids):
            report = snapshot.reports.add()
            report.identity.rank, report.identity.world_size = rank, 3
            report.identity.host = f"node{rank}" if rank else socket.gethostname()
            report.surroundings.interfaces.add(name="eth0", address=f"10.0.0.{rank}")
            report.process.pid = pid
            report.progress.idle_s = report.progress.frozen_s = idle_s
            source = "time.sleep(1000)" if rank == 1 else "state = step(state)"
            frame = Frame(file="/job/train.py", line=1, own=True, context=[source], context_start=1)
            report.process.threads.add(tid=pid, stack=add_stack(snapshot.parts, [frame]))
            if rank != 1:
                report.stack_call.CopyFrom(StackCall(library="jax", step=StackCall.ON_DEVICE))
        return self.ras.add_to(snapshot, min_idle_s=5)

    @property
    def queries(self):
        commands = self.folder / "commands"
        return commands.read_text().count("status") if commands.exists() else 0


@pytest.fixture
def job(tmp_path):
    command = [sys.executable, "-S", ROOT / "tests/stand_ins/ras_server.py", tmp_path]
    env = {"NCCL_RAS_ADDR": f"localhost:{free_port()}"}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as server:
        assert server.stdout.readline() == b"listening\n"
        yield Job(tmp_path, server.pid)
        server.kill()


def gaps(snapshot):
    assert not any(report.surroundings.nccl for report in snapshot.reports)
    return " ".join(gap.why for report in snapshot.reports for gap in report.gaps)


def test_the_rank_that_has_launched_least_is_late(job):
    job.answer(101, 100, 101)
    (finding,) = diagnose(job.snapshot()).findings
    assert (finding.kind, finding.ranks, finding.waiting_ranks) == ("lagging", [1], [0, 2])
    assert finding.confidence == "likely"
    assert any("rank 1: 100 AllReduce" in line for line in finding.evidence)


def test_counts_that_still_change_accuse_nobody(job):
    job.answer(101, 100, 101)
    job.answer(151, 150, 151, number=2)
    snapshot = job.snapshot()
    counts = [dict(report.surroundings.nccl[0].launched) for report in snapshot.reports]
    assert counts == [{"AllReduce": n} for n in (101, 100, 101)]
    assert not diagnose(snapshot).findings


def test_a_working_job_is_not_asked_and_a_stall_only_once(job):
    job.answer(100, 100, 100)
    job.snapshot(idle_s=1)
    assert job.queries == 0
    job.snapshot(idle_s=10)
    job.clock.sleep(100)
    assert job.snapshot(idle_s=110).reports[2].surroundings.nccl and job.queries == 1
    job.clock.sleep(100)
    job.snapshot(idle_s=10)
    assert job.queries == 2


def test_another_jobs_answer_is_refused(job):
    job.answer(101, 100, 101, pids=[1, 7, 7])
    assert "another job answered" in gaps(job.snapshot())


def test_a_port_that_no_rank_holds_is_not_asked(job):
    job.answer(101, 100, 101)
    job.pids[0] = os.getpid()
    assert "no rank on this host listens" in gaps(job.snapshot())
    assert not (job.folder / "commands").exists()


def test_an_old_nccl_is_not_asked_for_its_status(job):
    (job.folder / "old").touch()
    assert "only as text" in gaps(job.snapshot()) and job.queries == 0


@pytest.mark.parametrize(
    "answer", ["", '{"communicators": [{"hash": 1}]}', '{"a":' + "[" * 100_000], ids=len
)
def test_a_malformed_answer_is_a_gap(job, answer):
    (job.folder / "answer1").write_text(answer)
    assert "form that we do not know" in gaps(job.snapshot())
