"""Finds the process that trains, among the wrappers and workers of a rank."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from .. import frameworks
from ..inrank import launchers, procfs
from ..probes import process
from ..probes.cpython import INTERPRETER
from ..probes.memory import mapped_files

_NOT_PYTHON, _PYTHON, _COMMUNICATES = range(3)


class Candidate(NamedTuple):
    fitness: tuple[int, int]  # one of the three kinds above, and its number of frameworks
    pid: int
    started: int


def is_python(pid: int) -> bool:
    try:
        program = os.readlink(f"/proc/{pid}/exe").removesuffix(" (deleted)")
    except PermissionError:
        program = "/" + process.status(pid)["Name"]
    return bool(INTERPRETER.search(program))


def descendants(pid: int, skip: Callable[[int], bool] = lambda _: False) -> list[int]:
    """The process's descendants, oldest first, less the subtrees whose top `skip` accepts."""
    started: dict[int, int] = {}
    parents = [pid]
    while parents:
        for child in process.children(parents.pop()):
            with suppress(OSError):  # it has ended
                if child not in started and not skip(child):
                    started[child] = procfs.stat(child).started
                    parents.append(child)
    return sorted(started, key=lambda child: (started[child], child))


def choose(pids: list[int]) -> Candidate | None:
    """Picks the process that has loaded the most frameworks, from `pids` in order of age.

    A forked worker has loaded as many as its parent, so the older one wins a tie.
    """
    candidates = []
    for pid in pids:
        with suppress(OSError):
            stat = procfs.stat(pid)
            if stat.state != "Z" and not launchers.is_launcher(pid):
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
