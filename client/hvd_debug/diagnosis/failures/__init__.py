"""The failures that began a job's end, from the ranks' endings or from the job's output."""

from .endings import first_failures, timed_out

__all__ = ["first_failures", "timed_out"]
