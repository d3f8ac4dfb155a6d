"""Reads Python stacks with py-spy, always `--nonblocking` so that the process is never paused."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import threading
from collections import Counter
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from ..inrank import HIDDEN_FILE, headroom
from .errors import Unreadable, denied

_TIMEOUT_S = 8
_ATTEMPTS = 3
_FREE_TASKS = 16  # py-spy takes up to 4, and several may run at once
_SYSCONFIG = threading.Lock()  # before Python 3.12 its first use is not safe among threads


class RawFrame(NamedTuple):
    file: str
    line: int
    function: str


RawStack = tuple[RawFrame, ...]  # outermost first


class RawThread(NamedTuple):
    pthread: int
    tid: int | None  # py-spy gives none up to Python 3.10
    name: str
    holds_gil: bool
    stack: RawStack


def dump(pid: int) -> list[RawThread]:
    for _ in range(_ATTEMPTS - 1):
        try:
            return _dump(pid)
        except _Failed:  # a running interpreter can change under the read
            continue
    return _dump(pid)


def record(pid: int, rate_hz: int = 50) -> dict[int, Counter[RawStack]]:
    """The stacks of each thread over one second, by its tid or, lacking that, its pthread."""
    options = ["--idle", "--duration=1", f"--rate={rate_hz}", "--format=speedscope"]
    # A pipe needs no writable folder. Its messages go to stdout, so the profile takes stderr.
    output = _run("record", pid, *options, "--output=/dev/fd/2").stderr
    profile, _ = json.JSONDecoder().raw_decode(output, output.index('{"'))
    frames = [RawFrame(f["file"], f["line"], f["name"]) for f in profile["shared"]["frames"]]
    threads = {}
    for thread in profile["profiles"]:
        if number := re.search(r"Thread (\w+)", thread["name"]):
            stacks = (_visible(frames[i] for i in sample) for sample in thread["samples"])
            threads[int(number[1], 0)] = Counter(stacks)
    return threads


@cache
def executable() -> str:
    """The py-spy that was installed with us, which need not be on PATH."""
    with _SYSCONFIG:
        ours, users = sysconfig.get_path("scripts"), sysconfig.get_path("scripts", "posix_user")
    folders = [ours, os.path.dirname(sys.argv[0]), users, os.environ.get("PATH", "")]
    found = os.environ.get("HVD_DEBUG_PY_SPY") or shutil.which(
        "py-spy", path=os.pathsep.join(filter(os.path.isabs, folders))
    )
    if not found:
        raise Unreadable("py-spy is not installed", "Run `pip install py-spy`.")
    return found


class _Failed(Unreadable):
    """py-spy ran and failed. Another attempt may succeed."""


def _dump(pid: int) -> list[RawThread]:
    return [
        RawThread(
            thread["thread_id"],
            thread["os_thread_id"],
            thread["thread_name"] or "",
            thread["owns_gil"],
            _visible(RawFrame(f["filename"], f["line"], f["name"]) for f in thread["frames"][::-1]),
        )
        for thread in json.loads(_run("dump", pid, "--json").stdout)
    ]


def _visible(frames: Iterable[RawFrame]) -> RawStack:
    """Leaves out the frames of our own recorder."""
    return tuple(frame for frame in frames if not frame.file.startswith(HIDDEN_FILE))


def _run(verb: str, pid: int, *options: str) -> subprocess.CompletedProcess[str]:
    if shortage := headroom.shortage(_FREE_TASKS):
        raise Unreadable(f"py-spy was not started, as {shortage}", "Raise that limit.")
    remedy = "Run `hvd-debug doctor` on that host."
    try:
        done = subprocess.run(
            [executable(), verb, f"--pid={pid}", "--nonblocking", "--full-filenames", *options],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_TIMEOUT_S,
            # Linux shares the CPU out by session, and waiting ranks often spin on every core.
            start_new_session=True,
            env={**os.environ, "RUST_BACKTRACE": "0"},
        )
    except subprocess.TimeoutExpired:
        raise Unreadable(f"py-spy gave no answer in {_TIMEOUT_S} s", remedy) from None
    except OSError as error:
        raise Unreadable(f"py-spy cannot be started ({error.strerror})", remedy) from None
    if done.returncode == 0:
        return done
    if "permission denied" in done.stderr.lower():
        raise denied(pid)
    reason = done.stderr.strip().partition("\n")[0].removeprefix("Error: ")[:200]
    raise _Failed(f"py-spy failed ({reason or f'status {done.returncode}'})", remedy)
