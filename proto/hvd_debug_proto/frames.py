"""What the sidecar and the diagnosis both read from a stack. Frames come outermost first."""

from __future__ import annotations

from collections.abc import Sequence

from .report_pb2 import Frame


def innermost_own(frames: Sequence[Frame]) -> Frame | None:
    return next((frame for frame in reversed(frames) if frame.own), None)


def below_own_code(frames: Sequence[Frame]) -> Sequence[Frame]:
    """The library frames that the user's innermost frame has called."""
    return frames[max((i + 1 for i, frame in enumerate(frames) if frame.own), default=0) :]


def source_line(frame: Frame, offset: int = 0) -> str:
    """Empty if the line could not be read."""
    index = frame.line + offset - frame.context_start
    return frame.context[index].strip() if 0 <= index < len(frame.context) else ""


def function_name(frame: Frame) -> str:
    """A Python frame's function, less the class that it has from Python 3.11 on."""
    return frame.function.rpartition(".")[2]


def file_and_function(frame: Frame) -> str:
    """`file:function`, the form in which patterns recognise a Python frame."""
    return f"{frame.file}:{function_name(frame)}"
