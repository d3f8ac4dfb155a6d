"""A rank's environment, split into what ranks should share and what launchers set for each."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress

from ..inrank import procfs
from ..inrank.launchers import LAUNCHERS, RANK_VARIABLES
from . import elf
from .memory import Invalid, Memory, mapped_files

_LIBC = re.compile(r"/libc(-[\d.]+)?\.so[.\d]*$")
_MAX_VARIABLES = 1 << 14
_MAX_VARIABLE = 1 << 20
_OF_THE_SESSION = r"(SSH|XDG|DBUS|HVD_DEBUG)_\w+|HOSTNAME|SHLVL|OLDPWD|_|TF_CONFIG"
_PER_RANK = re.compile("|".join([_OF_THE_SESSION, *(row.per_rank for row in LAUNCHERS)]))


def read(pid: int) -> tuple[dict[str, str], dict[str, str]]:
    """Returns the common variables and the launcher's."""
    common: dict[str, str] = {}
    launcher: dict[str, str] = {}
    for name, value in _comparable(pid).items():
        (launcher if _PER_RANK.fullmatch(name) else common)[name] = value
    return common, launcher


def _comparable(pid: int) -> dict[str, str]:
    """The variables that the process was started with, unless it became a rank only later.

    Lightning's rank 0 starts the others with the variables that it has set meanwhile, and Ray
    overwrites the original ones. Such ranks can be compared only by the variables they have now.
    """
    started_with = procfs.environment(pid)
    if not started_with.keys().isdisjoint(RANK_VARIABLES):
        return started_with
    now = as_it_is_now(pid, mapped_files(pid))
    return started_with if now.keys().isdisjoint((*RANK_VARIABLES, "LOCAL_RANK")) else now


def as_it_is_now(pid: int, files: Mapping[str, int]) -> dict[str, str]:
    """/proc shows only the variables at the start, which stand in if the memory cannot be read.

    For a new name `setenv`, which is what `os.environ[...] = ...` calls, copies the array of
    variables to the heap, and glibc keeps a pointer to the copy among its globals. The copy is
    known by its entries, which all read NAME=VALUE. `files` are the process's mapped files.
    """
    fields = procfs.stat_fields(pid)
    stack_top, block_end = int(fields[28]), int(fields[51])
    with suppress(Invalid, PermissionError), Memory(pid) as memory:
        copies = []
        for pointer in _globals_of_libc(memory, files):
            if not stack_top <= pointer < block_end:  # the original array is there
                with suppress(Invalid):
                    copies.append(dict(_variables(memory, pointer)))
        # malloc's bins point at the copies that setenv has freed, which read as empty or cut short.
        if len(longest := max(copies, key=len, default={})) > 1:
            return longest
        # A new value for an old name goes into the original array, behind argc and argv.
        return dict(_variables(memory, stack_top + 8 * (memory.word(stack_top) + 2)))
    return procfs.environment(pid)


def _globals_of_libc(memory: Memory, files: Mapping[str, int]) -> set[int]:
    start = next((at for path, at in files.items() if _LIBC.search(path)), None)
    if start is None:
        return set()
    return set(memoryview(elf.global_variables(memory, elf.image(memory, start))).cast("Q"))


def _variables(memory: Memory, array: int) -> Iterator[tuple[str, str]]:
    for index in range(_MAX_VARIABLES):
        entry = memory.word(array + 8 * index)
        if not entry:
            return
        name, equals, value = memory.c_string(entry, _MAX_VARIABLE).partition("=")
        if not equals:
            break
        yield name, value
    raise Invalid
