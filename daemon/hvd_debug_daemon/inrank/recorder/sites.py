"""Finds the frame of the user's own code behind a call."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

_NOT_OWN = ("<", os.path.dirname(os.__file__) + os.sep)
_is_own_cache: dict[str, bool] = {}


def is_own(file: str) -> bool:
    if file.endswith((".pyx", ".pxi")):  # Cython adds frames with the paths of its build
        return False
    return not (file.startswith(_NOT_OWN) or "/site-packages/" in file or "/dist-packages/" in file)


def describe(frame: FrameType, line: int | None = None) -> list[object]:
    """File, line, function, and whether it is the user's own code."""
    code = frame.f_code
    file, own = code.co_filename, is_own(code.co_filename)
    # Not `os.path.exists`, which would swallow a signal handler's OSError or ValueError.
    if own and os.access(file, os.F_OK):  # false too if the working directory is gone
        file = os.path.abspath(file)
    return [file, line or frame.f_lineno or 0, code.co_name, own]


def innermost_own(start: FrameType) -> FrameType:
    """The nearest frame of the user's code; `start` itself if the whole program is installed."""
    frame: FrameType | None = start
    while frame is not None:
        file = frame.f_code.co_filename
        own = _is_own_cache.get(file)
        if own is None:
            own = _is_own_cache[file] = is_own(file)
        if own:
            return frame
        frame = frame.f_back
    return start
