"""A Python frame together with its source, so that the names around its line can be looked up."""

from __future__ import annotations

import os
from functools import cached_property

from . import process, source, syntax
from .expressions import Scope
from .python_frames import Frame
from .python_objects import Object


class SourceFrame(Scope):
    def __init__(self, frame: Frame, is_own: bool) -> None:
        super().__init__(frame.lookup)
        self.frame, self.place, self.is_own = frame, frame.place, is_own

    @cached_property
    def function(self) -> syntax.Function:
        pid, start = self.frame.heap.memory.pid, self.frame.start
        file = os.path.join(process.link(pid, "cwd"), start.file)
        return syntax.function_at(source.text(pid, file), start.line, start.function)

    @cached_property
    def locals(self) -> dict[str, Object]:
        return self.frame.locals()

    @property
    def receiver(self) -> Object | None:
        return self.locals.get("self")

    def is_in(self, *files: str) -> bool:
        return not self.is_own and any(file in self.place.file for file in files)


def with_source(frames: list[Frame]) -> list[SourceFrame]:
    return list(map(SourceFrame, frames, source.own_flags([frame.place for frame in frames])))
