"""The rules for a job's output: its stall warnings, time-outs and failures."""

from .outcome import diagnose_output

__all__ = ["diagnose_output"]
