"""Reads what a job's output says about a hang or a failure."""

from .reader import LogReader

__all__ = ["LogReader"]
