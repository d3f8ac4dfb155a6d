"""Reads native stacks, through `native_reader`. It pauses nothing unless that has been allowed."""

from __future__ import annotations

import json
import logging
import os
import signal
import subprocess
import sys
import time

from hvd_debug_proto.report_pb2 import Frame

from ..inrank import headroom
from . import process
from .errors import Unreadable, denied
from .native_protocol import (
    EXIT_DENIED,
    EXIT_NEEDS_A_PAUSE,
    EXIT_TRACED,
    NEEDS_A_PAUSE,
    PAUSE_LIMIT_S,
    READER,
    RawFrame,
    Request,
)
from .threads import Sample

_TIMEOUT_S = 8.0
_MAX_FRAMES = 64
MAX_SYMBOL = 160
_TASKS_TO_SPARE = 16
_PAUSES_ALLOWED_S = 10.0  # enough for the requests that make up one look at a hang
_ALLOW_SAMPLING = (
    "Allow perf_event_open: set kernel.perf_event_paranoid to 2, and give a container the PERFMON "
    "capability."
)
_log = logging.getLogger(__name__)
_may_pause_until: dict[int, float] = {}  # by pid
_never_pauses = False


def allow_pauses(pid: int) -> None:
    """For the next few seconds, a thread that can be read in no other way may be paused."""
    _may_pause_until[pid] = time.monotonic() + _PAUSES_ALLOWED_S


def never_pause() -> None:
    """For a process that has promised to leave every job alone, such as a monitor."""
    global _never_pauses
    _never_pauses = True


def forbid_pauses(pid: int) -> None:
    _may_pause_until.pop(pid, None)


def read(pid: int) -> list[Sample]:
    """Every thread. A frame's `file` is its shared library."""
    samples = []
    for tid, raw in read_raw(pid, Request()):
        frames = [Frame(file=f.module, function=f.function[:MAX_SYMBOL]) for f in raw]
        name = process.thread_name(pid, tid)
        samples.append(Sample(tid, name=name, frames=frames[-_MAX_FRAMES:]))
    return samples


def read_raw(pid: int, request: Request) -> list[tuple[int, list[RawFrame]]]:
    """Each sample's thread id and frames, outermost first.

    A thread that cannot be read has no frames, unless it is the first, which is an error.
    """
    if shortage := headroom.shortage(_TASKS_TO_SPARE):
        raise Unreadable(shortage, "Raise that limit.")
    may_pause = not _never_pauses and time.monotonic() < _may_pause_until.get(pid, 0.0)
    samples, pauses = json.loads(_run_reader(pid, request._replace(may_pause=may_pause)))
    if pauses:
        _log.info("paused threads of pid %d, %d times", pid, pauses)
    first = (request.tids or request.addresses or [pid])[0]
    if not (request.as_it_runs or any(frames for tid, frames in samples if tid == first)):
        raise unread_thread()
    return [(tid, [RawFrame(*frame) for frame in frames]) for tid, frames in samples]


def unread_thread() -> Unreadable:
    return Unreadable(
        "a thread gave no sample, and a pause might have cut its system call short",
        f"Try again, or use sudo if it is busy in the kernel. {_ALLOW_SAMPLING}",
    )


def _run_reader(pid: int, request: Request) -> str:
    by_hand = f"Run `gdb -p {pid} -batch -ex 'thread apply all bt'` on that host."
    try:
        done = subprocess.run(
            [sys.executable, "-m", READER, str(pid), json.dumps(request)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_TIMEOUT_S,
            cwd="/",
            env={**os.environ, "DEBUGINFOD_URLS": ""},  # or libdw downloads debug files
        )
    except subprocess.TimeoutExpired:
        raise Unreadable("the reader did not finish in time", by_hand) from None
    if done.returncode == EXIT_DENIED:
        raise denied(pid)
    if done.returncode == EXIT_NEEDS_A_PAUSE:
        raise Unreadable(
            NEEDS_A_PAUSE, f"Use `hvd-debug snapshot`, which may pause it. {_ALLOW_SAMPLING}"
        )
    if done.returncode == EXIT_TRACED:
        raise Unreadable("another reader or a debugger is attached", "Try again after it.")
    if done.returncode == -signal.SIGKILL:
        raise Unreadable(f"it would pause the rank for over {PAUSE_LIMIT_S} s", by_hand)
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2][:200]
        raise Unreadable(f"libdw failed ({reason or done.returncode})", by_hand)
    return done.stdout
