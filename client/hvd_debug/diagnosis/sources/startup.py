"""Initialisation and rendezvous, which every rank of the job must reach."""

from __future__ import annotations

from collections.abc import Iterator

from hvd_debug_proto.report_pb2 import STARTUP, Horovod, RankReport

from ...ranks import RankSet
from ...verdict import Confidence
from ..evidence import Evidence
from ..ledger import Entry, Ledger, Order, Row, Stage
from ..ranks.calls import waited_on
from ..ranks.states import ThreadStates


def ledgers(states: ThreadStates) -> Iterator[Ledger]:
    evidence = states.evidence
    ages: dict[tuple[str, str], dict[int, float]] = {}
    for rank, report in evidence.reports.items():
        if starting := _starting(evidence, report):
            library, name, age_s = starting
            ages.setdefault((library, name), {})[rank] = age_s
    # MPI_Init is the same meeting point, whichever library calls it.
    arrived = RankSet(rank for found in ages.values() for rank in found)
    for (library, name), found in ages.items():
        done = evidence.where(lambda report: _has_started(report, library))  # noqa: B023
        known = evidence.with_stacks | evidence.having("horovod") | evidence.having("recording")
        late = known - arrived - done
        entry = Entry(name, max(found.values()), kind=STARTUP)
        here, passed = RankSet(found), entry._replace(stage=Stage.DONE, blocks=False)
        rows = [Row(here, [entry]), Row((arrived | done) - here, [passed]), Row(late)]
        is_unclear = name == "init_process_group" and _may_have_passed(evidence, arrived, late)
        limit: Confidence = "possible" if is_unclear else "certain"
        yield Ledger("startup", Order.BY_NAME, library, evidence.world, rows, limit=limit)


def _may_have_passed(evidence: Evidence, arrived: RankSet, awaited: RankSet) -> bool:
    """Whether some of the awaited ranks may be past `init_process_group`, and not before it.

    With NCCL only rank 0 waits there, for all to call its store. A stack does not show who has.
    """
    if arrived != RankSet.one(0) or len(awaited) < 2:
        return False
    first = evidence.reports[0]
    may_use_nccl = first.surroundings.gpus or "libcudart" in evidence.variables(first.versions)
    return bool(may_use_nccl and awaited - evidence.having("recording"))


def _starting(evidence: Evidence, report: RankReport) -> tuple[str, str, float] | None:
    if report.horovod.phase == Horovod.STARTING:
        return "horovod", "hvd.init", report.horovod.phase_s
    for call in waited_on(evidence, report) if report.recording.open else ():
        if call.kind == STARTUP:
            return call.library, call.name, call.age_s
    if report.stack_call.kind == STARTUP:
        return report.stack_call.library, report.stack_call.name, report.stack_call.age_s
    return None


def _has_started(report: RankReport, library: str) -> bool:
    if library == "horovod" and report.horovod.phase == Horovod.RUNNING:
        return True
    return library in report.recording.started or report.stack_call.library == library
