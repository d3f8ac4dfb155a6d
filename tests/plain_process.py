"""A Python process with no framework, and a rank reader for it."""

import contextlib
import os
import signal
import subprocess
import sys
import time

from hvd_debug_daemon.collect.reader import RankReader
from hvd_debug_daemon.inrank import procfs
from hvd_debug_daemon.probes import syscalls
from hvd_debug_proto.report_pb2 import Identity

PRELUDE = """import os, queue, socket, subprocess, sys, threading, time
def ready(): print("ready", file=sys.stderr, flush=True)
"""


@contextlib.contextmanager
def read_process(folder, code, clock=time, python=sys.executable):
    """Runs `code` until it calls ready(), and gives its reader."""
    (folder / "train.py").write_text(PRELUDE + code + "\n")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    command = [python, "train.py"]
    with subprocess.Popen(command, cwd=folder, start_new_session=True, **pipes) as child:
        try:
            assert child.stderr.readline() == b"ready\n", child.stderr.read()
            yield RankReader(child.pid, procfs.stat(child.pid).started, Identity(), None, clock)
        finally:
            os.killpg(child.pid, signal.SIGKILL)


def reads_stdin(pid):
    call = syscalls.blocking_call(pid, pid)
    return call and call.on_stdin
