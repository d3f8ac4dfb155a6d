"""Other builds of Horovod than the one that `make test` installs."""

import os
import shutil
import struct
from pathlib import Path

import pytest

from tests.harness import HOROVOD, causes, culprit_lines, mpirun

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("napping_horovod")]

OTHER = os.environ.get("HVD_DEBUG_TEST_HOROVOD")
TORCH, TENSORFLOW = "horovod_torch.py", "horovod_tensorflow.py"
PT_LOAD = 1


def grow_bss(library, extra):
    """As if more globals had been linked in behind Horovod's state. The code is untouched."""
    with open(library, "r+b") as file:
        head = file.read(4096)
        table, size, count = struct.unpack_from("<Q14xHH", head, 32)
        headers = range(table, table + size * count, size)
        last = max(at for at in headers if struct.unpack_from("<I", head, at) == (PT_LOAD,))
        (in_memory,) = struct.unpack_from("<Q", head, last + 40)
        file.seek(last + 40)
        file.write(struct.pack("<Q", in_memory + extra))


def with_more_bss(folder, extra):
    """Yields the variables under which a job runs a copy of Horovod with more .bss."""
    packages = folder / "site-packages"
    shutil.copytree(next(HOROVOD.glob("lib/*/site-packages/horovod")), packages / "horovod")
    for library in packages.glob("horovod/*/mpi_lib*.so"):
        grow_bss(library, extra)
    yield {"PYTHONPATH": str(packages), "LD_LIBRARY_PATH": str(HOROVOD / "lib")}
    shutil.rmtree(packages)


@pytest.fixture(scope="module")
def unreadable(tmp_path_factory):
    """A working Horovod whose queue lies deeper than we search."""
    yield from with_more_bss(tmp_path_factory.mktemp("build"), 64 << 20)


@pytest.fixture
def like_a_gpu_build(tmp_path):
    yield from with_more_bss(tmp_path, 3 << 20)


def test_the_queue_is_found_behind_a_static_library(start, like_a_gpu_build):
    verdict = start(mpirun(2, TORCH, "blocked_on_a_file"), env=like_a_gpu_build).hang()
    assert (causes(verdict), verdict["unseen"]) == ([("lagging", [1])], [])
    assert len(verdict["findings"][0]["operations"]) == 20


def assert_says_that_the_queue_is_unread(verdict):
    (gap,) = [gap for gap in verdict["unseen"] if gap["what"] == "queue"]
    assert gap["ranks"] == [0, 1] and "layout that we do not know" in gap["why"]


def test_stacks_name_the_rank_of_a_build_that_cannot_be_read(start, unreadable):
    verdict = start(mpirun(2, TORCH, "blocked_on_a_file"), env=unreadable).hang()
    assert_says_that_the_queue_is_unread(verdict)
    assert causes(verdict) == [("lagging", [1])]
    (finding,) = verdict["findings"]
    assert [finding["location"]["line"]] == culprit_lines(TORCH, "blocked_on_a_file")
    assert finding["confidence"] != "certain"


def test_the_stall_warning_names_the_rank_of_a_graph_that_cannot_be_read(run, unreadable):
    env = {**unreadable, "HOROVOD_STALL_CHECK_TIME_SECONDS": "6"}
    verdict = run(mpirun(2, TENSORFLOW, "graph"), env=env).verdict()
    assert_says_that_the_queue_is_unread(verdict)
    assert causes(verdict) == [("lagging", [1])]
    (finding,) = verdict["findings"]
    assert [finding["location"]["line"]] == culprit_lines(TENSORFLOW)
    assert any("HorovodAllreduce" in name for name in finding["operations"])


@pytest.fixture
def other(start):
    """Starts a case with the PyTorch and Horovod of the named environment, and its `mpirun`."""
    if not OTHER:
        pytest.skip("set HVD_DEBUG_TEST_HOROVOD to an environment with another Horovod and PyTorch")
    env = {
        "PATH": f"{Path(OTHER, 'bin')}{os.pathsep}{os.environ['PATH']}",
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
    }
    return lambda np, *case: start(mpirun(np, TORCH, *case), env=env)


def test_the_queue_of_another_release_gives_every_tensor(other):
    verdict = other(2, "blocked_on_a_file").hang()
    assert causes(verdict) == [("lagging", [1])]
    (finding,) = verdict["findings"]
    names = {f"allreduce.{n}.{kind}" for n in range(10) for kind in ("weight", "bias")}
    assert (set(finding["operations"]), finding["confidence"]) == (names, "certain")


def test_the_coordinator_of_another_release_gives_the_arguments(other):
    verdict = other(3, "other_name").hang()
    assert causes(verdict) == [("mismatch", [2])]
    new_name = verdict["findings"][0]["sides"][0]  # the usual one is cached, and not negotiated
    assert new_name["arguments"] == {"shape": "[3]", "dtype": "float32", "device": "cpu"}


def test_a_healthy_job_of_another_release_is_progressing(other):
    job = other(2, "blocked_on_a_file", "healthy").armed()
    verdict = job.snapshot()
    assert (verdict["status"], verdict["unseen"]) == ("progressing", [])
    job.release()
    assert job.wait() == 0
