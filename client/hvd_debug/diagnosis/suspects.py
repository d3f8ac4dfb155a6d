"""Chooses the ranks to sample or to read native stacks from, as that costs too much for all."""

from __future__ import annotations

from hvd_debug_proto.report_pb2 import RankReport

from ..ranks import RankSet
from ..verdict import Verdict
from .analysis import Analysis
from .kinds import KINDS
from .ranks.states import State
from .ranks.threads import main_location

_LIMIT = 64  # ranks in all
_PER_FINDING = 8
_PER_HOST = 2


def ranks_to_sample(verdict: Verdict) -> list[int]:
    """Return a few late ranks of each finding, whose activity is then measured for a second."""
    late = [f for f in verdict.findings if KINDS[f.kind].is_late]
    return [rank for finding in late for rank in finding.ranks[:_PER_FINDING]][:_LIMIT]


def ranks_to_unwind(analysis: Analysis, verdict: Verdict) -> list[int]:
    """Return the ranks whose native stacks could change the verdict."""
    evidence = analysis.evidence
    running = evidence.reported - evidence.gone - evidence.stopped
    unread = running - evidence.where(lambda report: report.native_threads)

    def is_quiet(report: RankReport) -> bool:
        return report.progress.idle_s >= evidence.threshold_s and not evidence.has_moved(report)

    if verdict.status != "hung":
        # A whole job may wait where no Python stack shows it.
        if verdict.status != "unknown" or not running <= evidence.where(is_quiet):
            return []
        return list(analysis.threads.among(unread - analysis.graph.waiting, State.UNKNOWN))[:_LIMIT]
    in_doubt = analysis.threads.among(analysis.late & unread, State.UNKNOWN)
    # One rank of each line that only looks like an MPI call shows whether it is one.
    guessed = [r for r in analysis.graph.waiting & unread if analysis.threads.is_guessed(r)]
    in_doubt |= RankSet({main_location(evidence, rank): rank for rank in guessed}.values())
    by_host: dict[str, list[int]] = {}
    for finding in verdict.findings:
        if finding.kind == "transport" or (finding.kind == "lagging" and not finding.location):
            for rank in (RankSet(finding.ranks or finding.waiting_ranks) & unread) - in_doubt:
                by_host.setdefault(evidence.host(rank), []).append(rank)
    return [*in_doubt, *(rank for here in by_host.values() for rank in here[:_PER_HOST])][:_LIMIT]
