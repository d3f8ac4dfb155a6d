"""The failures that began a job's end, from the ranks' endings or from the job's output."""

from __future__ import annotations

from collections.abc import Sequence

from ..evidence import Evidence
from ..timeline import is_output_only
from ..waits.graph import Wait
from .endings import ending_failures, timed_out
from .failure import Failure
from .output import output_failures

__all__ = ["Failure", "first_failures", "timed_out"]


def first_failures(evidence: Evidence, recorded: Sequence[Wait] = ()) -> list[Failure]:
    """`recorded` are the waits in recorded calls and for a GPU, which mark a rank as a victim."""
    if is_output_only(evidence.snapshot):
        return output_failures(evidence.snapshot.output)
    return ending_failures(evidence, recorded)
