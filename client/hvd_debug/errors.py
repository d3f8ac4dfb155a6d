"""Errors that reach the user as one sentence and a remedy."""

from __future__ import annotations

from collections.abc import Sequence


class HvdDebugError(Exception):
    """A problem and its remedy. The command line prints both and exits with status 1."""

    def __init__(self, problem: str, remedy: str, choices: Sequence[str] = ()) -> None:
        super().__init__(problem, remedy)
        self.choices = choices
        self.problem = problem
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.problem} {self.remedy}"
