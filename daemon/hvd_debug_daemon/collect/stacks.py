"""Reads a rank's stacks: Python's where they can be had, and native ones otherwise."""

from __future__ import annotations

from collections.abc import Mapping

from ..probes import compiled, threads
from ..probes.cpython import INTERPRETER, interpreter_files
from ..probes.errors import Unreadable
from .rank_process import is_python


def read(pid: int, files: Mapping[str, int]) -> list[threads.Sample]:
    """The main thread first. Raises `Unreadable` if the rank is Python's and shows no stack.

    A compiled program may link libpython, as LAMMPS does, and run no Python code.
    """
    if files and not interpreter_files(files):
        return compiled.read_threads(pid)
    try:
        if samples := threads.from_python(pid, files):
            return samples
        raise Unreadable("its interpreter runs no Python code", "It is starting or exiting.")
    except Unreadable:
        if not files or is_python(pid):
            raise
        samples = compiled.read_threads(pid)
        if any(INTERPRETER.search(frame.file) for frame in samples[0].frames):
            raise
        return samples
