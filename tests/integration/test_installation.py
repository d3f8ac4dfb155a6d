"""The product as it is installed, away from the checkout."""

import json
import subprocess
import sys

import pytest

from tests.harness import PYTHON, ROOT, mpirun

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("napping_horovod")]

PINNED = "import google.protobuf as p, grpc; print(p.__version__, p.__file__, grpc.__file__)"


def install(python, source, folder, *venv_options):
    subprocess.run([python, "-m", "venv", *venv_options, folder], check=True)
    command = [folder / "bin" / "pip", "install", "--quiet", "--no-compile", source]
    subprocess.run(command, check=True)
    return folder / "bin"


def assert_diagnoses_a_hang(start, programs):
    command = [programs / "hvd-debug", "run", "--stall-after", "5", "--on-hang", "abort", "--"]
    job = start(command + mpirun(2, "horovod_torch.py", "blocked_on_a_file"))
    assert job.wait() == 3, job.output
    show = [programs / "hvd-debug", "show", job.bundles[0], "--json", "--html", "report.html"]
    verdict = json.loads(subprocess.run(show, cwd=job.folder, stdout=subprocess.PIPE).stdout)
    (finding,) = verdict["findings"]
    assert (finding["ranks"], finding["location"]["function"]) == ([1], "blocked_on_a_file")
    assert verdict["unseen"] == []
    assert (job.folder / "report.html").stat().st_size


def test_a_wheel_beside_tensorflow_upgrades_neither_protobuf_nor_grpcio(start, tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    programs = install(PYTHON, wheel, tmp_path / "beside", "--system-site-packages")
    before, after = (
        subprocess.check_output([p, "-c", PINNED]) for p in (PYTHON, programs / "python")
    )
    assert after == before
    assert_diagnoses_a_hang(start, programs)


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_a_git_url_in_an_environment_of_its_own(start, tmp_path):
    assert_diagnoses_a_hang(start, install(sys.executable, f"git+file://{ROOT}", tmp_path / "own"))
