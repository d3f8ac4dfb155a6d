"""Which frames are the user's own code, and their source lines."""

from __future__ import annotations

import os
import re
import stat
import zlib
from collections.abc import Iterable, Sequence

from hvd_debug_proto.report_pb2 import Frame

from .pyspy import RawFrame

_INSTALLED = re.compile(r"/(?:site|dist)-packages/([^/]+)")
_PYTHONS_OWN = re.compile(r"^<|/lib(?:64)?/python\d\.\d+t?/|/__autograph_generated_file")
_ENTRY_POINT = re.compile(r"/bin/[^/.]+$")
_LIBRARIES = frozenset({"horovod", "jax", "keras", "mpi4py", "numpy", "tensorflow", "torch"})
_CONTEXT_LINES = 4
_MAX_LINE = 240
_MAX_FILE = 4 << 20


def own_flags(stack: Sequence[RawFrame]) -> list[bool]:
    """Code outside Python's library and site-packages is the user's.

    A program that is itself installed, such as `dp train`, has none; there the first package
    that is called stands for the user's code.
    """
    flags = [not (_INSTALLED.search(f.file) or _PYTHONS_OWN.search(f.file)) for f in stack]
    if any(own and not _ENTRY_POINT.search(f.file) for own, f in zip(flags, stack)):
        return flags
    packages = [found[1] if (found := _INSTALLED.search(f.file)) else None for f in stack]
    program = next(filter(None, packages), None)
    if program is None or program in _LIBRARIES:
        return flags
    return [package == program for package in packages]


def frames(stack: Sequence[RawFrame], folder: str, *, is_main: bool) -> list[Frame]:
    """`folder` is the process's working directory; relative file names are taken from there."""
    result = []
    for raw, own in zip(stack, own_flags(stack)):
        # A library's own background thread also starts in an installed package.
        own = own and (is_main or not _INSTALLED.search(raw.file))
        file = os.path.normpath(os.path.join(folder, raw.file)) if own else raw.file
        result.append(Frame(file=file, line=max(raw.line, 0), function=raw.function, own=own))
    return result


def contexts(
    pid: int, wanted: set[tuple[str, int]]
) -> dict[tuple[str, int], tuple[int, list[str]]]:
    """For each (file, line): the number of the first line around it, and those lines."""
    files = {file: _lines(f"/proc/{pid}/root{file}") for file in {file for file, _ in wanted}}
    result = {}
    for file, line in wanted:
        start = max(line - _CONTEXT_LINES, 1)
        lines = files[file][start - 1 : line + _CONTEXT_LINES]
        result[file, line] = (start, [text[:_MAX_LINE].rstrip() for text in lines])
    return result


def checksums(pid: int, files: Iterable[str]) -> dict[str, str]:
    """Of the files as they are on disk now."""
    texts = {file: "\n".join(_lines(f"/proc/{pid}/root{file}")) for file in files}
    return {file: f"{zlib.crc32(text.encode()):08x}" for file, text in texts.items() if text}


def _lines(path: str) -> list[str]:
    """The process chose this name and we may be root, so only real Python files are opened."""
    try:
        status = os.lstat(path)
        if not (path.endswith(".py") and stat.S_ISREG(status.st_mode)):
            return []
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            return file.read(_MAX_FILE).split("\n")
    except OSError:
        return []
