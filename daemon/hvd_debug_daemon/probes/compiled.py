"""Reads the threads of a compiled program, and the MPI calls that compiled code makes for Python.

A stack ends at its outermost MPI call. What MPI does below that differs from moment to moment, and
is not the user's concern.
"""

from __future__ import annotations

import os
import re
import zlib
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from hvd_debug_proto.frames import below_own_code, innermost_own
from hvd_debug_proto.native_calls import MPI_LIBRARY as MPI_LIBRARY
from hvd_debug_proto.native_calls import native_call
from hvd_debug_proto.report_pb2 import Frame
from hvd_debug_proto.threads import awaits_a_thread

from . import elf, native, process, python_code, threads
from .cpython import INTERPRETER
from .memory import Invalid, Memory
from .native_capture import current_call
from .native_protocol import SAMPLE_PERIOD_S, RawFrame, Request

_SYSTEM_SOURCE = ("/usr/include/", "/usr/lib", "/usr/src/debug/")
_STARTS_THE_THREAD = re.compile(r"/(libc|libpthread|libstdc\+\+|ld-musl)[-.][^/]*$")
_RUNTIME = re.compile(rf"{_STARTS_THE_THREAD.pattern}|/lib(gfortran|[gi]?omp\d*|python3)[-.]")
_DEEP_IN_A_LIBRARY = 3  # frames
_MAX_THREADS = 16
_WATCHED_SAMPLES = 32


class Stack(NamedTuple):
    frames: list[Frame]  # down to the outermost MPI call
    callers: int  # a checksum of the variables of that call's callers


def read_threads(pid: int) -> list[threads.Sample]:
    """The main thread, and the others that are in the user's code, work for it, or are unread."""
    program = process.link(pid, "exe")
    samples: list[threads.Sample] = []
    for tid, raw in native.read_raw(pid, Request(_first_threads(pid), with_source=True)):
        sample = threads.from_kernel(pid, tid)
        sample.frames, sample.callers = _stack(pid, program, raw)
        _name_a_join(pid, sample)
        is_users = tid == pid or any(frame.own for frame in sample.frames)
        if is_users or not raw or _works_for(samples[0], sample):
            samples.append(sample)
    return samples


def digest(pid: int, files: Mapping[str, int]) -> int | None:
    """A checksum of the program's global variables, where Fortran keeps many a loop's counter.

    Open MPI's handles, such as MPI_COMM_WORLD, lie among them. They are left out, since even a
    probe that finds nothing changes their reference counts.
    """
    with suppress(Invalid, KeyError), Memory(pid) as memory:
        program = elf.image(memory, files[process.link(pid, "exe")])
        variables = bytearray(elf.global_variables(memory, program))
        with suppress(Invalid):  # a static program
            for address, size in sorted(elf.copied_variables(memory, program, b"ompi_"))[::-1]:
                start = address - (program.data & ~7)
                del variables[max(start, 0) : max(start + size, 0)]
        return zlib.crc32(variables)
    return None


def add_mpi_call(pid: int, thread: threads.Sample) -> None:
    """Extends a Python thread's stack by the native frames that lead to an MPI call, if any."""
    for _, raw in native.read_raw(pid, Request((thread.tid,))):
        frames, callers = _below_python(pid, raw)
        if frames and _is_in_mpi(frames[-1]):
            thread.frames += frames
            thread.callers = callers


def watch(pid: int, thread: threads.Sample) -> list[Stack]:
    """Samples a thread as it runs, for a second at most. Of Python's, gives the native part."""
    program = process.link(pid, "exe")
    request = Request((thread.tid,), not thread.pthread, _WATCHED_SAMPLES, as_it_runs=True)
    return [
        _below_python(pid, raw) if thread.pthread else _stack(pid, program, raw)
        for _, raw in native.read_raw(pid, request)
    ]


def record(pid: int, tids: list[int]) -> dict[int, Counter[python_code.RawStack]]:
    """Samples the threads for one second. Keeps only the user's frames."""
    program = process.link(pid, "exe")
    stacks: dict[int, Counter[python_code.RawStack]] = {tid: Counter() for tid in tids}
    for tid, raw in native.read_raw(pid, Request(tuple(tids), True, round(1 / SAMPLE_PERIOD_S))):
        if not raw:
            continue
        own = (frame for frame in _stack(pid, program, raw).frames if frame.own)
        stacks[tid][tuple(python_code.RawFrame(f.file, f.line, f.function) for f in own)] += 1
    return stacks


