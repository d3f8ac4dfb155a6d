"""Waits that the job's output shows. A time-out comes from a rank that waits, not the late one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from hvd_debug_proto.output_pb2 import Stall
from hvd_debug_proto.report_pb2 import COLLECTIVE, STARTUP

from ...ranks import RankSet
from ..evidence import Evidence
from ..timeline import current_warnings, is_output_only, main_stall
from .graph import NOBODY, Wait
from .stall_warnings import warning_waits
from .watchdog import watchdog_waits

_START_UP_BARRIERS = ("Connect", "WaitForAllTasks", "Init", "Register")


def output_waits(evidence: Evidence, failed: Sequence[RankSet]) -> list[Wait]:
    """`failed` are the ranks of each first failure."""
    output = evidence.snapshot.output
    stall = main_stall(output) if is_output_only(evidence.snapshot) else None
    if stall is None:
        return []
    if warnings := current_warnings(output):
        waits = list(warning_waits(warnings))
    elif stall.source == Stall.NCCL_WATCHDOG and not stall.missing_ranks:
        waits = watchdog_waits(output, _timeout_wait(stall))
    else:
        waits = [_timeout_wait(stall)]
    if not failed:
        return waits
    # The failure explains the stall, whatever else the messages suggest.
    waiting, dead = RankSet.union(wait.ranks for wait in waits), RankSet.union(failed)
    operations = tuple(stall.operations)
    return [replace(waits[0], ranks=waiting - dead, awaited=dead, operations=operations)]


def _timeout_wait(stall: Stall) -> Wait:
    late, is_start_up = RankSet(stall.missing_ranks), _is_start_up(stall)
    is_one_look = stall.source == Stall.NCCL_RAS
    return Wait(
        ranks=RankSet(stall.waiting_ranks) - late,
        awaited=late,
        members=NOBODY,
        operations=tuple(stall.operations),
        age_s=stall.seconds,
        library="",
        kind=STARTUP if is_start_up else COLLECTIVE,
        confidence="likely" if (late or is_start_up) and not is_one_look else "possible",
        stall=stall,
    )


def _is_start_up(stall: Stall) -> bool:
    if stall.source == Stall.COORDINATION_BARRIER:
        return any(word in name for name in stall.operations for word in _START_UP_BARRIERS)
    return stall.source in (Stall.HOROVOD_RENDEZVOUS, Stall.TORCH_STORE)
