"""Reads what the recorder wrote inside a rank (see inrank/recorder/layout.py).

The rank goes on writing while we read, and anything may have overwritten the file, so every
number is checked before it is used. A file that makes no sense raises ValueError.
"""

from __future__ import annotations

import ast
import math
import os
import re
import stat
import struct
import time
from pathlib import Path
from typing import NamedTuple

from hvd_debug_proto.native_calls import MPI_LIBRARY
from hvd_debug_proto.report_pb2 import Ending, Gap, Parts, Recording

from ..inrank import procfs, variables
from ..inrank.recorder import files, layout
from ..pmpi import LIBRARY_NAME
from . import call_sites, threads
from .errors import Unreadable
from .memory import mapped_files
from .ring_decoder import CALLS_END, WAITING, RingDecoder, age, frame, text, word

MAX_ENDING_BYTES = 1 << 20
_HEADER_BYTES = layout.HEADER_WORDS * layout.WORD
# What parsing, unpacking and protobuf raise on a damaged file, besides ValueError.
_DAMAGE = (TypeError, LookupError, OverflowError, AttributeError, SyntaxError, struct.error)
_TOO_DEEP = (RecursionError, MemoryError)  # for the parser
_ADDRESS = re.compile(rb'^\["mpi", "\w+", \d, (\d{1,19})\]$', re.M)  # in the note of a call
_NAME_THE_COMPILER = "Set MPICC to the mpicc of the job's MPI, which needs a C compiler."
POLLING_S = 10.0  # a request that has not been tested for this long is no longer polled


class Recorded(NamedTuple):
    recording: Recording
    ending: Ending | None

    @property
    def gaps(self) -> list[Gap]:
        """What the recorder's limits have cut off from the rank's waits."""
        waited = [call for call in self.recording.open if call.blocking]
        omitted = sum(call.omitted for call in waited if not call.group)
        remedy = "Ranks other than those named may be holding it up too."
        if omitted:
            why = f"it waits on {omitted} more requests than the recorder has room to describe"
        elif len(waited) > 1 and not self.recording.counts_messages:
            why = f"the recorder counts messages for {layout.COUNTERS} peers and directions at most"
            why += ", and none after an Isendrecv or a send that raised"
        else:
            return []
        return [Gap(what="requests", why=why, remedy=remedy)]


class Pulse(NamedTuple):
    completed_at: float | None  # the last operation, on time.monotonic(); polls do not count
    waiting_s: float  # the age of the oldest call that a thread waits on or polls, or 0


def ring_paths(folder: Path, pid: int) -> list[Path]:
    """The rings of Python's recorder and of `--record-mpi`. Either may be missing.

    The second is left out if it never began to record, as Python's then has mpi4py's calls.
    """
    own, mpi = (folder / f"{kind}-{pid}" for kind in (files.RING, files.MPI_RING))
    return [own] if _never_began(read_file(mpi, _HEADER_BYTES)) else [own, mpi]


def _never_began(data: bytes | None) -> bool:
    if data is None or len(data) < _HEADER_BYTES:
        return False
    return bool(word(data, layout.OFF_AT) and not word(data, layout.STARTED_AT))


def pulse(folder: Path, pid: int) -> Pulse | None:
    """Whether the rank completes operations or waits, at a fraction of the cost of `read`."""
    pulses = []
    for path in ring_paths(folder, pid):
        if (data := read_file(path, CALLS_END)) is not None:
            _check(data, CALLS_END)
            pulses.append(_pulse(data))
    if not pulses:
        return None
    completed_at = max(one.completed_at or 0.0 for one in pulses)
    return Pulse(completed_at or None, max(one.waiting_s for one in pulses))


def read(folder: Path, pid: int, parts: Parts) -> Recorded | None:
    """None if the process has recorded nothing. The groups' members are added to `parts`."""
    try:
        return _read(folder, pid, parts)
    except (*_DAMAGE, *_TOO_DEEP) as problem:
        raise ValueError(f"the recording is damaged: {problem!r}") from problem


def _read(folder: Path, pid: int, parts: Parts) -> Recorded | None:
    ending, recordings = _read_ending(folder / f"{files.ENDING}-{pid}"), []
    for path in ring_paths(folder, pid):
        earlier, data = read_file(path, CALLS_END), read_file(path, layout.MAX_FILE_BYTES)
        if earlier is None or data is None:
            continue
        try:
            _check(data, layout.MAPPED_BYTES)
        except ValueError:
            if ending is None:
                raise
            return Recorded(Recording(), ending)
        decoder = RingDecoder(data, call_sites.known(pid))
        recordings.append(decoder.recording(earlier, parts))
        ending = ending or decoder.ending()
    if recordings or ending:
        return Recorded(_merged(recordings), ending)
    if (folder / f"{files.NO_ROOM}-{pid}").exists():
        raise ValueError(f"there was no room for its recording in {folder}")
    return None


