"""A read is given up when it blocks, and not when it is only slow."""

import contextlib
import hashlib
import math
import os
import threading

import pytest

from hvd_debug_daemon.probes import deadline
from hvd_debug_daemon.probes.errors import Unreadable


def test_a_blocked_read_is_given_up_and_not_begun_again():
    prober, released, begun = deadline.Prober(), threading.Event(), []
    for _ in range(2):
        with pytest.raises(Unreadable, match="blocks in the kernel"):
            prober.run("queue", os.getpid(), lambda: begun.append(1) or released.wait(), 0.25)
    released.set()
    assert begun == [1]


def test_a_read_that_waits_for_a_cpu_is_not_blocked(monkeypatch):
    monkeypatch.setattr(deadline, "_WORKING_CPU_S", math.inf)  # as if it got almost none
    slices = []

    def read():
        while len(slices) < 5:
            hashlib.pbkdf2_hmac("sha256", b"", b"", 100_000)  # runnable, and without the GIL
        return "done"

    assert deadline.Prober(lambda: slices.append(1)).run("queue", os.getpid(), read, 1) == "done"


def test_the_probes_around_a_blocked_one_still_run_and_it_goes_no_further():
    prober, released, threads, reached = deadline.Prober(), threading.Event(), [], []

    def work():
        threads.append(threading.current_thread())
        with contextlib.suppress(Unreadable):
            prober.run("source", os.getpid(), released.wait, 0.25)
        reached.append(prober.run("host", os.getpid(), threading.current_thread, 1))

    prober.together(work)
    released.set()
    threads[0].join()
    assert reached == threads[1:] and len(reached) == 1
