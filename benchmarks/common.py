"""What the benchmarks share. Run each from the repository's root: `python -m benchmarks.NAME`."""

import statistics
import tempfile
import time
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

from tests.harness import Job

JOB = Path(__file__).with_name("job.py")


def spread(values, unit="s", digits=2):
    """The median, with the least and the greatest."""
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:.{digits}f} {unit} ({low:.{digits}f} to {high:.{digits}f})"


def interleaved(rounds, **measures):
    """Each measure's results. They take turns, so that the machine's noise falls on all alike."""
    results = {name: [] for name in measures}
    for number in range(rounds):
        for name in list(measures)[:: -1 if number % 2 else 1]:
            results[name].append(measures[name]())
    return results


@contextmanager
def started(command, env=None):
    with tempfile.TemporaryDirectory() as folder:
        job = Job(command, Path(folder), env)
        try:
            yield job
        finally:
            with redirect_stdout(None):  # it prints the job's output, for a failing test
                job.end()


def launch(np, case, *arguments, wrap=()):
    return ["mpirun", "-np", np, *wrap, "python", JOB, case, *arguments]


def cpu_seconds(process):
    """With its children's. Its own are exact, from the clock that clock_getcpuclockid(3) gives."""
    return time.clock_gettime(~process.pid << 3 | 2) + sum(process.cpu_times()[2:4])
