"""Native stacks of every thread, including those with no Python frame. This pauses the process."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass

from hvd_debug_proto.parts import add_stack
from hvd_debug_proto.report_pb2 import Frame, NativeThread, Parts

from . import process
from .errors import Unreadable, denied
from .native_protocol import EXIT_DENIED, EXIT_TRACED, PAUSE_LIMIT_S, READER

TIMEOUT_S = 8.0
_MAX_FRAMES = 64
_MAX_SYMBOL = 160


@dataclass(frozen=True)
class Sample:
    tid: int
    name: str
    frames: list[Frame]

    def message(self, parts: Parts) -> NativeThread:
        return NativeThread(tid=self.tid, name=self.name, stack=add_stack(parts, self.frames))


def read(pid: int) -> list[Sample]:
    threads = {}
    for tid in os.listdir(f"/proc/{pid}/task"):
        with suppress(OSError):
            threads[tid] = process.status(pid, f"task/{tid}/status")
    if any(thread["State"][0] == "D" for thread in threads.values()):
        raise Unreadable(
            "a thread is in uninterruptible sleep, and cannot be paused",
            f"As root, read /proc/{pid}/task/*/stack on that host.",
        )
    return [
        Sample(int(tid), threads.get(tid, {}).get("Name", ""), _frames(frames))
        for tid, frames in json.loads(_run_reader(pid)).items()
    ]


def _frames(frames: list[list[str]]) -> list[Frame]:
    called = [(library, symbol) for library, symbol in frames if not symbol.endswith("(inlined)")]
    return [
        Frame(file=library, function=symbol[:_MAX_SYMBOL])
        for library, symbol in called[-_MAX_FRAMES:]
    ]


def _run_reader(pid: int) -> str:
    by_hand = f"Run `gdb -p {pid} -batch -ex 'thread apply all bt'` on that host."
    try:
        done = subprocess.run(
            [sys.executable, "-m", READER, str(pid)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=TIMEOUT_S,
            cwd="/",
            env={**os.environ, "DEBUGINFOD_URLS": ""},  # no download while the rank is paused
        )
    except subprocess.TimeoutExpired:
        raise Unreadable("the reader did not start in time", by_hand) from None
    if done.returncode == EXIT_DENIED:
        raise denied(pid)
    if done.returncode == EXIT_TRACED:
        raise Unreadable("another reader or a debugger is attached", "Try again after it.")
    if done.returncode == -signal.SIGKILL:
        raise Unreadable(f"it would pause the rank for over {PAUSE_LIMIT_S} s", by_hand)
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2][:200]
        raise Unreadable(f"pystack failed ({reason or done.returncode})", by_hand)
    return done.stdout
