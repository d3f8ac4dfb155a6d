"""Runs a script with the recorder alone, without a sidecar, and reads what it wrote."""

import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

from hvd_debug_daemon.probes import recording
from hvd_debug_proto.report_pb2 import Parts
from tests.harness import HOROVOD, NAPPING, ROOT

JOB_BIN = HOROVOD / "bin"
PYTHON = (JOB_BIN / "python",)


@dataclass
class Run:
    status: int
    stdout: str
    stderr: str
    folder: Path
    has_ranks: bool

    def __post_init__(self):
        self.parts = Parts()

    @property
    def seen(self):
        """All that the job's owner can see of it. Several ranks print in any order."""
        lines = self.stdout.splitlines()
        return self.status, sorted(lines) if self.has_ranks else lines, self.stderr

    def recorded(self):
        """What each process recorded, in the order of the ranks where they have numbers."""
        pids = sorted({int(file.name.partition("-")[2]) for file in self.folder.iterdir()})
        found = [recording.read(self.folder, pid, self.parts) for pid in pids]
        return sorted(found, key=lambda one: [group.own_rank for group in one.recording.groups])

    def members(self, recorded, call):
        (group,) = (group for group in recorded.recording.groups if group.id == call.group)
        return list(self.parts.members[group.members].ranks)


def run(tmp_path, source, command=(sys.executable,), *, recorded=True, folder=None):
    script = tmp_path / "job.py"
    script.write_text(textwrap.dedent(source).lstrip("\n"))
    variables = {
        **os.environ,
        **NAPPING,
        "PATH": f"{Path(command[0]).parent}{os.pathsep}{os.environ['PATH']}",
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "UCX_LOG_LEVEL": "error",
    }
    if folder is None:
        folder = tmp_path / "rings"
        folder.mkdir(exist_ok=True)
    if recorded:
        variables["PYTHONPATH"] = str(ROOT / "tools" / "recorder_only")
        variables["RECORDER_FOLDER"] = str(folder)
    done = subprocess.run(
        [*command, script], cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=120
    )
    return Run(done.returncode, done.stdout, done.stderr, folder, "-n" in command)


def run_both(tmp_path, source, command=(sys.executable,)):
    """The recorded run, once it is known to look just like the plain one."""
    plain, recorded = (run(tmp_path, source, command, recorded=on) for on in (False, True))
    assert recorded.seen == plain.seen
    return recorded


def mpiexec(ranks):
    return (JOB_BIN / "mpiexec", "-n", str(ranks), *PYTHON)


def last(recorded, name):
    return [call for call in recorded.recording.recent if call.name == name][-1]
