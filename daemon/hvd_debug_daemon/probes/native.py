"""Reads native stacks, through `native_reader`. That may pause each thread for a moment."""

from __future__ import annotations

import json
import logging
import os
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass

from hvd_debug_proto.parts import add_stack
from hvd_debug_proto.report_pb2 import Frame, NativeThread, Parts

from ..inrank import headroom
from . import process
from .errors import Unreadable, denied
from .native_protocol import EXIT_DENIED, EXIT_TRACED, PAUSE_LIMIT_S, READER, RawFrame, Request

TIMEOUT_S = 8.0
_MAX_FRAMES = 64
MAX_SYMBOL = 160
_TASKS_TO_SPARE = 16
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sample:
    tid: int
    name: str
    frames: list[Frame]

    def message(self, parts: Parts) -> NativeThread:
        return NativeThread(tid=self.tid, name=self.name, stack=add_stack(parts, self.frames))


def read(pid: int) -> list[Sample]:
    """Every thread. A frame's `file` is its shared library."""
    samples = []
    for tid, raw in read_raw(pid, Request()):
        frames = [Frame(file=f.module, function=f.function[:MAX_SYMBOL]) for f in raw]
        with suppress(OSError):  # it has ended
            name = process.status(pid, f"task/{tid}/status")["Name"]
            samples.append(Sample(tid, name, frames[-_MAX_FRAMES:]))
    return samples


def read_raw(pid: int, request: Request) -> list[tuple[int, list[RawFrame]]]:
    """Each sample's thread id and frames, outermost first."""
    if shortage := headroom.shortage(_TASKS_TO_SPARE):
        raise Unreadable(shortage, "Raise that limit.")
    samples = json.loads(_run_reader(pid, request))
    _log.debug("paused pid %d for %.6f s at most", pid, sum(paused_s for _, paused_s, _ in samples))
    return [(tid, [RawFrame(*frame) for frame in frames]) for tid, _, frames in samples]


def _run_reader(pid: int, request: Request) -> str:
    by_hand = f"Run `gdb -p {pid} -batch -ex 'thread apply all bt'` on that host."
    try:
        done = subprocess.run(
            [sys.executable, "-m", READER, str(pid), json.dumps(request)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=TIMEOUT_S,
            cwd="/",
            env={**os.environ, "DEBUGINFOD_URLS": ""},  # or libdw downloads debug files
        )
    except subprocess.TimeoutExpired:
        raise Unreadable("the reader did not finish in time", by_hand) from None
    if done.returncode == EXIT_DENIED:
        raise denied(pid)
    if done.returncode == EXIT_TRACED:
        raise Unreadable("another reader or a debugger is attached", "Try again after it.")
    if done.returncode == -signal.SIGKILL:
        raise Unreadable(f"it would pause the rank for over {PAUSE_LIMIT_S} s", by_hand)
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2][:200]
        raise Unreadable(f"libdw failed ({reason or done.returncode})", by_hand)
    return done.stdout
