"""What the TensorFlow and JAX jobs share: `SCRIPT CASE RANK SIZE PORT...`. Rank 1 is at fault."""

import os
import signal
import sys
import threading
from pathlib import Path

from start_line import start_together

CASE, RANK, SIZE, PORTS = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4:]
FAULT_STEP = 3


def arm():
    Path("armed").touch()


def stick():
    arm()
    threading.Event().wait()  # CULPRIT


def steps():
    """Without end: the test ends the job."""
    for step in range(sys.maxsize):
        if step == FAULT_STEP and CASE == "lags_on_request":
            Path("healthy").touch()
        if step == FAULT_STEP and CASE == "long_step":
            arm()
        yield step


def is_due(case, step=FAULT_STEP):
    return (case, step, RANK) == (CASE, FAULT_STEP, 1)


def before_joining():
    start_together(1 if "ONE_WORKER_PER_HOST" in os.environ else SIZE)
    if is_due("never_joins"):
        stick()


def between_steps(step):
    if is_due("lags", step) or (is_due("lags_on_request") and os.path.exists("request")):
        stick()
    if is_due("raises", step):
        arm()
        raise ValueError("bad batch")
    if is_due("killed", step):
        arm()
        os.kill(os.getpid(), signal.SIGKILL)
