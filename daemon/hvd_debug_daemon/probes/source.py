"""Which frames are the user's own code, and their source lines."""

from __future__ import annotations

import os
import re
import stat
import zlib
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import partial

from hvd_debug_proto.report_pb2 import Frame

from . import capabilities, polling
from .python_code import RawFrame

_INSTALLED = re.compile(r"/(?:site|dist)-packages/([^/]+)")
# Python's own library, and the code that TensorFlow and torch.compile generate.
_STANDARD_OR_GENERATED = re.compile(
    r"^<|/lib(?:64)?/python\d\.\d+t?/|/__autograph_generated_file|/\w\w/c[a-z2-7]{51}\.py$"
)
_ENTRY_POINT = re.compile(r"/bin/[^/.]+$")
LIBRARIES = frozenset({"horovod", "jax", "keras", "mpi4py", "numpy", "ray", "tensorflow", "torch"})
_SOURCE = re.compile(r"\.(py|[ch](c|h|pp|xx|\+\+)?|cuh?|f(or|\d\d)?)$", re.I)
_CONTEXT_LINES = 4
MAX_LINE = 240
_MAX_FILE = 4 << 20


def own_flags(stack: Sequence[RawFrame]) -> list[bool]:
    """Marks the user's frames: those outside Python's library and site-packages.

    A program that is itself installed, such as `dp train`, has none; there the first package
    that is called stands for the user's code.
    """
    flags = [
        not (_INSTALLED.search(f.file) or _STANDARD_OR_GENERATED.search(f.file)) for f in stack
    ]
    if any(own and not _ENTRY_POINT.search(f.file) for own, f in zip(flags, stack)):
        return flags
    packages = [found[1] if (found := _INSTALLED.search(f.file)) else None for f in stack]
    program = next(filter(None, packages), None)
    if program is None or program in LIBRARIES:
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
    """For each (file, line), the number of the first line around it, and those lines."""
    files = {file: text(pid, file).split("\n") for file in {file for file, _ in wanted}}
    result = {}
    for file, line in wanted:
        start = max(line - _CONTEXT_LINES, 1)
        lines = files[file][start - 1 : line + _CONTEXT_LINES] if any(files[file]) else []
        result[file, line] = (start, [each[:MAX_LINE].rstrip() for each in lines])
    return result


def text(pid: int, file: str) -> str:
    """Reads only a regular source file, since the process chose this name and we may be root."""
    path = file.lstrip("/")
    with suppress(OSError, ValueError), ExitStack() as stack:  # a damaged name may hold a NUL
        root = os.open(f"/proc/{pid}/root", os.O_PATH)
        stack.callback(os.close, root)
        stack.enter_context(capabilities.without_tracing())
        is_source = file.startswith("/") and _SOURCE.search(path)
        if is_source and stat.S_ISREG(os.lstat(path, dir_fd=root).st_mode):
            opener = partial(os.open, dir_fd=root)
            with open(path, encoding="utf-8-sig", errors="replace", opener=opener) as opened:
                return opened.read(_MAX_FILE)
    return ""


def is_of_a_framework(file: str) -> bool:
    """Whether it is Python's own, or in a package that computes or communicates."""
    found = _INSTALLED.search(file)
    return found[1] in LIBRARIES if found else bool(_STANDARD_OR_GENERATED.search(file))


def polls(pid: int, frame: Frame) -> str:
    """The call with which the frame's loop polls, if the loop does nothing else."""
    return polling.idle_lines(text(pid, frame.file)).get(frame.line, "")


def mark_uncounted_loop(pid: int, stack: Sequence[Frame]) -> None:
    """Sets `uncounted_loop` on the frame that it applies to, if any."""
    own = [(frame, text(pid, frame.file)) for frame in reversed(stack) if frame.own]
    if not any("while" in source for _, source in own):  # saves parsing them
        return
    for frame, source in own:
        for lines, counts in polling.loops(source):
            if frame.line in lines:
                frame.uncounted_loop = 0 if counts else lines.start
                return


def line(pid: int, file: str, number: int) -> str:
    return "".join(text(pid, file).split("\n", number)[number - 1 : number]).strip()[:MAX_LINE]


def checksums(pid: int, files: Iterable[str]) -> dict[str, str]:
    """Two checksums of each file as it is on disk now: without its strings and comments, and whole.

    Only the first is kept in a bundle, as the second would confirm a guess at a password.
    """
    prose = re.compile(r"""(?s)(\"{3}|'{3}).*?(?:\1|\Z)|["'#][^\n]*|//[^\n]*""")
    texts = {file: text(pid, file) for file in files}
    return {
        file: "/".join(f"{zlib.crc32(each.encode()):08x}" for each in (prose.sub("", code), code))
        for file, code in texts.items()
        if code
    }
