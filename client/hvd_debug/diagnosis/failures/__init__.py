"""The failures that began a job's end. `failure.py` finds them among each source's events."""

from __future__ import annotations

import signal
from collections.abc import Sequence

from ...ranks import RankSet
from ..evidence import Evidence
from ..graph import Wait
from .endings import ended_with, ending_failures, timed_out
from .failure import Failure
from .output import explaining_failure

__all__ = ["Failure", "first_failures", "timed_out"]


def first_failures(evidence: Evidence, waits: Sequence[Wait], gave_up: RankSet) -> list[Failure]:
    """The ranks' endings decide. The output counts where they are missing, or show a bare abort."""
    ended = ending_failures(evidence, waits, gave_up)
    errors = RankSet.union(failure.ranks for failure in ended if failure.is_error)
    # A rank that met a CUDA error is aborted just as one that waited too long.
    aborted = ended_with(evidence, lambda one: one.signal == signal.SIGABRT and not one.exception)
    if not (evidence.is_from_files or evidence.has_failed or aborted):
        return ended
    told = explaining_failure(evidence.snapshot.output)
    if told is None or evidence.is_from_files:
        return [told] if told else ended
    is_sure = told.confidence != "possible"
    explains_aborts = told.ranks & aborted or (errors and told.kind != "crashed")
    if is_sure and errors <= aborted and explains_aborts:
        return [told]
    has_waited = any(w.age_s >= evidence.threshold_s or w.ranks & gave_up for w in waits)
    is_explained = has_waited or any(failure.is_error or not is_sure for failure in ended)
    return ended if is_explained or not evidence.has_failed else [told]