def _merged(recordings: list[Recording]) -> Recording:
    merged = Recording()
    for one in recordings:
        merged.MergeFrom(one)
    merged.counts_messages = bool(recordings) and all(one.counts_messages for one in recordings)
    for calls in (merged.open, merged.recent):
        calls.sort(key=lambda call: -call.age_s)
    return merged


def check_mpi(folder: Path | None, pid: int) -> None:
    """Under `run --record-mpi`, finds the lines of the rank's calls, or says why it has none."""
    data = folder and read_file(folder / f"{files.MPI_RING}-{pid}", layout.MAX_FILE_BYTES)
    if data and len(data) >= layout.MAPPED_BYTES:
        if _never_began(data):
            why = _why_off(data)
            raise Unreadable(why, _NAME_THE_COMPILER if "mpicc" in why else "")
        call_sites.look_up(pid, map(int, _ADDRESS.findall(data[layout.MAPPED_BYTES :])))
        return
    environment = procfs.environment(pid)
    if variables.RECORD_MPI not in environment:
        return
    if why := environment.get(variables.NOT_RECORDED, ""):
        raise Unreadable(why, _NAME_THE_COMPILER)
    loaded = mapped_files(pid)
    if not any(LIBRARY_NAME in path for path in loaded):
        raise Unreadable(
            "the rank has not loaded the recorder",
            "Its host must see ~/.cache/hvd-debug, and LD_PRELOAD must reach the rank.",
        )
    if not any(map(MPI_LIBRARY.search, loaded)):
        raise Unreadable("the rank has loaded no shared MPI library", "Do not link MPI statically.")
    raise Unreadable(
        "the rank has not called MPI_Init, or could not start hvd-debug's Python then",
        "hvd-debug must be at the same path on every host.",
    )


def add_source(recorded: Recorded, pid: int) -> None:
    """Quote the user's code, as the process `pid` sees it."""
    add_source_lines(pid, recorded.recording)
    threads.add_source(pid, list(recorded.ending.frames if recorded.ending else ()))


def add_source_lines(pid: int, calls: Recording) -> None:
    """Gives each call's site its source line, without the lines around it, as calls are many."""
    sites = [call.site for call in (*calls.open, *calls.recent)]
    threads.add_source(pid, sites)
    for site in sites:
        if site.context:
            index = site.line - site.context_start
            site.context_start, site.context[:] = site.line, site.context[index : index + 1]


def read_file(path: Path, limit: int) -> bytes | None:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except FileNotFoundError:
        return None
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise ValueError(f"{path} is not a plain file")
        # Room for a note that is appended meanwhile, since a call may already refer to it.
        return os.read(descriptor, min(limit, status.st_size + 65536))
    finally:
        os.close(descriptor)


def _check(data: bytes, size: int) -> None:
    if len(data) < size or word(data, layout.MAGIC_AT) != layout.MAGIC:
        raise ValueError("the recording is cut short, or of another version")
    if word(data, layout.OFF_AT):
        raise ValueError(_why_off(data))


def _why_off(data: bytes) -> str:
    off = word(data, layout.OFF_AT)
    reason = data[off : off + 400].partition(b"\n")[0] if off > 0 else b""
    return f"the recorder switched itself off: {reason.decode(errors='replace')}"


def _pulse(data: bytes) -> Pulse:
    calls = memoryview(data)[layout.CALLS_AT * layout.WORD : CALLS_END]
    times, words, step = calls.cast("d"), calls.cast("q"), layout.CALL_WORDS
    moments = (times[at::step].tolist() for at in (layout.BEGAN, layout.ENDED, layout.POLLED))
    now = time.monotonic()
    last_end, last_state, first_wait, first_poll = 0.0, layout.WAITED_ON, now, now
    for state, began, ended, polled in zip(words[layout.STATE :: step].tolist(), *moments):
        if ended:
            if ended > last_end and state != layout.FAILED:
                last_end, last_state = ended, state
        elif 0 < began < first_wait and state in WAITING:
            first_wait = began
        elif 0 < began < first_poll and state == layout.POSTED and now - polled < POLLING_S:
            first_poll = began
    # Count a poll only from the thread's last operation: it may test a stop flag between steps.
    has_threads = any(words[layout.THREAD :: step])
    first_wait = min(first_wait, first_poll if has_threads else max(first_poll, last_end))
    if last_state == layout.ON_DEVICE:  # only its peers' counts can tell whether it has finished
        first_wait = min(first_wait, last_end)
    if not math.isfinite(last_end):
        raise ValueError("the recording holds an impossible time")
    return Pulse(min(last_end, now) or None, now - first_wait)


def _read_ending(path: Path) -> Ending | None:
    data = read_file(path, MAX_ENDING_BYTES)
    if data is None:
        return None
    written = ast.literal_eval(data.decode())
    return Ending(
        age_s=age(time.monotonic(), written["at"]),
        exit_code=written.get("exit_code"),
        exception=text(written.get("exception", "")),
        message=text(written.get("message", "")),
        frames=[frame(one) for one in written["frames"][-200:]],
        orderly=written["orderly"],
    )
