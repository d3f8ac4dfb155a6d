"""The clock that timing decisions use, so that a test can pass one that it controls."""

from __future__ import annotations

from typing import Protocol


class Clock(Protocol):
    """The `time` module is the real one."""

    def monotonic(self) -> float: ...

    def sleep(self, seconds: float, /) -> None: ...