def callers_at(pid: int, return_addresses: list[int]) -> dict[int, Frame]:
    """The frame that made each call: the user's innermost, if some functions were inlined."""
    program, found = process.link(pid, "exe"), {}
    for address, raw in native.read_raw(pid, Request(with_source=True, addresses=return_addresses)):
        frames = _stack(pid, program, raw).frames
        found[address] = innermost_own(frames) or frames[-1]
    return found


def _first_threads(pid: int) -> tuple[int, ...]:
    """Of many threads, most are a pool's idle ones, which sleep in a futex."""
    others = sorted(process.thread_list(pid) - {pid})
    if len(others) >= _MAX_THREADS:
        others.sort(key=lambda tid: threads.from_kernel(pid, tid).call_name == "futex")
    return (pid, *sorted(others[: _MAX_THREADS - 1]))


def _name_a_join(pid: int, thread: threads.Sample) -> None:
    """pthread_join jumps to a nameless function, which waits on a futex that holds a thread id."""
    if thread.call_name == "futex" and (frames := below_own_code(thread.frames)):
        with suppress(OSError, IndexError):
            if int(current_call(pid, thread.tid)[3], 16) in process.thread_list(pid):
                frames[-1].function = "pthread_join"


def _works_for(main: threads.Sample, thread: threads.Sample) -> bool:
    """Whether a library's thread computes while the main one waits for a thread."""
    is_running = thread.usage is not None and thread.usage.state == "R"
    is_idle = awaits_a_thread(thread.frames) or native_call(thread.frames)
    return is_running and not is_idle and awaits_a_thread(main.frames)


def _below_python(pid: int, raw: list[RawFrame]) -> Stack:
    python = [i for i, frame in enumerate(raw) if INTERPRETER.search(frame.module)]
    stack = _stack(pid, "", raw[python[-1] + 1 if python else 0 :])
    # The first named frame of each library says enough, as in H5Fcreate.
    entries = {frame.file: frame for frame in reversed(stack.frames[:-1]) if frame.function}
    return stack._replace(frames=[*reversed(entries.values()), *stack.frames[-1:]])


def _stack(pid: int, program: str, raw: list[RawFrame]) -> Stack:
    starters = [i for i, frame in enumerate(raw[:3]) if _STARTS_THE_THREAD.search(frame.module)]
    is_whole = len(starters) >= 2 and starters[-1] + 1 < len(raw)
    frames: list[Frame] = []
    checksum = 0
    raw = raw[starters[-1] + 1 :] if is_whole else raw
    without_source = (program, _programs_library(program, raw))
    for index, one in enumerate(raw):
        frame = _library_frame(one)
        if _is_users_source(pid, program, one):
            frame.file, frame.line, frame.own = os.path.normpath(one.file), one.line, True
        elif _is_in_mpi(frame):
            # Open MPI's Fortran binding goes by another name, and calls the C function.
            call = native_call([_library_frame(inner) for inner in raw[index:]])
            frame.function = call.name if call and frame.function else frame.function
            return Stack([*frames, frame], checksum)
        elif one.module in without_source and not one.line:  # built without -g
            frame.function = " at ".join(filter(None, [frame.function, f"{one.offset:#x}"]))
            frame.own = True
        frames.append(frame)
        checksum = zlib.crc32(b"%d %d" % (one.offset, one.checksum), checksum)
    return Stack(frames, checksum)


def _programs_library(program: str, raw: list[RawFrame]) -> str:
    """The library that stands for the user's code if a `main` without -g hands over to it."""
    if len(raw) <= _DEEP_IN_A_LIBRARY or raw[0].module != program or raw[0].line:
        return program
    library, *others = {frame.module for frame in raw[1 : 1 + _DEEP_IN_A_LIBRARY]}
    is_runtime = _RUNTIME.search(library) or MPI_LIBRARY.search(library)
    return program if others or is_runtime or _is_in_mpi(_library_frame(raw[1])) else library


def _library_frame(raw: RawFrame) -> Frame:
    return Frame(file=raw.module, function=raw.function[: native.MAX_SYMBOL])


def _is_in_mpi(frame: Frame) -> bool:
    """Whether the frame is MPI's: by its library or, if MPI is linked statically, by its name."""
    call = native_call([frame])
    return bool(MPI_LIBRARY.search(frame.file)) or (call is not None and call.library == "MPI")


def _is_users_source(pid: int, program: str, frame: RawFrame) -> bool:
    """The source of a program may be gone, but a library's is the user's only if it is there."""
    if not frame.line or frame.file.startswith(_SYSTEM_SOURCE) or "/include/c++/" in frame.file:
        return False
    if MPI_LIBRARY.search(frame.module) or frame.function.startswith(("PMPI_", "pmpi_")):
        return False
    return frame.module == program or os.path.isfile(f"/proc/{pid}/root{frame.file}")
