"""Finds the process that trains, among the wrappers and workers of a rank."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import NamedTuple

import psutil

from . import frameworks
from .inside import identity
from .probes import process
from .probes.interpreter import INTERPRETER
from .probes.memory import mapped_files

_NOT_PYTHON, _PYTHON, _COMMUNICATES = range(3)


class Candidate(NamedTuple):
    fitness: tuple[int, int]
    pid: int
    started: int


def is_python(pid: int) -> bool:
    try:
        program = os.readlink(f"/proc/{pid}/exe").removesuffix(" (deleted)")
    except PermissionError:
        program = "/" + process.status(pid)["Name"]
    return bool(INTERPRETER.search(program))


def descendants(pid: int) -> list[int]:
    """Oldest first."""
    try:
        children = psutil.Process(pid).children(recursive=True)
        return [child.pid for child in sorted(children, key=psutil.Process.create_time)]
    except psutil.Error:
        return []


def choose(pids: list[int]) -> Candidate | None:
    """Of a rank's processes, oldest first, the one that has loaded the most frameworks.

    A forked worker has loaded as many as its parent, and loses by being younger.
    """
    candidates = []
    for pid in pids:
        with suppress(OSError):
            stat = identity.stat(pid)
            if stat.state != "Z" and not identity.is_launcher(pid):
                candidates.append(Candidate(_fitness(pid), pid, stat.started))
    return max(candidates, key=lambda candidate: candidate.fitness, default=None)


def communicates(candidate: Candidate) -> bool:
    return candidate.fitness[0] == _COMMUNICATES


def runs_python(candidate: Candidate) -> bool:
    return candidate.fitness[0] >= _PYTHON


def _fitness(pid: int) -> tuple[int, int]:
    try:
        files = mapped_files(pid)
    except PermissionError:
        files = {}
    loaded = frameworks.loaded(files)
    if count := len(frameworks.in_use(pid, loaded)):
        return _COMMUNICATES, count
    return (_PYTHON if is_python(pid) else _NOT_PYTHON), len(loaded)
