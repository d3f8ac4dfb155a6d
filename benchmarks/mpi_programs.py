"""Scores `run` on two folders of compiled MPI programs: some that hang, and some that are correct.

Usage: python -m benchmarks.mpi_programs HANGING CORRECT

Each program runs on two ranks, with the `mpiexec` on PATH. A verdict on a hanging program is
checked against gdb: it is right if each place that it gives is on the stack of the rank that it
gives it for, and no rank that gdb finds inside MPI is called late.
"""

import os
import re
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.common import started
from hvd_debug import open_bundle
from tests.harness import HVD_DEBUG, until

RUN = [HVD_DEBUG, "run", "--stall-after", "3", "--"]
GDB = ["gdb", "-nx", "-batch", "-iex", "set debug-file-directory", "-ex", "thread apply all bt"]
LIMIT_S = 60


def launch(program):
    command = ["timeout", LIMIT_S, *RUN, "mpiexec", "-n", 2, program.resolve()]
    return started(command, {"PATH": os.environ["PATH"]})


def gdb_stacks(job, program):
    stacks = {}
    for process in job.processes():
        with suppress(psutil.NoSuchProcess):  # one of our readers
            if process.exe() == str(program.resolve()):
                command, rank = [*GDB, "-p", str(process.pid)], int(process.environ()["PMI_RANK"])
                while "#0" not in stacks.get(rank, ""):  # our reader may have been attached
                    stacks[rank] = subprocess.run(command, capture_output=True, text=True).stdout
                    process.exe()  # raises once it has ended
    return stacks


def agrees(finding, stacks):
    for part in [finding, *finding["sides"]]:
        if place := part["location"]:
            line = f"{Path(place['file']).name}:{place['line']}\n"
            if not any(line in stacks.get(rank, "") for rank in part["ranks"]):
                return False
    is_late = finding["kind"] in ("lagging", "never_joined")
    return not (is_late and any(re.search(r" P?MPI_", stacks[rank]) for rank in finding["ranks"]))


def score_hanging(program):
    with launch(program) as job:
        until(lambda: "hvd-debug: wrote" in job.output or job.process.poll() is not None)
        verdict = open_bundle(job.bundles[0]).verdict.to_dict() if job.bundles else {"findings": []}
        findings = [finding for finding in verdict["findings"] if finding["ranks"]]
        if not findings or job.process.poll() is not None:
            return "unknown", verdict.get("summary", "no verdict")
        stacks = gdb_stacks(job, program)
        return "right" if all(agrees(f, stacks) for f in findings) else "wrong", verdict["summary"]


def score_correct(program):
    with launch(program) as job:
        return "silent" if (job.wait(), job.bundles) == (0, []) else "wrong", ""


if __name__ == "__main__":
    for folder, score in zip(sys.argv[1:], (score_hanging, score_correct)):
        counts = Counter()
        for program in sorted(Path(folder).iterdir()):
            result, summary = score(program)
            counts[result] += 1
            print(f"{result:8} {program.name}  {summary}", flush=True)
        print(f"{folder}: {dict(counts)}")
