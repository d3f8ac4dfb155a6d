"""Redaction, diagnosis and the text report of a large job with 500 pending tensors."""

import resource
import time

from benchmarks.common import interleaved, spread
from hvd_debug import Diagnosis
from hvd_debug.diagnosis import diagnose
from hvd_debug.reports.text import render
from tests.builders import lagging_job

ROUNDS = 3


def seconds(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def measure(size):
    snapshot = lagging_job(size, tensors=500)
    text = render(diagnose(snapshot), snapshot)
    assert "rank 2 " in text.splitlines()[0]
    lines = len(text.splitlines())
    times = interleaved(
        ROUNDS,
        verdict=lambda: seconds(lambda: render(diagnose(snapshot), snapshot)),
        redacted=lambda: seconds(lambda: render(Diagnosis(snapshot).verdict, snapshot)),
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(f"{size} ranks: diagnosis and text {spread(times['verdict'])} of CPU, {lines} lines")
    print(f"  with redaction {spread(times['redacted'])}; peak {peak} MB")


if __name__ == "__main__":
    measure(1024)
    measure(16384)
