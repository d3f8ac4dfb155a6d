"""Run mpi4py's and Horovod's own tests with the recorder and without, and compare the results.

    .envs/horovod/bin/python tools/compare_suites.py mpi4py
    .envs/horovod/bin/python tools/compare_suites.py horovod --checkout ~/src/horovod

Run it with the Python that has the library. The tests come from the source distribution of the
installed version, or from a checkout: Horovod's source distribution has no tests. Exits with 1 if
any test's result differs on any rank.
"""

from __future__ import annotations

import argparse
import collections
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import unittest
from importlib.metadata import version
from pathlib import Path

TOOLS = Path(__file__).resolve().parent
TESTS = {"mpi4py": "test/test_*.py", "horovod": "test/parallel/test_torch.py"}
TEST_NEEDS = {"mpi4py": [], "horovod": ["pytest", "parameterized", "mock"]}
# They start or connect further MPI jobs, which many launchers cannot do.
LEFT_OUT = {"test_spawn", "test_dynproc"}


def pip(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)], check=True)


def fetch(library: str, work: Path) -> Path:
    name = f"{library}-{version(library)}"
    if not (work / name).is_dir():
        wanted = f"{library}=={version(library)}"
        pip("download", "--no-deps", "--no-binary", library, "--dest", work, wanted)
        shutil.unpack_archive(work / f"{name}.tar.gz", work)
    return work / name


def run_on_this_rank(results: Path, files: list[Path]) -> None:
    outcomes: dict[str, str] = {}

    class Noting(unittest.TextTestResult):
        def startTest(self, test):
            super().startTest(test)
            outcomes[test.id()] = "passed"

    tests = unittest.TestSuite()
    for file in files:
        tests.addTests(unittest.defaultTestLoader.discover(str(file.parent), file.name))
    with open(results / f"{os.getpid()}.log", "w") as log:
        result = unittest.TextTestRunner(log, verbosity=2, resultclass=Noting).run(tests)
    for outcome in ("skipped", "failures", "errors"):
        outcomes.update({test.id(): outcome for test, _ in getattr(result, outcome)})
    rank = os.environ.get("PMI_RANK") or os.environ.get("OMPI_COMM_WORLD_RANK") or "0"
    (results / f"{rank}.json").write_text(json.dumps(outcomes))


def run(launcher: str, files: list[Path], work: Path, recorded: bool) -> dict[str, str]:
    results = Path(tempfile.mkdtemp(dir=work, prefix="recorded-" if recorded else "plain-"))
    paths = [str(work / "needs"), str(files[0].parent), *[str(TOOLS / "recorder_only")] * recorded]
    variables = {
        **os.environ,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join(paths),
        "RECORDER_FOLDER": str(results),
        "OMP_NUM_THREADS": "1",
    }
    command = [*shlex.split(launcher), sys.executable, __file__, "--rank", results, *files]
    subprocess.run(command, env=variables, cwd=results, check=True)
    if recorded:
        require_recording(results)
    return {
        f"rank {file.stem} {test}": outcome
        for file in results.glob("*.json")
        for test, outcome in json.loads(file.read_text()).items()
    }


def require_recording(folder: Path) -> None:
    """Equal results prove nothing if the recorder never ran, or switched itself off."""
    sys.path.insert(0, str(TOOLS.parent / "daemon"))
    from hvd_debug_daemon.inrank.recorder import layout

    rings = [memoryview(ring.read_bytes()[:64]).cast("q") for ring in folder.glob("ring-*")]
    if not rings or any(header[layout.OFF_AT] for header in rings):
        sys.exit(f"The recorder was not on throughout; see {folder}")


def main() -> int:
    if sys.argv[1:2] == ["--rank"]:
        run_on_this_rank(Path(sys.argv[2]), [Path(file) for file in sys.argv[3:]])
        return 0
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("library", choices=list(TESTS))
    parser.add_argument("--checkout", type=Path, help="the library's source, with its tests")
    parser.add_argument("--launcher", default="mpiexec -n 2")
    parser.add_argument("--only", default="*", help="a pattern for the names of the test files")
    parser.add_argument("--work", type=Path, default=TOOLS.parent / "build" / "suites")
    options = parser.parse_args()

    work = options.work.resolve()
    work.mkdir(parents=True, exist_ok=True)
    source = (options.checkout or fetch(options.library, work)).resolve()
    files = sorted(source.glob(TESTS[options.library]))
    files = [file for file in files if file.match(options.only) and file.stem not in LEFT_OUT]
    if not files:
        sys.exit(f"{source} has no such tests. Give --checkout a copy of the library's repository.")
    if TEST_NEEDS[options.library] and not (work / "needs").is_dir():
        pip("install", "--target", work / "needs", *TEST_NEEDS[options.library])

    plain, recorded = (run(options.launcher, files, work, on) for on in (False, True))
    print("without the recorder:", dict(collections.Counter(plain.values())))
    print("with the recorder:   ", dict(collections.Counter(recorded.values())))
    differing = sorted(
        test for test in {*plain, *recorded} if plain.get(test) != recorded.get(test)
    )
    for test in differing:
        print(f"DIFFERS {test}: {plain.get(test)}, but {recorded.get(test)} when recorded")
    return 1 if differing or not plain else 0


if __name__ == "__main__":
    sys.exit(main())
