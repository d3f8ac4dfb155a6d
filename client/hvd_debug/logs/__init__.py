"""Reads what a job's output says about a hang or a failure.

`exits` reads any launcher's exits, and `unknown` any time-out. A message that says more is declared
in its family's module, with the functions of `messages`.
"""

from .reader import LogReader

__all__ = ["LogReader"]
