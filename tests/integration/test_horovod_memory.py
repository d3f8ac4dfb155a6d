"""Horovod's state where it is large, or lies far from the end of .bss as in a GPU build.

HVD_DEBUG_TEST_HOROVOD_NCCL names an environment that tools/make_horovod_nccl_env.sh has made.
"""

import os
import subprocess
from pathlib import Path

import pytest

from hvd_debug_daemon.collect.counters import Counters
from hvd_debug_daemon.probes import elf, horovod
from hvd_debug_daemon.probes.memory import Memory, mapped_files
from hvd_debug_proto.report_pb2 import Identity, Parts
from tests.harness import JOBS, causes, mpirun, until

NCCL_BUILD = os.environ.get("HVD_DEBUG_TEST_HOROVOD_NCCL")


@pytest.mark.slow
def test_20000_pending_tensors_keep_their_names(start, napping_horovod):
    verdict = start(mpirun(2, "horovod_many.py")).hang()
    assert causes(verdict) == [("lagging", [1])]
    names = {f"allreduce.model.layers.{n}.weight" for n in range(20_000)}
    assert set(verdict["findings"][0]["operations"]) == names
    assert "queue" not in [gap["what"] for gap in verdict["unseen"]]


@pytest.mark.skipif(not NCCL_BUILD, reason="set HVD_DEBUG_TEST_HOROVOD_NCCL")
def test_a_gpu_build_shows_its_queue_and_its_unfinished_gpu_work(start, tmp_path):
    library = tmp_path / "finalizer.so"
    subprocess.run(["g++", "-shared", "-fPIC", "-o", library, JOBS / "finalizer.cc"], check=True)
    env = {
        "PATH": f"{Path(NCCL_BUILD, 'bin')}{os.pathsep}{os.environ['PATH']}",
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
    }
    job = start(mpirun(2, "horovod_gpu_build.py", library), env=env)
    verdict = job.hang()
    assert causes(verdict) == [("lagging", [1])]
    (finding,) = verdict["findings"]
    assert (finding["operations"], finding["confidence"]) == (["allreduce.late"], "certain")

    pid = int((job.folder / "pid").read_text())
    extension = next(at for path, at in mapped_files(pid).items() if horovod.EXTENSION.search(path))
    memos = {}
    with Memory(pid) as memory:
        assert horovod.read(memory, [extension], requests=False, memos=memos).on_device[0] == 0
        assert elf.image(memory, extension).end - memos[extension].found_at > 500_000
    counters = Counters(pid, Identity(rank=0, world_size=2), lambda *_: None)

    def read():
        counters.read_queues(requests=False)
        return counters.queues.message(Parts())

    (job.folder / "pool.new").write_text(str(memos[extension].finalizers.queue - 8))
    (job.folder / "pool.new").rename(job.folder / "pool")
    job.armed("launched")
    until(lambda: read().on_device_s > 0.5, "the work to grow old")
    assert read().on_device == 20 and counters.waiting_s() > 0.5
    job.release()
    until(lambda: read().on_device == 0, "the work to finish")
    assert read().on_device_s == 0
