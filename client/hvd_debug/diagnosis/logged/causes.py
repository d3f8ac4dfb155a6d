"""The finding and the advice for each kind of failure in a job's output."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace

from hvd_debug_proto.output_pb2 import LoggedFailure

from ...ranks import named
from ...verdict import Finding
from .words import CHECK_INTERFACES, SAME_PATH, capital

SIGKILL = 9


def who(ranks: Iterable[int], otherwise: str) -> str:
    return capital(named(ranks)) if ranks else otherwise


def death(failure: LoggedFailure) -> str:
    if re.search(r"(?i)oom|out of memory", failure.message):
        return "ran out of memory"
    return f"died of signal {failure.signal}"


def remedy(failure: LoggedFailure) -> str:
    if failure.signal == SIGKILL:
        return (
            "SIGKILL most often comes from the out-of-memory killer or from a pod's removal: "
            "see dmesg, sacct or `kubectl describe pod`."
        )
    if failure.kind == LoggedFailure.KILLED:
        return "Run with PYTHONFAULTHANDLER=1 to see the line on which native code fails."
    if re.search(r"(?i)out ?of ?memory|\boom\b|resource_?exhausted", failure.message):
        return "Lower the batch size, and check that no two ranks share a GPU."
    return "Mend this error first: the other ranks' errors and time-outs follow from it."


def mismatch(mismatches: list[LoggedFailure]) -> Finding:
    first = mismatches[0]
    if first.kind == LoggedFailure.DIVERGED:
        advice = SAME_PATH
    elif "device" in first.message:
        advice = "Put the tensor on the same kind of device everywhere: does each rank see a GPU?"
    else:
        advice = "Pass the same shape, type and root on every rank; check the last, short batch."
    return Finding(
        kind="diverged" if first.kind == LoggedFailure.DIVERGED else "mismatch",
        ranks=[],
        waiting_ranks=[],
        operations=list(dict.fromkeys(name for f in mismatches for name in f.operations)),
        confidence="certain",
        summary=f"ranks disagree about an operation: {first.message.rstrip('.')}",
        evidence=["Each rank gets this error, and it does not show which side is the odd one."],
        advice=[advice],
    )


def lost(losses: list[LoggedFailure]) -> Finding:
    first = next((failure for failure in losses if failure.ranks), losses[0])
    ranks = sorted({rank for failure in losses for rank in failure.ranks})
    finding = Finding(
        kind="unreachable",
        ranks=[],
        waiting_ranks=[],
        operations=[],
        confidence="likely",
        summary=f"a part of the job was lost: {first.message}",
        evidence=[f'The output says "{first.message}".'],
        advice=["Look for a preemption, a reboot or an out-of-memory kill on that host."],
    )
    if ranks:
        summary = f"{named(ranks)} {first.message}"
        return replace(finding, kind="crashed", ranks=ranks, summary=summary)
    return finding


def transport(failure: LoggedFailure) -> Finding:
    advice = [CHECK_INTERFACES, "Check that no firewall stands between the hosts."]
    if re.search(r"shared memory|unhandled|internal error|completion|ibv_", failure.message):
        advice = [
            "Run with NCCL_DEBUG=INFO, and read the first WARN line.",
            "Try NCCL_P2P_DISABLE=1 or NCCL_IB_DISABLE=1, and in a container a larger /dev/shm.",
        ]
    return Finding(
        kind="transport",
        ranks=[],
        waiting_ranks=[],
        operations=[],
        confidence="possible",
        summary=f"ranks could not communicate: {failure.message}",
        evidence=["A peer that has died gives the same error, but the output shows no death."],
        advice=advice,
    )


def unexplained(victims: list[LoggedFailure], exits: list[LoggedFailure]) -> Finding:
    noticed = sorted({rank for victim in victims for rank in victim.ranks})
    evidence = [f"{who(noticed, 'A rank')} only noticed trouble elsewhere."]
    if exited := next((failure for failure in exits if failure.ranks), None):
        evidence.append(f"Then {exited.message}, but that can be a victim too.")
    return Finding(
        kind="crashed",
        ranks=[],
        waiting_ranks=noticed,
        operations=[],
        confidence="possible",
        summary=f"the output shows only a victim's error: {victims[0].message.split('. ')[0]}",
        evidence=evidence,
        advice=[
            "Look for an earlier error, and for a rank that printed none: it may have been "
            "killed, or have finished early with fewer steps.",
        ],
    )
